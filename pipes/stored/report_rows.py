"""Finds the rows of a table that the lines of a check report, or of a list of keys and paths, refer to."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..core.bad_files import ReportLine
from ..core.table import ITEM, KEY, NAME, POSITION, RECORD, SHARD, TEXT, Mask, Table
from ..storage import paths
from ..storage.signatures import unsigned_column

_POSITION = re.compile(r".+#\d+")
_HASH = r"(?:^|#)[0-9a-f]{16}(?:#\d+)?$"  # ends the key of a record that shares its file, or has none


def rows_named(table: Table, lines: Sequence[ReportLine]) -> Mask:
    """Return the rows that `lines` name, by key or by the path of one of their files."""
    lines = [line for line in lines if line["key"] and not is_outdated(table, line)]
    if not lines or not len(table):
        return np.zeros(len(table), bool)
    mask = _with_keys(table, [line["key"] for line in lines])
    if listed := [line for line in lines if line.get("paths")]:
        names = table.column(KEY) if table.has(RECORD) or table.has(ITEM) else table.stored(NAME)
        known = set(pc.unique(names.filter(mask)).to_pylist())
        mask |= _with_paths(table, [path for line in listed if line["key"] not in known for path in line["paths"]])
    return mask | _by_old_keys(table, lines)


def with_matches(table: Table, lines: Sequence[ReportLine]) -> Table:
    """Record in the table which reports name one of its rows. Call it before a stage removes rows."""
    for report in {line["report"] for line in lines} - set(table.matched_reports):
        if rows_named(table, [line for line in lines if line["report"] == report]).any():
            table = replace(table, matched_reports=[*table.matched_reports, report])
    return table


def bad_file_suffixes(table: Table, lines: Sequence[ReportLine]) -> dict[str, str]:
    """Return the keys of rows that `lines` name by path or by position, each with how its bad file's name must end."""
    listed = [path for line in lines for path in line.get("paths", ())]
    suffixes = dict.fromkeys(table.keys(np.flatnonzero(_with_paths(table, listed))), "") if listed else {}
    for line, row in _positions(table, lines):
        if row is not None:
            suffixes[table.key(row)] = paths.basename(line.get("file") or "")
    return suffixes


def is_outdated(table: Table, line: ReportLine) -> bool:
    """Return whether the line's shard has been written again, so that its row is another sample now."""
    content = table.contents.get(line["key"].rpartition("#")[0] or line["key"])
    return None not in (content, line.get("content")) and f"{content:016x}" != line["content"]


def _is_in(table: Table, name: str, values: Sequence[str]) -> Mask:
    column, wanted = table.stored(name), pa.array(values, TEXT)
    is_coded = pa.types.is_dictionary(column.type)
    texts = (column.dictionary if is_coded else column).cast(TEXT)
    found = pc.is_in(texts if name == NAME else unsigned_column(texts), wanted)
    found = found.take(column.indices).fill_null(False) if is_coded else found
    return np.array(found)


def _with_keys(table: Table, keys: Sequence[str]) -> Mask:
    """Return the rows with these keys. A shard's or manifest's key, or a shared path, selects all of its rows."""
    if table.has(ITEM):  # a sample is also named by the key of its parent, or of any ancestor
        wanted, names, mask = pa.array(keys, TEXT), table.column(KEY), _with_keys(table.without(ITEM), keys)
        for _ in range(pc.max(pc.count_substring(table.stored(ITEM), "@")).as_py() or 0):
            mask = mask | np.asarray(pc.is_in(names, wanted))
            names = pc.replace_substring_regex(names, "@[^@]*$", "")
        return mask
    mask, rows = _is_in(table, NAME, keys), table.row_numbers()
    if table.has(RECORD):
        files = pc.replace_substring_regex(table.stored(RECORD), _HASH, "")
        shared = _is_in(table.with_column(RECORD, files), RECORD, keys) if table.identifying else False
        return _is_in(table, RECORD, keys) | shared | (mask if rows is not None else False)
    if rows is None:
        return mask | _is_in(table, SHARD, keys) if table.shards == SHARD else mask
    codes, names = table.codes(NAME)
    name_codes = {name: code for code, name in enumerate(names)}
    parts = [key.rpartition("#") for key in keys]
    pairs = [name_codes[name] << 40 | int(row) for name, _, row in parts if name in name_codes and row.isdecimal()]
    return mask | np.isin(codes.astype(np.int64) << 40 | rows, pairs)


def _with_paths(table: Table, listed: Sequence[str]) -> Mask:
    def spellings(root: str) -> list[str]:
        folders = {root, root if paths.is_url(root) else os.path.realpath(root)}
        prefixes = [f"{folder.rstrip('/')}/" for folder in folders]
        return [*listed, *(x.removeprefix(prefix) for prefix in prefixes for x in listed if x.startswith(prefix))]

    mask = _with_keys(table, spellings(table.origin))
    for name, root in table.roots.items():
        mask |= _is_in(table, name, spellings(root))
    return mask


def _positions(table: Table, lines: Sequence[ReportLine]) -> list[tuple[ReportLine, int | None]]:
    """Return the lines whose key is a record's position, as up to release 0.2, each with the row that is there now."""
    lines = [x for x in lines if _POSITION.fullmatch(x["key"] or "") and not re.search(_HASH, x["key"])]
    if not lines or not table.has(RECORD):
        return []
    keys = pa.array([line["key"] for line in lines], TEXT)
    is_new = pc.is_in(keys, table.column(KEY)).to_pylist()
    rows = pc.index_in(keys, table.column(POSITION)).to_pylist()
    return [(line, row) for line, row, new in zip(lines, rows, is_new, strict=True) if not new]


def _by_old_keys(table: Table, lines: Sequence[ReportLine]) -> Mask:
    """Return the rows that keys of release 0.2 name. Records may have moved since, so a line's file decides."""
    mask, sought = np.zeros(len(table), bool), []
    prefixes = [f"{root.rstrip('/')}/" for root in (table.origin, *table.roots.values())]
    for line, row in _positions(table, lines):
        file = re.sub(r"\?\*\*\*$", "", line.get("file") or "")
        if not file or not table.identifying or re.search(r", line \d+$", file) or "." not in paths.basename(file):
            mask[[] if row is None else row] = True
            continue
        parts = file.split("/")
        suffixes = [file.removeprefix(prefix) for prefix in prefixes if file.startswith(prefix)]
        suffixes = suffixes or ["/".join(parts[start:]) for start in range(1, len(parts))]  # the data has moved
        sought.append((row, [file, *suffixes]))
    rows = defaultdict[str, set[int]](set)
    wanted = list({suffix for _, suffixes in sought for suffix in suffixes})
    for name in filter(table.is_text, table.names if sought else ()):
        found = np.flatnonzero(_is_in(table, name, wanted))
        for row, text in zip(found.tolist(), unsigned_column(table.text(name).take(found)).to_pylist(), strict=True):
            rows[text].add(row)
    for row, suffixes in sought:
        named = next((rows[suffix] for suffix in suffixes if suffix in rows), set())
        mask[row if row in named else list(named)] = True
    return mask
