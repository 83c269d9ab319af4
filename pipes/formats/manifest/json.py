"""JSON and JSON Lines manifests.

The standard library parses them, because Arrow's reader takes text for dates, adds keys to nested values
and refuses a column of mixed types.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa

from ...core.json_type import JSON
from ...errors import SampleError
from ...messages import some, suggest
from ...storage import File
from ..text import json_error
from .columns import RUN, Wanted, blocks, filled_lines, fold, json_array, make_table

Load = Callable[[json.JSONDecoder], tuple[list[Any], Sequence[int]]]  # a run of records, and their lines

_TYPED = json.JSONDecoder()
_SPELLED = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)

_ARROW = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}


def read_json_records(file: File, text: str, wanted: Wanted, *, by_line: bool, key: str | None) -> pa.Table:
    if by_line and not _is_one_array(text):
        return _Records(file, wanted, "line").table(_runs(file, text))
    try:
        found = _find(file, json.loads(text), key)
    except (ValueError, RecursionError) as error:
        if key is None and isinstance(error, json.JSONDecodeError) and _ends_first_line(error):
            return _Records(file, wanted, "line").table(_runs(file, text))
        raise json_error(file, error) from None

    parsed = {_TYPED: found}

    def load(start: int, decoder: json.JSONDecoder) -> tuple[list[Any], range]:
        if decoder not in parsed:
            parsed[decoder] = _find(file, decoder.decode(text), key)
        records = parsed[decoder][start : start + RUN]
        return records, range(start + 1, start + 1 + len(records))

    return _Records(file, wanted, "record").table(partial(load, start) for start in range(0, len(found), RUN))


def _is_one_array(text: str) -> bool:
    """An array of objects that was saved as .jsonl. A line that holds a row's values starts otherwise."""
    head = text[:4096].lstrip()
    return head.startswith("[") and (head[1:].lstrip().startswith("{") or head[1:].startswith("\n"))


def _ends_first_line(error: json.JSONDecodeError) -> bool:
    """JSON Lines that were saved as .json."""
    return error.msg == "Extra data" and error.colno == 1 and "\n" not in error.doc[: error.pos].strip()


def _find(file: File, value: Any, key: str | None) -> list[Any]:
    parts = [] if key is None else [key] if isinstance(value, dict) and key in value else key.split(".")
    for part in parts:
        if not isinstance(value, dict) or part not in value:
            hint = suggest(part, value) if isinstance(value, dict) else "Correct it, or leave it out."
            cause = f"`records` is {key!r}, but there is no key {part!r}. {hint}"
            raise SampleError(cause, file=file.path, kind="missing_key")
        value = value[part]
    if isinstance(value, list) or (value is None and parts):
        return value or []
    inside = value.items() if isinstance(value, dict) else ()
    arrays = [repr(".".join([*parts, name])) for name, item in inside if isinstance(item, list)]
    fix = f"Set `records` to the key that holds them: {some(arrays)}." if arrays else "Write them as one."
    raise file.bad(f"{repr(key) if parts else 'the file'} is not an array of records. {fix}")


def _runs(file: File, text: str) -> Iterator[Load]:
    return (partial(_load_lines, file, text, first, span) for first, span in blocks(file, text))


def _load_lines(
    file: File, text: str, first: int, span: slice, decoder: json.JSONDecoder
) -> tuple[list[Any], Sequence[int]]:
    lines, numbers = filled_lines(text[span], first)
    records: list[Any] = []
    parse = decoder.raw_decode
    try:
        for line in lines:
            record, end = parse(line)
            if end != len(line):
                raise json.JSONDecodeError("Extra data", line, end)
            records.append(record)
    except (ValueError, RecursionError) as error:
        raise json_error(file, error, numbers[len(records)]) from None
    return records, numbers


