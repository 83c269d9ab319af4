"""Parses numbers that are written with thousands separators or a decimal comma."""

import re

_GAPS = " '’\xa0\u202f"  # characters that can only separate thousands


def _number_pattern(point: str, separators: str) -> re.Pattern[str]:
    whole = rf"[1-9]\d{{0,2}}(?P<gap>[{separators}])\d{{3}}(?:(?P=gap)\d{{3}})*|\d*"
    return re.compile(rf"[+-]?(?=[{point}]?\d)(?:{whole})(?:[{point}]\d*)?(?:[eE][+-]?\d+)?", re.ASCII)


_WITH_POINT, _WITH_COMMA = _number_pattern(".", "," + _GAPS), _number_pattern(",", "." + _GAPS)
_NOT_FINITE = re.compile("[+-]?(nan|inf|infinity)", re.IGNORECASE | re.ASCII)
_FROM_POINT, _FROM_COMMA = str.maketrans("", "", "," + _GAPS), str.maketrans(",", ".", "." + _GAPS)


def decimal_marks(text: str) -> str:
    """Return the decimal marks under which `text` is a number: ".", "," or both."""
    numeral = text.strip().replace("−", "-")
    return "." * bool(_WITH_POINT.fullmatch(numeral)) + "," * bool(_WITH_COMMA.fullmatch(numeral))


def plain_numeral(text: str, decimal: str | None = None) -> str:
    """Return `text` in the form that `float` reads, such as "1234.5" for "1.234,5", or raise a ValueError.

    The `decimal` mark decides "1,234" and "1.234". Without it, the first raises and the second is read as in Python.
    """
    numeral = text.strip().replace("−", "-")
    if _NOT_FINITE.fullmatch(numeral):
        return numeral
    with_point, with_comma = _WITH_POINT.fullmatch(numeral), _WITH_COMMA.fullmatch(numeral)
    if with_point and with_comma:
        if decimal is None and "," in numeral:
            raise ValueError(describe_ambiguity(numeral))
        with_point = None if decimal == "," else with_point
    if not with_point and not with_comma:
        raise ValueError(f"{text!r:.60} is no number. Correct it")
    return numeral.translate(_FROM_POINT if with_point else _FROM_COMMA).removeprefix("+")


def describe_ambiguity(numeral: str) -> str:
    """Describe a numeral whose one mark may be a decimal mark or a thousands separator."""
    whole, fraction = re.sub("[.,]", "", numeral), numeral.replace(",", ".")
    return f"{numeral!r} may be {whole} or {fraction}. Read the manifest with `decimal='.'` or `decimal=','`"
