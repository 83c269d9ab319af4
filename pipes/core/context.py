"""The context that sources and table stages run in: it builds tables, finds files and reports bad ones."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Literal, TypeVar, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import RecipeError, SampleError, warn
from ..storage import Storage, member_path
from ..storage.paths import PathLike, join, normalize
from .arguments import as_list
from .bad_files import BadFilePolicy, Exclusions
from .columns import to_arrow
from .identity import with_groups, with_keys
from .listing import find, require_found
from .path_patterns import PathPatterns
from .shards import shard_columns
from .table import KEY, NAME, ROW, TEXT, Mask, Table, forward_slashes, rows_where
from .trust import expect_servers

T = TypeVar("T")

Missing = Literal["error", "drop"]


@dataclass
class TableContext:
    """The state that the stages of one source share while its table is built."""

    storage: Storage
    tables_of: Callable[[Any], Sequence[Table]]  # builds another pipe's tables, one for each source
    source: int = 0  # the source's index in a mix
    stage: str = ""  # the name of the running stage, for errors
    bad_files: BadFilePolicy = field(default_factory=BadFilePolicy)
    exclusions: Exclusions = field(default_factory=Exclusions)
    dropped: int = 0  # samples that `missing="drop"` left out
    ignored: Sequence[PathPatterns] = ()  # the files that `find` leaves out
    unmatched: dict[str, list[str]] = field(default_factory=dict)  # by folder, the files that no `find` or `pair` took

    def table(
        self,
        rows: Any,
        key: str | None = None,
        paths: str | Sequence[str] = (),
        root: PathLike | None = None,
        ranges: Mapping[str, tuple[str, str]] | None = None,
    ) -> Table:
        """Build the table that a source returns. The arguments are those of `from_table`."""
        data, folder = to_arrow(rows), normalize("." if root is None else root)
        if not len(data):
            raise RecipeError(f"{self.stage}: the table has no rows.")
        names, numbers = shard_columns(["table"], [len(data)])
        table = Table(data.append_column(NAME, names).append_column(ROW, numbers), folder)
        paths, ranges = as_list(paths), ranges or {}
        table = replace(table, identifying=[*paths, *chain(*ranges.values())] or table.names)
        table = table if key is None else self.with_key_column(table, key)
        for name in dict.fromkeys([*paths, *ranges]):
            table = table.with_column(name, forward_slashes(table.text(name)), folder)
        for name, (offset, size) in ranges.items():
            table = table.with_column(name, self._members(table, name, offset, size), folder)
        if ranges:  # the samples of one archive do not form a group
            return with_keys(table, list(ranges), table.names)
        return with_keys(with_groups(table, paths, folder), paths, table.names)

    def _members(self, table: Table, name: str, offset: str, size: str) -> pa.Array:
        """Return paths that each open a range of bytes as if it were a file."""
        for column in map(table.column, (offset, size)):
            if not pa.types.is_integer(column.type) or column.null_count or pc.min(column).as_py() < 0:
                raise RecipeError(f"{self.stage}: {offset!r} and {size!r} must hold whole numbers from 0 up.")
        archives = [join(table.origin, path) for path in table.codes(name)[1] if path]
        expect_servers(self.storage, table)
        self.storage.each(self._pin_version, archives)
        cells = zip(*(table.column(column).to_pylist() for column in (name, offset, size)), strict=True)
        return pa.array([path and member_path(path, "bytes", start, length) for path, start, length in cells], TEXT)

    def _pin_version(self, path: str) -> None:
        """Open a file while the table is built, which pins the run to its current version."""
        with suppress(SampleError):  # its samples fail when they are loaded
            self.storage.open(path)

    def with_key_column(self, table: Table, key: str) -> Table:
        """Return the table with the column `key` as the samples' keys, in place of their row numbers."""
        keys = table.text(key)
        if keys.null_count:
            cause = f"the record has no {key!r}. Fill it in, or remove the record."
            errors = {row: SampleError(cause, kind="missing_key") for row in rows_where(keys.is_null())}
            table = self.reject_rows(table, errors, "records have no key")
            keys = pc.coalesce(keys, table.text(KEY))
        table = table.with_column(NAME, forward_slashes(keys))
        return replace(table.without(ROW), identifying=(), contents={})

    def reject(
        self, errors: Sequence[SampleError], summary: str = "files cannot be used", keepable: Iterable[SampleError] = ()
    ) -> set[SampleError]:
        """Pass `errors` to the bad-file policy, which may raise, and return those whose samples stay in the table.

        For the `keepable` ones, the table has all that it needs of the file. An excluded sample never raises or stays.
        """
        for error in errors:
            error.stage, error.source = self.stage, self.source
        excluded = set(filter(self.exclusions.covers, errors))
        self.exclusions.bad_keys.update(error.key for error in excluded)
        return self.bad_files.handle([error for error in errors if error not in excluded], set(keepable), summary)

    def reject_rows(
        self, table: Table, errors: Mapping[int, SampleError], summary: str, keepable: Iterable[SampleError] = ()
    ) -> Table:
        """Report `errors`, which are given by row, and mark the rows that the policy does not keep."""
        if not errors:
            return table
        for (row, error), key in zip(errors.items(), table.keys(np.array(list(errors))), strict=True):
            error.file, error.key = error.file or table.where(row), key
        kept = self.reject(list(errors.values()), summary, keepable)
        return table.mark_dropped([row for row, error in errors.items() if error not in kept])

    def find(self, root: str, patterns: str | Sequence[str], recursive: bool = True, unique: bool = True) -> list[str]:
        """Return the sorted relative paths of the files that match, as in `list_files`."""
        globs = as_list(patterns)
        found = find(self.storage, root, globs, recursive, self.reject_skipped, self.ignored, unique, self.unmatched)
        return require_found(found, self.storage, root, globs)

    def reject_skipped(self, errors: Sequence[SampleError]) -> None:
        """Raise for data that would be skipped silently, unless an excluded report lists it."""
        known = {line.get("file") for line in self.exclusions.lines if line["key"] is None}
        self.reject([error for error in errors if error.file not in known], "files would be skipped")

    @contextmanager
    def notes(self, root: str, *subject: object) -> Iterator[dict[str, Any]]:
        """Yield what earlier runs on this machine cached about the files under `root`, by name. Changes are saved."""
        name = json.dumps([root, *subject])
        known = json.loads(self.storage.load_note(name) or "{}")
        notes = dict(known)
        try:
            yield notes
        finally:  # an interrupted start keeps its work
            if notes != known:
                with suppress(RecipeError):
                    self.storage.check_cache_outside(root)
                    self.storage.save_note(name, json.dumps(notes).encode())

    def readable(
        self, names: Sequence[str], read: Callable[[str], T], recall: Callable[[str], T | None]
    ) -> dict[str, T]:
        """Return `read(name)` for each file whose samples belong in the table, reading them concurrently.

        For a bad file, `recall(name)` gives what is known of it all the same, or None.
        """
        attempts = self.storage.each(lambda name: self.bad_files.read_or_recall(name, read, recall), names)
        errors = [error for _, error in attempts if error]
        kept = self.reject(errors, keepable=[error for result, error in attempts if error and result is not None])
        results = zip(names, attempts, strict=True)
        return {name: cast(T, result) for name, (result, error) in results if error is None or error in kept}

    def handle_missing(
        self,
        table: Table,
        mask: Mask,
        what: str,
        missing: Missing,
        file: Callable[[int], str],
        fails_later: bool = False,
        if_all: str = "",
        hint: str = "",
    ) -> Table:
        """Report or drop the rows of `mask`, which have no `what`. They can be kept if loading them `fails_later`.

        `if_all` is the advice to give when every row lacks it, and `hint` is a sentence to add in either case.
        """
        if missing == "error":
            rows = rows_where(mask)
            fix = if_all if if_all and len(rows) == len(table) > 1 else "Add it, or pass missing='drop'"
            cause = f"this {what} is missing. {fix}. {hint}".rstrip()
            errors = {row: SampleError(cause, file=file(row), kind="missing") for row in rows}
            keepable = errors.values() if fails_later else ()
            return self.reject_rows(table, errors, f"of {len(table):,} samples have no {what}", keepable)
        if rows := rows_where(mask & ~table.drop_mask()):
            self.dropped += len(rows)
            examples = ", ".join(map(table.key, rows[:3])) + (", ..." if len(rows) > 3 else "")
            warn(f"Dropped {len(rows):,} of {len(table):,} samples that have no {what}: {examples}")
        return table.mark_dropped(mask)
