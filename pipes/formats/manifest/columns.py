"""Selects columns by name, splits text into lines and builds the table, for every manifest format."""

import io
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from ...core.json_type import JSON
from ...errors import SampleError
from ...messages import suggest
from ...storage import File

LINE = "__line__"
DECIMAL_COMMA = {b"decimal": b","}  # marks the columns of a file with semicolons or decimal commas

MAX_BYTES = 16 << 30  # of one file, and of a Parquet file's wanted columns once unpacked
MAX_LINE = 16 << 20  # characters in a line, and in a quoted cell
MAX_COLUMNS = 4096

ROWS_AT_ONCE = 512  # rows converted at a time: few enough to be freed before the garbage collector scans them
_BLOCK = 1 << 18  # characters parsed at once, so that Python objects never exist for a whole file

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


def fold(name: str) -> str:
    """Normalise a column name's case and spacing, for comparison."""
    return " ".join(name.split()).lower()


@dataclass(frozen=True)
class ColumnSelection:
    """The columns that a caller asks for, and the `names` for rows that have none."""

    columns: Sequence[str] | None
    optional: Sequence[str]
    names: Sequence[str] | None
    expected: Sequence[str] = ()  # names that identify the header when there are no `columns`

    def outputs(self, found: Iterable[str]) -> list[str]:
        """Return the names of the table's columns, for a file that has the columns `found`."""
        if self.columns is not None:
            return list(dict.fromkeys([*self.columns, *self.optional]))
        spelling = {fold(name): name for name in (*(self.names or ()), *self.optional)}
        folded = dict.fromkeys(map(fold, (*found, *self.optional)))
        return [spelling.get(name, name) for name in folded if name != LINE]

    def places(self, file: File, header: Sequence[str], where: str) -> dict[str, int | None]:
        """Return the index in `header` of each of the table's columns, or None for a missing optional one."""
        self.check(file, header, where)
        by_name: dict[str, list[int]] = {}
        for index, name in enumerate(header):
            by_name.setdefault(fold(name), []).append(index)
        indices: dict[str, int | None] = {}
        for name in self.outputs(header):
            matches = by_name.get(fold(name), [])
            if len(matches) > 1 and self.columns is not None:
                matches = [index for index in matches if header[index] == name] or matches
            if len(matches) > 1:
                raise file.bad(f"{where} has the column {name!r} {len(matches)} times. Rename all but one.")
            indices[name] = matches[0] if matches else None
        return indices

    def check(self, file: File, found: Sequence[str], where: str) -> None:
        """Raise if `found` has too many columns, or lacks a required one. `where` names its source in the message."""
        if len(found) > MAX_COLUMNS:
            raise file.bad(
                f"{where} has over {MAX_COLUMNS:,} columns. A manifest has one record for each sample, "
                "with the same few names in each."
            )
        folded = dict.fromkeys(map(fold, found))
        for name in self.columns or ():
            if fold(name) not in folded:
                cause = f"{where} has no column {name!r}. {suggest(fold(name), folded)}"
                raise SampleError(cause, file=file.path, kind="missing_key")


def blocks(file: File, text: str) -> Iterator[tuple[int, slice]]:
    """Yield blocks of whole lines, each as the number of its first line and its slice of `text`."""
    start, line = 0, 1
    while start < len(text):
        end = text.find("\n", start + _BLOCK) + 1 or len(text)
        last = max(text.rfind("\n", start, end - 1) + 1, start)  # only this line can be longer than a block
        if end - last > MAX_LINE:
            line += text.count("\n", start, last)
            raise file.bad(f"line {line} has over {MAX_LINE:,} characters. Write one record on each line.")
        yield line, slice(start, end)
        line += text.count("\n", start, end)
        start = end


def each_line(file: File, text: str) -> Iterator[str]:
    return chain.from_iterable(io.StringIO(text[span]) for _, span in blocks(file, text))


def non_blank_lines(text: str, first: int) -> tuple[list[str], Sequence[int]]:
    """Return the stripped lines that are not blank, and their numbers."""
    lines = list(map(str.strip, text.removesuffix("\n").split("\n")))
    if all(lines):
        return lines, range(first, first + len(lines))
    return list(filter(None, lines)), [number for number, line in enumerate(lines, first) if line]


def json_array(values: Sequence[Any]) -> pa.Array:
    """Encode values as a column of JSON text."""
    # Starting the encoder costs more than encoding a small value, so one call encodes all, with separators between.
    separated: list[Any] = ["\0"] * (2 * len(values) - 1)
    separated[::2] = values
    texts = _encode(separated)[1:-1].split(r',"\u0000",')
    if len(texts) != len(values):  # a value contains the separator
        texts = list(map(_encode, values))
    absent = np.array([value is None for value in values], bool)
    return pa.ExtensionArray.from_storage(JSON, pa.array(texts, pa.string(), mask=absent))


def make_table(columns: dict[str, list[pa.Array]], lines: Iterable[Sequence[int]]) -> pa.Table:
    """Build a table from each column's chunks and the line numbers. A column with no chunks is all null."""
    runs = [np.arange(run.start, run.stop) if isinstance(run, range) else run for run in lines]
    numbers = np.concatenate([np.asarray(run, np.int32) for run in runs or [()]])
    arrays = {
        name: pa.chunked_array(chunks) if chunks else pa.nulls(len(numbers), pa.string())
        for name, chunks in columns.items()
    }
    return pa.table({**arrays, LINE: numbers}).combine_chunks()
