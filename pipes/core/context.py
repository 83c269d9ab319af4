"""What sources and table stages get while they run: the storage, and what to do about bad rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import RecipeError, SampleError, warn
from ..messages import some
from ..storage import Storage, member_path
from ..storage.paths import PathLike, normalize
from .arguments import as_list
from .columns import to_arrow
from .table import KEY, NAME, ROW, TEXT, Mask, Table, forward_slashes, shard_columns

T = TypeVar("T")

Missing = Literal["error", "drop"]


@dataclass
class TableContext:
    storage: Storage
    tables_of: Callable[[Any], Sequence[Table]]  # of another pipe: one for each of its sources
    source: int = 0  # of a mix
    stage: str = ""
    excused: Sequence[Mapping[str, Any]] = ()  # lines of the reports that later stages leave out
    problems: list[SampleError] | None = None  # a check collects them here instead of raising
    dropped: int = 0  # samples that `missing="drop"` left out
    forgiven: set[str | None] = field(default_factory=set)  # the excused keys that were at fault

    def table(
        self,
        rows: Any,
        key: str | None = None,
        paths: str | Sequence[str] = (),
        root: PathLike | None = None,
        ranges: Mapping[str, tuple[str, str]] | None = None,
    ) -> Table:
        """What a source returns. The arguments are those of `from_table`."""
        data, folder = to_arrow(rows), normalize("." if root is None else root)
        if not len(data):
            raise RecipeError(f"{self.stage}: the table has no rows.")
        names, numbers = shard_columns(["table"], [len(data)])
        table = Table(data.append_column(NAME, names).append_column(ROW, numbers), folder)
        table = table if key is None else self.keyed(table, key)
        for name in dict.fromkeys([*as_list(paths), *(ranges or ())]):
            table = table.with_column(name, forward_slashes(table.text(name)), folder)
        for name, (offset, size) in (ranges or {}).items():
            table = table.with_column(name, self._members(table, name, offset, size), folder)
        return table

    def _members(self, table: Table, name: str, offset: str, size: str) -> pa.Array:
        """Paths that open a range of bytes as a file of its own."""
        for column in map(table.column, (offset, size)):
            if not pa.types.is_integer(column.type) or column.null_count or pc.min(column).as_py() < 0:
                raise RecipeError(f"{self.stage}: {offset!r} and {size!r} must hold whole numbers from 0 up.")
        cells = zip(*(table.column(column).to_pylist() for column in (name, offset, size)), strict=True)
        return pa.array([path and member_path(path, "bytes", start, length) for path, start, length in cells], TEXT)

    def keyed(self, table: Table, key: str) -> Table:
        """With the column `key` as the samples' keys, in place of their numbers."""
        keys = table.text(key)
        empty = keys.is_null().to_numpy(zero_copy_only=False)
        if empty.any():
            keys = pc.coalesce(keys, table.text(KEY))
            rows = np.flatnonzero(empty)
            cause = f"the record has no {key!r}. Fill it in, or remove the record."
            errors = [
                SampleError(cause, file=table.where(row), kind="missing_key", key=own)
                for row, own in zip(rows.tolist(), table.keys(rows), strict=True)
            ]
            self.refuse(errors, "records have no key")
        table = table.with_column(NAME, forward_slashes(keys)).marked(empty)
        return replace(table, data=table.data.drop_columns([ROW]))

    def refuse(self, errors: Sequence[SampleError], summary: str = "files cannot be used") -> None:
        """Raise for all of `errors` together. If this returns, the caller leaves their samples out."""
        for error in errors:
            error.stage, error.source = self.stage, self.source
        self.forgiven.update(error.key for error in errors if self._is_excused(error))
        errors = [error for error in errors if not self._is_excused(error)]
        if self.problems is not None:
            self.problems.extend(errors)
        elif len(errors) == 1:
            raise errors[0]
        elif errors:
            listing = some([f"{error.file}: {error.cause}" for error in errors], separator="\n  ")
            raise SampleError(f"{len(errors):,} {summary}:\n  {listing}", kind=errors[0].kind, stage=self.stage)

    @cached_property
    def _excused(self) -> set[tuple[str, bool]]:
        """Each key, and whether it is excused only as a duplicate."""
        return {(line["key"], line.get("kind") == "duplicate") for line in self.excused if line["key"]}

    def _is_excused(self, error: SampleError) -> bool:
        return (error.key, False) in self._excused or (error.key, error.kind == "duplicate") in self._excused

    def readable(self, names: Sequence[str], read: Callable[[str], T], like: str) -> dict[str, T]:
        """`read` of each file name; the files that it fails on are refused together."""

        def attempt(name: str) -> T | SampleError:
            try:
                return read(name)
            except SampleError as error:
                error.key = name
                return error

        results = dict(zip(names, self.storage.each(attempt, names, like), strict=True))
        self.refuse([result for result in results.values() if isinstance(result, SampleError)])
        return {name: result for name, result in results.items() if not isinstance(result, SampleError)}

    def lacking(self, table: Table, mask: Mask, what: str, missing: Missing, file: Callable[[int], str]) -> Table:
        """Refuse or drop the rows of `mask`, which have no `what`."""
        rows = np.flatnonzero(mask if missing == "error" else mask & ~table.gone())
        if len(rows) and missing == "drop":
            self.dropped += len(rows)
            examples = ", ".join(table.keys(rows[:3])) + (", ..." if len(rows) > 3 else "")
            warn(f"Dropped {len(rows):,} of {len(table):,} samples that have no {what}: {examples}")
        elif len(rows):
            cause = f"this {what} is missing. Add it, or pass missing='drop'."
            errors = [
                SampleError(cause, file=file(row), kind="missing", key=key)
                for row, key in zip(rows.tolist(), table.keys(rows), strict=True)
            ]
            self.refuse(errors, f"of {len(table):,} samples have no {what}")
        return table.marked(mask)
