"""Finding the samples that the lines of a check report, or of a list of keys and paths, refer to."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import SampleError
from ..storage import paths
from ..storage.signatures import unsigned, unsigned_column
from .table import KEY, NAME, POSITION, RECORD, SHARD, TEXT, Mask, Table

Line = Mapping[str, Any]  # as in a report, with the report's path as "report", and a list entry's whole "paths"

_POSITION = re.compile(r".+#\d+")
_HASH = r"(?:^|#)[0-9a-f]{16}(?:#\d+)?$"  # ends the key of a record that shares its file, or has none


@dataclass
class Exclusions:
    """The samples that the `exclude` stages of a source leave out. Earlier stages do not raise for them."""

    lines: Sequence[Line] = ()
    bad_keys: set[str | None] = field(default_factory=set)  # the excluded samples that a stage has found to be bad
    file_suffixes: Mapping[str, str] = field(default_factory=dict)  # by key, how the name of its bad file must end

    def resolve_keys(self, table: Table) -> None:
        """Look up the keys of the rows that the lines name by path or by position."""
        listed = [path for line in self.lines for path in line.get("paths", ())]
        suffixes = dict.fromkeys(table.keys(np.flatnonzero(_with_paths(table, listed))), "") if listed else {}
        for line, row in _positions(table, self.lines):
            if row is not None:
                suffixes[table.key(row)] = paths.basename(line.get("file") or "")
        self.file_suffixes = suffixes

    def covers(self, error: SampleError) -> bool:
        """Return whether the error's sample or file is excluded."""
        key = error.key and unsigned(error.key)
        if (key, False) in self._keys or (key, error.kind == "duplicate") in self._keys:
            return True
        suffix = self.file_suffixes.get(key or "")
        return error.file in self._files or (suffix is not None and str(error.file).endswith(suffix))

    @cached_property
    def _keys(self) -> set[tuple[str, bool]]:
        """Return each key, and whether it is excluded only as a duplicate."""
        return {(line["key"], line.get("kind") == "duplicate") for line in self.lines if line["key"]}

    @cached_property
    def _files(self) -> set[str]:
        """Return the listed paths, and the missing files of records that a report knows only by their position."""
        missing = {x.get("file", "") for x in self.lines if x.get("kind") == "missing" and "#" in (x["key"] or "")}
        return missing | {path for line in self.lines for path in line.get("paths", ())}


def rows_named(table: Table, lines: Sequence[Line]) -> Mask:
    """Return the rows that `lines` name, by key or by the path of one of their files."""
    lines = [line for line in lines if line["key"] and not is_outdated(table, line)]
    keys = [line["key"] for line in lines]
    if not keys or not len(table):
        return np.zeros(len(table), bool)
    mask = _with_keys(table, keys)
    if listed := [line for line in lines if line.get("paths")]:
        names = table.stored(RECORD if RECORD in table.data.column_names else NAME)
        known = set(pc.unique(names.filter(mask)).to_pylist())
        mask |= _with_paths(table, [path for line in listed if line["key"] not in known for path in line["paths"]])
    return mask | _by_old_keys(table, lines)


def with_matches(table: Table, lines: Sequence[Line]) -> Table:
    """Record in the table which reports name one of its rows. Call it before a stage removes rows."""
    for report in {line["report"] for line in lines} - set(table.matched_reports):
        if rows_named(table, [line for line in lines if line["report"] == report]).any():
            table = replace(table, matched_reports=[*table.matched_reports, report])
    return table


def is_outdated(table: Table, line: Line) -> bool:
    """Return whether the line's shard has been written again, so that its row is another sample now."""
    content = table.contents.get(line["key"].rpartition("#")[0] or line["key"])
    return None not in (content, line.get("content")) and f"{content:016x}" != line["content"]