class _Records:
    """Turns runs of records into columns, each of one type for the whole file."""

    def __init__(self, file: File, wanted: Wanted, unit: str) -> None:
        self.file = file
        self.wanted = wanted
        self.unit = unit
        self.found: dict[str, None] = {}
        self.named: bool | None = None  # whether records are objects; the first one decides
        self.types: dict[str, set[type]] = {}
        self.inexact: set[str] = set()  # columns with an integer that a float would round

    def table(self, loads: Iterator[Load]) -> pa.Table:
        runs = [(load, *self._convert(load)) for load in loads]
        if self.named is not None:
            self.wanted.check(self.file, list(self.found), "the file")
        names = self.wanted.outputs(self.found or self.wanted.names or ())
        pieces: dict[str, list[pa.Array]] = {name: [] for name in names}
        for load, arrays, lines in runs:
            if any(array.type != self._type(name) for name, array in arrays.items()):
                arrays, _ = self._convert(load)  # a later record has widened a column
            for name in names:
                pieces[name].append(arrays[name] if name in arrays else pa.nulls(len(lines), self._type(name)))
        return make_table(pieces, [lines for _, _, lines in runs])

    def _type(self, name: str) -> pa.DataType:
        types = self.types.get(name, set())
        if types & {list, dict}:
            return JSON
        if types == {int, float} and name not in self.inexact:
            return pa.float64()
        return _ARROW[next(iter(types))] if len(types) == 1 else pa.string()

    def _convert(self, load: Load) -> tuple[dict[str, pa.Array], Sequence[int]]:
        records, lines = load(_TYPED)
        arrays, spelled = {}, None
        for name, values in self._columns(records, lines).items():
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
                    spelled = spelled or self._columns(*load(_SPELLED))
                    values = spelled[name]
                values = [v if v is None or type(v) is str else str(v).lower() for v in values]
            arrays[name] = self._array(values, kind, lines)
        return arrays, lines

    def _array(self, values: list[Any], kind: pa.DataType, lines: Sequence[int]) -> pa.Array:
        try:
            return json_array(values) if kind == JSON else pa.array(values, kind)
        except (UnicodeError, RecursionError) as error:
            if len(values) > 1:  # halve the run until the record is found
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
        if self.wanted.columns is None:
            self.wanted.check(self.file, list(self.found), "the file")
        spellings: dict[str, list[str]] = {}
        for key in keys:
            if not key.isascii():  # Arrow has to be able to store the name, too
                self._array([key], pa.string(), [next(n for r, n in zip(records, lines, strict=True) if key in r)])
            spellings.setdefault(fold(key), []).append(key)
        columns = {}
        for name in self.wanted.outputs(keys):
            match spellings.get(fold(name), []):
                case [key]:
                    columns[name] = [record.get(key) for record in records]
                case [_, *_] as several:
                    columns[name] = [self._pick(name, several, *pair) for pair in zip(records, lines, strict=True)]
        return columns

    def _pick(self, name: str, spellings: list[str], record: dict[str, Any], line: int) -> Any:
        present = [key for key in spellings if key in record]
        if len(present) < 2:
            return record[present[0]] if present else None
        if self.wanted.columns is not None and name in present:
            return record[name]
        raise self.file.bad(f"{self.unit} {line} has both {present[0]!r} and {present[1]!r}. Rename one.")

    def _object(self, record: Any, line: int) -> dict[str, Any]:
        if (type(record) is dict) != self.named or record is None:
            what = "null" if record is None else "not an object" if self.named else "an object"
            raise self.file.bad(f"{self.unit} {line} is {what}. Give all records the same form.")
        if type(record) is dict:
            return record
        if type(record) is list and not self.wanted.names:
            raise self.file.bad(f"{self.unit} {line} is an array. Name its values with `names`.")
        names, values = self.wanted.names or ["text"], record if type(record) is list else [record]
        if len(values) != len(names):
            raise self.file.bad(
                f"{self.unit} {line} has {len(values)} value(s), for the names {some(names)}. Correct it or `names`."
            )
        return dict(zip(names, values, strict=True))
