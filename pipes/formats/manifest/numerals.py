"""Numbers that a manifest holds as text.

Cells are kept as they are written, because "3,7" may be a key or two labels. They become numbers here, once a
stage asks for a number.
"""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa

DECIMAL_COMMA = {b"decimal": b","}  # the metadata of a semicolon file's columns

_GAPS = " '’\xa0\u202f"  # between thousands


def _spelling(point: str, separators: str) -> re.Pattern[str]:
    whole = rf"[1-9]\d{{0,2}}(?P<gap>[{separators}])\d{{3}}(?:(?P=gap)\d{{3}})*|\d*"
    return re.compile(rf"[+-]?(?=[{point}]?\d)(?:{whole})(?:[{point}]\d*)?(?:[eE][+-]?\d+)?", re.ASCII)


_WITH_POINT, _WITH_COMMA = _spelling(".", "," + _GAPS), _spelling(",", "." + _GAPS)
_NOT_FINITE = re.compile("[+-]?(nan|inf|infinity)", re.IGNORECASE | re.ASCII)
_POINT_OR_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}")
_FROM_POINT, _FROM_COMMA = str.maketrans("", "", "," + _GAPS), str.maketrans(",", ".", "." + _GAPS)


def has_decimal_comma(field: pa.Field) -> bool:
    return DECIMAL_COMMA.items() <= (field.metadata or {}).items()


def plain_numeral(text: str, decimal_comma: bool = False) -> str:
    """`text` as `float` reads it: "1.234,5" gives "1234.5". A ValueError says what is wrong with it.

    "1,234" is refused, unless it is from a file with a `decimal_comma`. "1.234" is always what it is in Python.
    """
    numeral = text.strip().replace("−", "-")
    if _NOT_FINITE.fullmatch(numeral):
        return numeral
    with_point, with_comma = _WITH_POINT.fullmatch(numeral), _WITH_COMMA.fullmatch(numeral)
    if with_point and with_comma and "," in numeral:
        if not decimal_comma:
            whole, fraction = numeral.translate(_FROM_POINT), numeral.translate(_FROM_COMMA)
            raise ValueError(f"{text!r} may be {whole} or {fraction}. Write one of these")
        with_point = None
    if not with_point and not with_comma:
        raise ValueError(f"{text!r:.60} is no number. Correct it")
    return numeral.translate(_FROM_POINT if with_point else _FROM_COMMA).removeprefix("+")


def plain_numerals(column: pa.Array, decimal_comma: bool = False) -> tuple[pa.Array, dict[int, str]]:
    """A text column that Arrow can cast to numbers, and by row why a cell was made null."""
    with suppress(pa.ArrowInvalid):
        column.cast(pa.float64())
        return column, {}
    coded = column.dictionary_encode()
    texts: list[str] = coded.dictionary.to_pylist()
    comma = next((text for text in texts if _WITH_COMMA.fullmatch(text) and "," in text), None)
    numerals: list[str | None] = []
    causes = {}
    for code, text in enumerate(texts):
        try:
            if comma and _POINT_OR_THOUSANDS.fullmatch(text):
                raise ValueError(f"{text!r} may be {text.replace('.', '')}, as the column has {comma!r}. Write one way")
            numerals.append(plain_numeral(text, decimal_comma) if text.strip() else None)
        except ValueError as error:
            numerals.append(None)
            causes[code] = str(error)
    codes = coded.indices.fill_null(-1).to_numpy()
    faults = {row: causes[codes[row]] for row in np.flatnonzero(np.isin(codes, list(causes))).tolist()}
    return pa.array(numerals, column.type).take(coded.indices), faults
