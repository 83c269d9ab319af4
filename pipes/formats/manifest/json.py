"""Reads JSON and JSON Lines manifests.

The standard library parses them, because Arrow's reader mistakes text for dates, adds keys to nested values
and fails on a column of mixed types.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import chain
from typing import Any

import pyarrow as pa

from ...core.json_type import JSON
from ...core.spelling import looks_like_file
from ...errors import SampleError
from ...messages import format_list, suggest
from ...storage import File
from ..text import json_error
from .columns import ROWS_AT_ONCE, ColumnSelection, blocks, fold, json_array, make_table, non_blank_lines

# Parses a batch of records with the given decoder, and returns them with their line numbers.
BatchParser = Callable[[json.JSONDecoder], tuple[list[Any], Sequence[int]]]

_TYPED = json.JSONDecoder()
_VERBATIM = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)  # keeps numbers as written
_SEPARATOR = re.compile(r"[\s,]*")  # what may separate records

_ARROW_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}


def read_json_records(file: File, text: str, selection: ColumnSelection, *, by_line: bool, key: str | None) -> pa.Table:
    """Read a table from JSON text. `key` is the dotted key of the records in a JSON object."""
    if not by_line or _is_one_array(text):

        def parse(decoder: json.JSONDecoder) -> tuple[list[Any], range]:
            records = _find_records(file, decoder.decode(text), key, selection.names)
            return records, range(1, len(records) + 1)

        try:
            return _TableBuilder(file, selection, "record").table(_in_batches(parse))
        except (ValueError, RecursionError) as error:
            # "Extra data" means that this is JSON Lines in a file named .json.
            if key is not None or getattr(error, "msg", "") != "Extra data":
                raise json_error(file, error) from None
    try:
        return _TableBuilder(file, selection, "line").table(_line_batches(file, text))
    except _NotLineDelimitedError:
        return _TableBuilder(file, selection, "line").table(_in_batches(partial(_parse_sequence, file, text)))


class _NotLineDelimitedError(Exception):
    """A line does not hold exactly one record, so the file cannot be parsed a block of lines at a time."""


def _in_batches(parse_all: BatchParser) -> Iterator[BatchParser]:
    """Split the records of a file that is parsed whole into batches."""
    parsed = cache(parse_all)

    def parse_batch(start: int, decoder: json.JSONDecoder) -> tuple[list[Any], Sequence[int]]:
        records, lines = parsed(decoder)
        return records[start : start + ROWS_AT_ONCE], lines[start : start + ROWS_AT_ONCE]

    return (partial(parse_batch, start) for start in range(0, len(parsed(_TYPED)[0]), ROWS_AT_ONCE))


def _is_one_array(text: str) -> bool:
    """Return whether a .jsonl file is really one array of objects, rather than an array of values on each line."""
    head = text[:4096].lstrip()
    return head.startswith("[") and (head[1:].lstrip().startswith("{") or head[1:].startswith("\n"))


def _find_records(file: File, value: Any, key: str | None, names: Sequence[str] | None) -> list[Any]:
    """Return the list of records in a parsed document."""
    parts = [] if key is None else key.split(".")
    if key is not None and isinstance(value, dict) and key in value:  # The key itself may contain dots.
        parts = [key]
    for part in parts:
        if not isinstance(value, dict) or part not in value:
            hint = suggest(part, value) if isinstance(value, dict) else "Correct it, or leave it out."
            cause = f"`records` is {key!r}, but there is no key {part!r}. {hint}"
            raise SampleError(cause, file=file.path, kind="missing_key")
        value = value[part]
    if isinstance(value, list) or (value is None and parts):
        return value or []
    if isinstance(value, dict) and (records := _from_pandas(value) or _from_object(file, value, names)):
        return records
    inside = value.items() if isinstance(value, dict) else ()
    keys = [repr(".".join([*parts, name])) for name, item in inside if isinstance(item, list | dict)]
    fix = f"Set `records` to the key that holds them: {format_list(keys)}." if keys else "Write them as one."
    raise file.bad(
        f"{repr(key) if parts else 'the file'} is not an array of records. {fix} "
        "If each key is the name of a sample, give `names=['key']`."
    )


def _from_pandas(value: dict[str, Any]) -> list[Any] | None:
    """Return the records that `to_json` writes with `orient="table"` or `"split"`, or None for another object."""
    match value:
        case {"schema": {"fields": list()}, "data": list(records)}:
            return records
        case {"columns": list(columns), "data": list(rows)}:
            if all(type(row) is list and len(row) == len(columns) for row in rows):
                records = [dict(zip(map(str, columns), row, strict=True)) for row in rows]
                match value.get("index"):
                    case [str(), *_] as index if len(index) == len(records):
                        return [{"key": name} | record for name, record in zip(index, records, strict=True)]
                return records
    return None


def _from_object(file: File, value: dict[str, Any], names: Sequence[str] | None) -> list[Any] | None:
    """Return the records of an object that has one under each sample's name, or None if it is something else."""
    items = list(value.values())
    are_objects = set(map(type, items)) == {dict}
    if not names and not all(map(looks_like_file, value)):
        if not are_objects or not any(all(field in item for item in items) for field in items[0]):
            return None
        if all(map(str.isdecimal, items[0])):  # pandas' `to_json` writes columns, with the cells by row number
            rows = dict.fromkeys(chain.from_iterable(items))
            return [{name: cells.get(row) for name, cells in value.items()} for row in rows]
        is_wrapper = len(items) == 1 and set(map(type, items[0].values())) <= {dict, list}
        if is_wrapper:
            return None
        if all(map(looks_like_file, items[0])):  # the same, for an index of file names
            rows = dict.fromkeys(chain.from_iterable(items))
            return [{"key": row} | {name: cells.get(row) for name, cells in value.items()} for row in rows]
    elif names and not all(map(looks_like_file, value)) and len(names) > 1 and list in map(type, items):
        return None  # `names` is for the values of arrays that `records` has to find
    key, field, *_ = *(names or ["key"]), "text"
    records = []
    for name, item in value.items():
        record = item if type(item) is dict else {} if item is None else {field: item}
        if record.get(key, name) != name:
            raise file.bad(f"the record {name!r} has a {key!r} already. Name the column of the keys with `names`.")
        records.append({key: name} | record)
    return records


