"""Converts the user's tables and values to Arrow columns."""

import ast
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from ..errors import RecipeError
from .table import CHUNK, HIDDEN, KEY, TEXT, Table

_PLAIN = frozenset({str, int, float, bool, bytes, type(None)})


def typed_column(name: str, values: Iterable[Any]) -> pa.ChunkedArray:
    """Return `values` as a column of the one type that holds all of them."""
    parts, rest = [], iter(values)
    while chunk := [value if type(value) in _PLAIN else _plain(value) for value in islice(rest, CHUNK)]:
        parts.append(_converted(name, lambda: pa.table({name: pa.array(chunk)})))
    if not parts:
        return pa.chunked_array([], pa.null())
    column = _converted(name, lambda: pa.concat_tables(parts, promote_options="permissive"))[name]
    return column.cast(TEXT) if column.type == pa.string() else column


def list_column(table: Table, name: str) -> pa.Array:
    """Return a column as lists, whether it is stored as lists, as JSON or as text."""
    column = table.column(name)
    if not isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        column = typed_column(name, map(items_in, table.values(name, np.arange(len(table))))).combine_chunks()
    return column.cast(pa.large_list(getattr(column.type, "value_type", pa.null())))


def items_in(cell: Any) -> Sequence[Any]:
    """Return the items of a cell. A CSV spells a list as JSON or as Python does, and one item may stand alone."""
    if isinstance(cell, str) and cell.strip()[:1] == "[":
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return list(parse(cell.strip()))
    return cell if isinstance(cell, list | tuple) else [] if cell is None else [cell]


def _converted(name: str, convert: Any) -> Any:
    try:
        return convert()
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise RecipeError(
            f"the values of {name!r} do not fit one Arrow type ({error}). Give numbers, text, or lists or dicts of "
            "them, all of one kind, and None for an empty cell."
        ) from None


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def to_arrow(rows: Any) -> pa.Table:
    """Return an Arrow copy of a pandas or Arrow table, a dict of columns or a list of dicts."""
    if hasattr(rows, "reset_index") and hasattr(rows, "columns"):  # pandas, whose index is a column if it is named
        rows = rows.reset_index(drop=not any(rows.index.names))
        rows = _by_name([(name, column.astype(object).where(column.notna(), None)) for name, column in rows.items()])
    elif hasattr(rows, "__arrow_c_stream__"):
        rows = pa.table(rows)
        rows = _by_name(list(zip(rows.column_names, rows.columns, strict=True)))
    elif isinstance(rows, Iterable) and not isinstance(rows, Mapping | str | bytes):
        records = list(rows)
        if all(isinstance(record, Mapping) for record in records):
            names = dict.fromkeys(name for record in records for name in record)
            rows = {name: [record.get(name) for record in records] for name in names}
    if not isinstance(rows, Mapping):
        raise RecipeError(
            f"a table cannot be made of this {type(rows).__name__}. Give an Arrow or pandas table, a dict of "
            "columns or a list of dicts; for a file, use read_manifest."
        )
    columns = {name: _column(name, values) for name, values in rows.items()}
    if len(set(lengths := [len(column) for column in columns.values()])) > 1:
        raise RecipeError(f"the columns differ in length: {dict(zip(columns, lengths, strict=True))}.")
    return pa.table(columns).combine_chunks()


def _by_name(columns: list[tuple[Any, Any]]) -> dict[Any, Any]:
    if len(dict(columns)) < len(columns):
        raise RecipeError("two columns of the table have one name. Rename one of them.")
    return dict(columns)


def _column(name: Any, values: Any) -> pa.Array | pa.ChunkedArray:
    if not isinstance(name, str) or name in (*HIDDEN, KEY):
        raise RecipeError(f"a column cannot be called {name!r}. Give it another name, as text.")
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values.cast(TEXT) if str(values.type) == "string_view" else values
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "biuf":
        return pa.array(values.astype(values.dtype.newbyteorder("=")))
    if isinstance(values, str | bytes | Mapping) or not (isinstance(values, Sequence) or hasattr(values, "tolist")):
        raise RecipeError(f"the column {name!r} must be a list of values, not a {type(values).__name__}.")
    return typed_column(name, values.tolist() if hasattr(values, "tolist") else values)
