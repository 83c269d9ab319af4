"""Numbers as people and spreadsheets write them."""

import re

_GAPS = " '’\xa0\u202f"  # between thousands


def _spelling(point: str, separators: str) -> re.Pattern[str]:
    whole = rf"[1-9]\d{{0,2}}(?P<gap>[{separators}])\d{{3}}(?:(?P=gap)\d{{3}})*|\d*"
    return re.compile(rf"[+-]?(?=[{point}]?\d)(?:{whole})(?:[{point}]\d*)?(?:[eE][+-]?\d+)?", re.ASCII)


_WITH_POINT, _WITH_COMMA = _spelling(".", "," + _GAPS), _spelling(",", "." + _GAPS)
_NOT_FINITE = re.compile("[+-]?(nan|inf|infinity)", re.IGNORECASE | re.ASCII)
_FROM_POINT, _FROM_COMMA = str.maketrans("", "", "," + _GAPS), str.maketrans(",", ".", "." + _GAPS)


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
