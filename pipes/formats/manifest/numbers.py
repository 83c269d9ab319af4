"""Converts a column of text to numbers.

CSV cells are kept as written, because "3,7" may be a key or two labels. They are converted only when a stage needs
numbers.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.context import TableContext
from ...core.table import LINE, MANIFEST, TEXT, Table
from ...errors import RecipeError, SampleError
from ...storage import paths
from ...tensors.numerals import decimal_marks, describe_ambiguity, plain_numeral
from . import DECIMAL_COMMA

# Metadata keys of a column that `join` added: the prefix of its MANIFEST and LINE columns, and the manifest's folder.
JOINED_AS, JOINED_FROM = b"joined as", b"joined from"

_AMBIGUOUS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"  # 1.200 and 1,200, whose mark may separate thousands


def numerals(table: Table, name: str, context: TableContext) -> tuple[Table, pa.Array]:
    """Return the table, and the column as text that Arrow can cast to numbers.

    A cell that is not a number is a bad sample. It becomes null, and its row is marked in the returned table.
    """
    column = table.text(name)
    metadata = (name in table.names and table.data.field(name).metadata) or {}
    decimal_comma = DECIMAL_COMMA.items() <= metadata.items()
    where = partial(_where, table, name)
    plain, causes = _normalised(column, decimal_comma)
    if causes and plain.null_count == len(plain) and all("no number" in cause for cause in causes.values()):
        row, cause = next(iter(causes.items()))
        raise RecipeError(f"{context.stage}: {name} cannot be tested or used as numbers. {where(row)}: {cause}.")
    gone = table.drop_mask()
    rows = np.array([row for row in causes if not gone[row]], np.int64)
    errors = [
        SampleError(f"in {name!r}, {causes[row]}.", file=where(row), kind="dtype", key=key)
        for row, key in zip(rows.tolist(), table.keys(rows), strict=True)
    ]
    context.reject(errors, f"cells of {name!r} cannot be read as numbers")
    return table.mark_dropped(np.isin(np.arange(len(table)), rows)), plain


def require_clear_numbers(table: Table, names: Iterable[str]) -> None:
    """Raise if one of these columns has a point that may separate thousands.

    A stage that converts one cell at a time cannot decide, since that depends on the other cells and on the file.
    """
    for name in sorted(set(names).intersection(table.names)):
        if DECIMAL_COMMA.items() <= (table.data.field(name).metadata or {}).items():
            column = table.text(name)
            for row, cause in _normalised(column, decimal_comma=True)[1].items():
                if re.match(_AMBIGUOUS, column[row].as_py()):
                    raise SampleError(f"in {name!r}, {cause}.", file=_where(table, name, row), kind="dtype")


def _where(table: Table, name: str, row: int) -> str:
    """Return the file and line of a cell, also in a column that `join` added."""
    metadata = (name in table.names and table.data.field(name).metadata) or {}
    if prefix := metadata.get(JOINED_AS, b"").decode():
        file, line = (table.stored(prefix + part)[row].as_py() for part in (MANIFEST, LINE))
        return f"{paths.join(metadata[JOINED_FROM].decode(), file)}, line {line}"
    return table.where(row)


def _normalised(column: pa.Array, decimal_comma: bool) -> tuple[pa.Array, dict[int, str]]:
    """Return the plain numerals, and for each row that has none the reason."""
    if not (decimal_comma and pc.any(pc.match_substring_regex(column, _AMBIGUOUS)).as_py()):
        with suppress(pa.ArrowInvalid):
            column.cast(pa.float64())
            return column, {}
    encoded = column.dictionary_encode()
    texts: list[str] = encoded.dictionary.to_pylist()
    # An ambiguous mark is a decimal mark if the other cells, or else the kind of file, show that it is one.
    marks_seen = {marks for marks in map(decimal_marks, texts) if len(marks) == 1}
    decimal = "".join(marks_seen) or ("," if decimal_comma else ".")
    plain: list[str | None] = [None] * len(texts)
    causes: dict[int, str] = {}
    for code, text in enumerate(texts):
        if re.match(_AMBIGUOUS, text.strip()) and decimal not in text:
            causes[code] = describe_ambiguity(text.strip())
        elif text.strip():
            try:
                plain[code] = plain_numeral(text, decimal)
            except ValueError as error:
                causes[code] = f"{error}, or leave the cell empty"
    codes = encoded.indices.fill_null(-1).to_numpy()
    by_row = {row: causes[codes[row]] for row in np.flatnonzero(np.isin(codes, list(causes))).tolist()}
    return pa.array(plain, TEXT).take(encoded.indices), by_row