def _is_in(table: Table, name: str, values: Sequence[str]) -> Mask:
    column, wanted = table.stored(name), pa.array(values, TEXT)
    is_coded = pa.types.is_dictionary(column.type)
    texts = (column.dictionary if is_coded else column).cast(TEXT)
    found = pc.is_in(texts if name == NAME else unsigned_column(texts), wanted)
    found = found.take(column.indices).fill_null(False) if is_coded else found
    return np.array(found.to_numpy(zero_copy_only=False))


def _with_keys(table: Table, keys: Sequence[str]) -> Mask:
    """The key of a shard or a manifest stands for all of its rows, and a path for all records that share it."""
    mask, rows = _is_in(table, NAME, keys), table.row_numbers()
    if RECORD in table.data.column_names:
        files = pc.replace_substring_regex(table.stored(RECORD), _HASH, "")
        shared = _is_in(table.with_column(RECORD, files), RECORD, keys) if table.identifying else False
        return _is_in(table, RECORD, keys) | shared | (mask if rows is not None else False)
    if rows is None:
        return mask | _is_in(table, SHARD, keys) if table.shards == SHARD else mask
    codes, names = table.codes(NAME)
    places = {name: code for code, name in enumerate(names)}
    parts = [key.rpartition("#") for key in keys]
    pairs = [places[name] << 40 | int(row) for name, _, row in parts if name in places and row.isdecimal()]
    return mask | np.isin(codes.astype(np.int64) << 40 | rows, pairs)


def _with_paths(table: Table, whole: Sequence[str]) -> Mask:
    def spellings(root: str) -> list[str]:
        prefixes = {
            f"{folder.rstrip('/')}/" for folder in (root, root if paths.is_url(root) else os.path.realpath(root))
        }
        return [
            *whole,
            *(path.removeprefix(prefix) for prefix in prefixes for path in whole if path.startswith(prefix)),
        ]

    mask = _with_keys(table, spellings(table.origin))
    for name, root in table.roots.items():
        mask |= _is_in(table, name, spellings(root))
    return mask


def _positions(table: Table, lines: Sequence[Line]) -> list[tuple[Line, int | None]]:
    """Return the lines whose key is a record's position, as up to release 0.2, each with the row that is there now."""
    lines = [x for x in lines if _POSITION.fullmatch(x["key"] or "") and not re.search(_HASH, x["key"])]
    if not lines or RECORD not in table.data.column_names:
        return []
    keys = pa.array([line["key"] for line in lines], TEXT)
    is_new = pc.is_in(keys, table.column(KEY)).to_pylist()
    rows = pc.index_in(keys, table.column(POSITION)).to_pylist()
    return [(line, row) for line, row, new in zip(lines, rows, is_new, strict=True) if not new]


def _by_old_keys(table: Table, lines: Sequence[Line]) -> Mask:
    """Records may have moved since the report was written, so the line's file decides where it names one."""
    mask, sought = np.zeros(len(table), bool), []
    prefixes = [f"{root.rstrip('/')}/" for root in (table.origin, *table.roots.values())]
    for line, row in _positions(table, lines):
        file = re.sub(r"\?\*\*\*$", "", line.get("file") or "")
        if not file or not table.identifying or re.search(r", line \d+$", file) or "." not in paths.basename(file):
            mask[[] if row is None else row] = True
            continue
        parts = file.split("/")
        endings = [file.removeprefix(prefix) for prefix in prefixes if file.startswith(prefix)]
        endings = endings or ["/".join(parts[start:]) for start in range(1, len(parts))]  # the data has moved
        sought.append((row, [file, *endings]))
    rows, wanted = defaultdict[str, set[int]](set), list({ending for _, endings in sought for ending in endings})
    for name in (x for x in table.names if sought and "string" in str(table.stored(x).type)):
        found = np.flatnonzero(_is_in(table, name, wanted))
        for row, text in zip(found.tolist(), unsigned_column(table.text(name).take(found)).to_pylist(), strict=True):
            rows[text].add(row)
    for row, endings in sought:
        named = next((rows[ending] for ending in endings if ending in rows), set())
        mask[row if row in named else list(named)] = True
    return mask
