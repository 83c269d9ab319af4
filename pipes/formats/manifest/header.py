"""Finds the delimiter of a CSV file, and its header under any title."""

import csv
import io
import re
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from .columns import Wanted, fold

LOOK_AT = 50  # rows; a header is among the first half

_DECLARED = re.compile(r'"?sep=([^\w\n"])"?[,;\t ]*\n', re.IGNORECASE)  # Excel's first line


class Dialect(NamedTuple):
    delimiter: str
    header: list[str]
    line: int  # where the header starts
    skip: int  # lines before the first record


class _Row(NamedTuple):
    cells: list[str]
    start: int
    end: int


def find_dialect(text: str, wanted: Wanted, usual: str) -> Dialect:
    declared = _DECLARED.match(text)
    head = "\n" + text[declared.end() : 1 << 20] if declared else text[: 1 << 20]
    delimiters = [declared[1]] if declared else list(dict.fromkeys([usual, ",", ";", "\t", "|"]))
    guesses = [_guess(_first_rows(head, delimiter), delimiter, wanted) for delimiter in delimiters]
    return max(guesses, key=lambda guess: guess[0])[1]  # the first of equals, which is the usual one


def _first_rows(head: str, delimiter: str) -> list[_Row]:
    reader = csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=True)
    rows, start = [], 1
    with suppress(csv.Error):
        for cells in islice(reader, 100 * LOOK_AT):
            if any(map(str.strip, cells)):
                rows.append(_Row([cell.strip() for cell in cells], start, reader.line_num))
            if len(rows) == LOOK_AT:
                break
            start = reader.line_num + 1
    return rows


def _guess(rows: list[_Row], delimiter: str, wanted: Wanted) -> tuple[tuple[int, ...], Dialect]:
    """The dialect under this delimiter, and a score for how well it fits."""
    if wanted.names or not rows:
        names = list(wanted.names or ())
        skip = rows[0].end if rows and list(map(fold, rows[0].cells)) == list(map(fold, names)) else 0
        fits = len(names) == 1 or _agrees(rows, len(names))  # one name: nothing is a delimiter but the usual
        return (fits,), Dialect(delimiter, names, 1, skip or (rows[0].start - 1 if rows else 0))

    def dialect(place: int) -> Dialect:
        return Dialect(delimiter, rows[place].cells, rows[place].start, rows[place].end)

    top = range(min(len(rows), LOOK_AT // 2))
    required = set(map(fold, wanted.columns or ()))
    named = [place for place in top if required and required <= set(map(fold, rows[place].cells))]
    if named:  # a title may be a column's name, too
        place = named[1] if len(named) > 1 and _is_title(rows, named[0]) and not _is_title(rows, named[1]) else named[0]
        return (3, len(rows[place].cells), -place), dialect(place)
    for place in top:
        if not _is_title(rows, place):
            below = rows[place + 1 :]
            if _agrees(below, len(rows[place].cells)) or not (below or place):
                return (2, -place), dialect(place)
            if place == 0:
                return (1,), dialect(0)
            break
    return (0,), dialect(0)


def _is_title(rows: list[_Row], place: int) -> bool:
    cells, _, end = rows[place]
    if len(cells) == 2 and not cells[0]:  # one column beside pandas' index
        return False
    filled = sum(map(bool, cells))
    if filled == 1:
        return True
    if place + 2 >= len(rows):
        return False
    below = rows[place + 1]
    apart = below.start > end + 1 and rows[place + 2].start == below.end + 1  # and not double-spaced
    return (apart or cells[0].startswith("#")) and filled < sum(map(bool, below.cells))


def _agrees(rows: list[_Row], width: int) -> bool:
    """Whether most rows have `width` cells, empty ones at the end aside."""
    return 2 * sum(len(cells) >= width and not any(cells[width:]) for cells, _, _ in rows) > len(rows)