def _line_batches(file: File, text: str) -> Iterator[BatchParser]:
    return (partial(_parse_lines, text, first, span) for first, span in blocks(file, text))


def _parse_lines(text: str, first: int, span: slice, decoder: json.JSONDecoder) -> tuple[list[Any], Sequence[int]]:
    lines, numbers = non_blank_lines(text[span], first)
    records: list[Any] = []
    parse = decoder.raw_decode
    try:
        for line in lines:
            record, end = parse(line)
            if end != len(line):
                raise _NotLineDelimitedError
            records.append(record)
    except (ValueError, RecursionError):
        raise _NotLineDelimitedError from None
    return records, numbers


def _parse_sequence(file: File, text: str, decoder: json.JSONDecoder) -> tuple[list[Any], list[int]]:
    """Parse records that follow each other with any line breaks, as jq and formatters write them."""
    records, lines, line, start, end = [], [], 1, 0, 0
    while (gap := _SEPARATOR.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            record, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            # An unfinished record is only noticed where the next one starts.
            is_inside = isinstance(error, json.JSONDecodeError) and error.colno > 1
            raise json_error(file, error, None if is_inside else line) from None
        if type(record) not in (dict, list) and text[end : end + 80].partition("\n")[0].strip(" \t,"):
            raise json_error(file, json.JSONDecodeError("Extra data", text, end))
        records.append(record)
        lines.append(line)
    return records, lines


class _TableBuilder:
    """Converts batches of records to columns, each with one type for the whole file."""

    def __init__(self, file: File, selection: ColumnSelection, unit: str) -> None:
        self.file = file
        self.selection = selection
        self.unit = unit
        self.found: dict[str, None] = {}
        self.named: bool | None = None  # whether records are objects; the first one decides
        self.types: dict[str, set[type]] = {}
        self.inexact: set[str] = set()  # columns with an integer that a float would round

    def table(self, parsers: Iterator[BatchParser]) -> pa.Table:
        batches = [(parse_batch, *self._convert(parse_batch)) for parse_batch in parsers]
        if self.named is not None:
            self.selection.check(self.file, list(self.found), "the file")
        names = self.selection.outputs(self.found or self.selection.names or ())
        chunks: dict[str, list[pa.Array]] = {name: [] for name in names}
        for parse_batch, arrays, lines in batches:
            if any(array.type != self._type(name) for name, array in arrays.items()):
                arrays, _ = self._convert(parse_batch)  # a later record has widened a column
            for name in names:
                chunks[name].append(arrays[name] if name in arrays else pa.nulls(len(lines), self._type(name)))
        return make_table(chunks, [lines for _, _, lines in batches])

    def _type(self, name: str) -> pa.DataType:
        types = self.types.get(name, set())
        if types & {list, dict}:
            return JSON
        if types == {int, float} and name not in self.inexact:
            return pa.float64()
        return _ARROW_TYPES[next(iter(types))] if len(types) == 1 else pa.string()

    def _convert(self, parse_batch: BatchParser) -> tuple[dict[str, pa.Array], Sequence[int]]:
        records, lines = parse_batch(_TYPED)
        arrays, verbatim = {}, None
        for name, values in self._columns(records, lines).items():
            types = set(map(type, values)) - {type(None)}
            if float in types:  # NaN is what pandas has in an empty cell
                values = [value if value == value else None for value in values]
                types = set(map(type, values)) - {type(None)}
            if not types:
                continue
            self.types.setdefault(name, set()).update(types)
            if int in types:
                integers = values if all(values) and len(types) == 1 else [v for v in values if type(v) is int]
                least, most = min(integers), max(integers)
                if max(most, -least) > 2**53:
                    self.inexact.add(name)
                if most >= 2**63 or least < -(2**63):
                    self.types[name].add(str)
            kind = self._type(name)
            if kind == pa.string() and types != {str}:
                if float in types:
                    verbatim = verbatim or self._columns(*parse_batch(_VERBATIM))
                    values = [None if v is None else text for v, text in zip(values, verbatim[name], strict=True)]
                values = [v if v is None or type(v) is str else str(v).lower() for v in values]
            arrays[name] = self._array(values, kind, lines)
        return arrays, lines

    def _array(self, values: list[Any], kind: pa.DataType, lines: Sequence[int]) -> pa.Array:
        try:
            return json_array(values) if kind == JSON else pa.array(values, kind)
        except (UnicodeError, RecursionError) as error:
            if len(values) > 1:  # halve the batch until the record is found
                half = len(values) // 2
                self._array(values[:half], kind, lines[:half])
                self._array(values[half:], kind, lines[half:])
            deep = isinstance(error, RecursionError)
            what = "is nested too deeply" if deep else r"has half a character (a lone \ud800 to \udfff)"
            raise self.file.bad(f"{self.unit} {lines[0]} {what}. Correct it.") from None

    def _columns(self, records: list[Any], lines: Sequence[int]) -> dict[str, list[Any]]:
        if not records:
            return {}
        if self.named is None:
            self.named = type(records[0]) is dict
        if not self.named or set(map(type, records)) != {dict}:
            records = [self._object(record, line) for record, line in zip(records, lines, strict=True)]
        keys = dict.fromkeys(chain.from_iterable(records))
        self.found |= keys
        if self.selection.columns is None:
            self.selection.check(self.file, list(self.found), "the file")
        spellings: dict[str, list[str]] = {}
        for key in keys:
            if not key.isascii():  # Arrow has to be able to store the name, too
                self._array([key], pa.string(), [next(n for r, n in zip(records, lines, strict=True) if key in r)])
            spellings.setdefault(fold(key), []).append(key)
        columns = {}
        for name in self.selection.outputs(keys):
            match spellings.get(fold(name), []):
                case [key]:
                    columns[name] = [record.get(key) for record in records]
                case [_, *_] as several:
                    columns[name] = [self._value_of(name, several, *pair) for pair in zip(records, lines, strict=True)]
        return columns

    def _value_of(self, name: str, spellings: list[str], record: dict[str, Any], line: int) -> Any:
        present = [key for key in spellings if key in record]
        if len(present) < 2:
            return record[present[0]] if present else None
        if self.selection.columns is not None and name in present:
            return record[name]
        raise self.file.bad(f"{self.unit} {line} has both {present[0]!r} and {present[1]!r}. Rename one.")

    def _object(self, record: Any, line: int) -> dict[str, Any]:
        if (type(record) is dict) != self.named or record is None:
            what = "null" if record is None else "not an object" if self.named else "an object"
            raise self.file.bad(f"{self.unit} {line} is {what}. Give all records the same form.")
        if type(record) is dict:
            return record
        if type(record) is list and not self.selection.names:
            raise self.file.bad(f"{self.unit} {line} is an array. Name its values with `names`.")
        names, values = self.selection.names or ["text"], record if type(record) is list else [record]
        if len(values) != len(names):
            raise self.file.bad(
                f"{self.unit} {line} has {len(values)} value(s), for the names {format_list(names)}. Correct it or "
                "`names`."
            )
        return dict(zip(names, values, strict=True))
