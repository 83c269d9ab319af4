"""What sources and table stages get while they run: the storage, and what to do about bad rows."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import RecipeError, SampleError, warn
from ..messages import format_count, format_list
from ..storage import Storage, member_path
from ..storage.paths import PathLike, join, normalize
from ..storage.signatures import unsigned
from .arguments import as_list
from .columns import to_arrow
from .identity import with_groups, with_keys
from .listing import find_some
from .shards import shard_columns
from .table import KEY, NAME, ROW, TEXT, Mask, Table, forward_slashes
from .trust import expect_servers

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
    spare: float = 0  # how many more bad files may stay in the table, for a loader that replaces their samples
    drops_bad: bool = False  # those files are left out instead, for a loader whose ledger lets it go on without them
    dropped: int = 0  # samples that `missing="drop"` left out
    forgiven: set[str | None] = field(default_factory=set)  # the excused keys that were at fault
    other_keys: Mapping[str, str] = field(default_factory=dict)  # excused by path or position; see `exclusion.py`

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
        table = replace(
            table, identifying=[*as_list(paths), *(x for y in (ranges or {}).values() for x in y)] or table.names
        )
        table = table if key is None else self.keyed(table, key)
        for name in dict.fromkeys([*as_list(paths), *(ranges or ())]):
            table = table.with_column(name, forward_slashes(table.text(name)), folder)
        for name, (offset, size) in (ranges or {}).items():
            table = table.with_column(name, self._members(table, name, offset, size), folder)
        if ranges:  # the samples of one archive are no group
            return with_keys(table, list(ranges), table.names)
        return with_keys(with_groups(table, as_list(paths), folder), as_list(paths), table.names)

    def _members(self, table: Table, name: str, offset: str, size: str) -> pa.Array:
        """Paths that open a range of bytes as a file of its own."""
        for column in map(table.column, (offset, size)):
            if not pa.types.is_integer(column.type) or column.null_count or pc.min(column).as_py() < 0:
                raise RecipeError(f"{self.stage}: {offset!r} and {size!r} must hold whole numbers from 0 up.")
        archives = [join(table.origin, path) for path in table.codes(name)[1] if path]
        expect_servers(self.storage, table)
        self.storage.each(self._hold, archives)
        cells = zip(*(table.column(column).to_pylist() for column in (name, offset, size)), strict=True)
        return pa.array([path and member_path(path, "bytes", start, length) for path, start, length in cells], TEXT)

    def _hold(self, path: str) -> None:
        """Opening a file while the table is built holds the run to that version of it."""
        with suppress(SampleError):  # its samples fail when they are due
            self.storage.open(path)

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
        return replace(table, data=table.data.drop_columns([ROW]), identifying=(), contents={})

    def refuse(self, errors: Sequence[SampleError], summary: str = "files cannot be used") -> None:
        """Raise for all of `errors` together. If this returns, the caller leaves their samples out."""
        for error in errors:
            error.stage, error.source = self.stage, self.source
        self.forgiven.update(error.key for error in errors if self._is_excused(error))
        errors = [error for error in errors if not self._is_excused(error)]
        if self.problems is not None:
            self.problems.extend(errors)
        elif self.drops_bad and all(x.kind != "duplicate" for x in errors) and self._forgive(errors, "Left out"):
            return
        elif len(errors) == 1:
            raise errors[0]
        elif errors:
            listing = format_list([f"{error.file}: {error.cause}" for error in errors], separator="\n  ")
            raise SampleError(f"{len(errors):,} {summary}:\n  {listing}", kind=errors[0].kind, stage=self.stage)

    @cached_property
    def _excused(self) -> set[tuple[str, bool]]:
        """Each key, and whether it is excused only as a duplicate."""
        return {(line["key"], line.get("kind") == "duplicate") for line in self.excused if line["key"]}

    def _is_excused(self, error: SampleError) -> bool:
        key = error.key and unsigned(error.key)
        if (key, False) in self._excused or (key, error.kind == "duplicate") in self._excused:
            return True
        ending = self.other_keys.get(key or "")
        return error.file in self._excused_files or (ending is not None and str(error.file).endswith(ending))

    @cached_property
    def _excused_files(self) -> set[str]:
        """The paths that lists give, and the missing files of records that a report knows only by their position."""
        missing = {x.get("file", "") for x in self.excused if x.get("kind") == "missing" and "#" in (x["key"] or "")}
        return missing | {path for line in self.excused for path in line.get("paths", ())}

    def find(self, root: str, patterns: str | Sequence[str], recursive: bool = True) -> list[str]:
        """Sorted relative paths of the files that match, as in `list_files`."""
        return find_some(self.storage, root, as_list(patterns), recursive, self.pass_over)

    def pass_over(self, errors: Sequence[SampleError]) -> None:
        """Raise for data that would be skipped silently, unless an excluded report lists it."""
        known = {line.get("file") for line in self.excused if line["key"] is None}
        self.refuse([error for error in errors if error.file not in known], "files would be skipped")

    def spared(self, errors: Sequence[SampleError]) -> list[bool]:
        """For faults whose rows could stay: which do. Leaving one out would change the order, and void every state."""
        stays = [not self._is_excused(error) for error in errors]
        own = [error for error, stay in zip(errors, stays, strict=True) if stay]
        is_spared = not self.drops_bad and self._forgive(own, "Other samples will stand in for")
        return stays if is_spared else [False] * len(errors)

    def _forgive(self, errors: Sequence[SampleError], effect: str) -> bool:
        files = {str(error.file): error.cause for error in errors}
        if not 0 < len(files) <= self.spare:
            return False
        self.spare -= len(files)
        listing = format_list([f"{file}: {cause}" for file, cause in files.items()], 5, "\n  ")
        warn(f"{effect} the samples of {format_count(len(files), 'bad file')}:\n  {listing}")
        return True

    @contextmanager
    def notes(self, root: str, *subject: object) -> Iterator[dict[str, Any]]:
        """What earlier starts on this machine noted of the files under `root`, by name. Changes are kept."""
        name = json.dumps([root, *subject])
        known = json.loads(self.storage.remembered(name) or "{}")
        notes = dict(known)
        try:
            yield notes
        finally:  # an interrupted start keeps its work
            if notes != known:
                with suppress(RecipeError):
                    self.storage.check_outside(root)
                    self.storage.remember(name, json.dumps(notes).encode())

    def readable(
        self, names: Sequence[str], read: Callable[[str], T], recall: Callable[[str], T | None]
    ) -> dict[str, T]:
        """`read` of each file name. Where it fails, the file is refused, or `spared` with what `recall` knows."""

        def attempt(name: str) -> T | SampleError:
            try:
                return read(name)
            except SampleError as error:
                error.key = name
                return error

        results = dict(zip(names, self.storage.each(attempt, names), strict=True))
        errors = {name: result for name, result in results.items() if isinstance(result, SampleError)}
        known = {name: result for name in errors if self.spare and (result := recall(name)) is not None}
        for (name, result), stays in zip(known.items(), self.spared([errors[name] for name in known]), strict=True):
            results[name] = result if stays else errors[name]
        self.refuse([result for result in results.values() if isinstance(result, SampleError)])
        return {name: result for name, result in results.items() if not isinstance(result, SampleError)}

    def lacking(
        self,
        table: Table,
        mask: Mask,
        what: str,
        missing: Missing,
        file: Callable[[int], str],
        fails_later: bool = False,
        if_all: str = "",
    ) -> Table:
        """Refuse or drop the rows of `mask`, which have no `what`. They may be spared if loading them `fails_later`.

        `if_all` is the fix where every row lacks it.
        """
        rows = np.flatnonzero(mask if missing == "error" else mask & ~table.gone())
        if len(rows) and missing == "drop":
            self.dropped += len(rows)
            examples = ", ".join(table.keys(rows[:3])) + (", ..." if len(rows) > 3 else "")
            warn(f"Dropped {len(rows):,} of {len(table):,} samples that have no {what}: {examples}")
        elif len(rows):
            fix = if_all if if_all and len(rows) == len(table) > 1 else "Add it, or pass missing='drop'"
            cause = f"this {what} is missing. {fix}."
            errors = [
                SampleError(cause, file=file(row), kind="missing", key=key)
                for row, key in zip(rows.tolist(), table.keys(rows), strict=True)
            ]
            stays = self.spared(errors) if fails_later else [False] * len(errors)
            mask = mask & ~np.isin(np.arange(len(mask)), rows[stays])
            self.refuse(
                [x for x, own in zip(errors, stays, strict=True) if not own],
                f"of {len(table):,} samples have no {what}",
            )
        return table.marked(mask)
