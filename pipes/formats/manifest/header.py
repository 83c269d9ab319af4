"""Finds the delimiter of a CSV file, and its header under any title.

A file that can be read in two ways raises an error, which gives the arguments for each.
"""

import csv
import io
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import islice, pairwise
from typing import NamedTuple

from ...core.spelling import looks_like_file
from ...errors import SampleError
from ...storage import File
from ...tensors.numerals import decimal_marks
from .columns import ColumnSelection, each_line, fold

LOOK_AT = 50  # rows; a header is among the first half
TOTALS = {spell(x) for x in ("total", "totals", "grand total", "sum") for spell in (str, str.title, str.upper)}

# Grades of a header: none is found, the rows are not as wide, they are, it has the names that are asked for.
_NO_FIT, _UNEVEN, _EVEN, _NAMED = range(4)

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


class _Guess(NamedTuple):
    score: tuple[int, ...]  # starts with one of the grades above
    dialect: Dialect


def find_dialect(
    file: File, text: str, wanted: ColumnSelection, usual: str, delimiter: str | None, titles: bool
) -> Dialect:
    """`usual` is the format's delimiter and `delimiter` the user's. `titles` allows lines above the header."""
    start = above = next(at for at, character in enumerate(text) if character != "\n")  # above: in lines
    if declared := _DECLARED.match(text, start):
        start, above, delimiter = declared.end(), above + 1, delimiter or declared[1]
    delimiters = [delimiter] if delimiter else list(dict.fromkeys([usual, ",", ";", "\t", "|"]))
    rows = {each: _first_rows(text[start : start + (1 << 20)], each, above) for each in delimiters}
    guesses = [_guess(rows[each], each, wanted, titles, above) for each in delimiters]
    best = max(guesses, key=lambda guess: guess.score)  # the first of equals, which is the usual one
    plain = _guess(rows[delimiters[0]], delimiters[0], wanted, False, above)  # the file as it stands
    found = best.dialect
    if found == plain.dialect:
        rivals = [guess.dialect for guess in guesses[1:] if guess.score == best.score and len(found.header) > 1]
        if rivals and best.score[0] == _EVEN:
            raise _two_readings(file, found, rivals[0])
        return found
    if wanted.names or (best.score[0] == _NAMED and plain.score[0] != _NAMED):
        return found
    has_title = found.line > plain.dialect.line
    if not has_title and best.score[0] == _EVEN and plain.score[0] != _NAMED and len(plain.dialect.header) == 1:
        return found  # the header splits as the rows do, and no column is called "video;caption"
    is_plain_valid = _is_valid(file, text, plain.dialect)
    if not has_title:
        if is_plain_valid:
            raise _two_readings(file, plain.dialect, found)
        return found
    top = [row for row in rows[found.delimiter] if row.start < found.line]
    sheet = rows[found.delimiter][len(top) :]
    line = text[: start + (1 << 20)].split("\n", found.line)[found.line - 1]
    is_sentence = f"{found.delimiter} " in line  # as "a cat, 4k" is, also above "a dog, 1990"
    if _names_its_columns(sheet, looks_like_file if is_sentence else _is_value):
        return found
    is_record = is_sentence or any(map(_is_value, found.header))
    if is_record and is_plain_valid and not _names_its_columns(sheet, _is_value):
        return plain.dialect
    is_marked = len(top[0].cells) == len(found.header) or top[0].cells[0].startswith("#")  # as in "Title;;"
    if not is_record and (is_marked or best.score[0] == _NAMED or _is_apart(rows[found.delimiter], len(top) - 1)):
        return found
    if is_plain_valid:
        raise _two_readings(file, plain.dialect, found)
    raise file.bad(
        f"line {found.line} has more cells than line {plain.dialect.line}. If it is the header, give "
        f"`skip_rows={found.line - 1}`. If it is a record, name every column in line {plain.dialect.line} and put "
        f"quotes around cells that hold {found.delimiter!r}, or read whole lines with `format='lines', "
        f"skip_rows={plain.dialect.line}`."
    )


def require_header(file: File, text: str, dialect: Dialect) -> None:
    """Raise if the header is a record, as "a.jpg" is above "b.jpg"."""
    rows = [row for row in _first_rows(text[: 1 << 20], dialect.delimiter, 0) if row.start > dialect.skip]
    for place, name in enumerate(dialect.header):
        extension = "." + name.rpartition(".")[2].lower()
        below = (cell.lower() for row in rows for cell in row.cells[place : place + 1])
        if looks_like_file(name) and any(cell.endswith(extension) for cell in below):
            raise file.bad(
                f"line {dialect.line} names the file {name!r}, so it is a record and there is no header. "
                f"Name the columns with `names`. If it is the header, give `skip_rows={dialect.line - 1}`."
            )


def is_tab_separated(text: str) -> bool:
    """Return whether a .txt file is a sheet with a header, as Excel saves "Text" and "Unicode Text"."""
    rows = _first_rows(text[: 1 << 20], "\t", 0)
    width = len(rows[0].cells) if rows else 0
    return width > 1 and _agrees(rows[1:], width) and _names_its_columns(rows, _is_value)


def _two_readings(file: File, first: Dialect, second: Dialect) -> SampleError:
    def reading(dialect: Dialect) -> str:
        arguments = f"delimiter={dialect.delimiter!r}, skip_rows={dialect.line - 1}"
        return f"For the columns {dialect.header[:5]}, give `{arguments}`."

    return file.bad(f"the file can be read in two ways. {reading(first)} {reading(second)}")


def _is_value(cell: str) -> bool:
    """Return whether a cell holds a number or a path, which the name of a column hardly does."""
    return bool(decimal_marks(cell)) or looks_like_file(cell) or "://" in cell


def _names_its_columns(rows: list[_Row], is_value: Callable[[str], bool]) -> bool:
    """Return whether the first row has a word above a column of values, and does not start with a path itself."""
    header, records = rows[0].cells, [row.cells for row in rows[1:] if row.cells[0] not in TOTALS]
    for place, name in enumerate(header):
        cells = [record[place] for record in records if place < len(record) and record[place] not in ("", name)]
        if name and cells and not _is_value(name) and 10 * sum(map(is_value, cells)) >= 9 * len(cells):
            return not any(map(looks_like_file, header[:1]))
    return False


def _is_valid(file: File, text: str, dialect: Dialect) -> bool:
    """Whether all rows fit the header, with no value in a column that lacks a name."""
    header, is_strict = dialect.header, dialect.delimiter != "\t"  # much TSV is written without quoting
    first = next((place for place, name in enumerate(header) if name), 0)  # pandas' index comes before it
    unnamed = [place for place in range(first, len(header)) if not header[place]]
    source = islice(each_line(file, text), dialect.skip, None)
    try:
        return not any(
            len(row) < len(header) or "".join([*row[len(header) :], *(row[place] for place in unnamed)]).strip()
            for row in csv.reader(source, delimiter=dialect.delimiter, skipinitialspace=True, strict=is_strict)
            if "".join(row).strip()
        )
    except csv.Error:
        return False


def _first_rows(head: str, delimiter: str, above: int) -> list[_Row]:
    reader = csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=True)
    rows, start = [], above + 1
    with suppress(csv.Error):
        for cells in islice(reader, 100 * LOOK_AT):
            if any(map(str.strip, cells)):
                rows.append(_Row([cell.strip() for cell in cells], start, above + reader.line_num))
            if len(rows) == LOOK_AT:
                break
            start = above + reader.line_num + 1
    return rows


def _guess(rows: list[_Row], delimiter: str, wanted: ColumnSelection, titles: bool, above: int) -> _Guess:
    """The dialect under this delimiter, and how well it fits."""
    if wanted.names or not rows:
        names = list(wanted.names or ())
        skip = rows[0].start - 1 if rows else above
        if rows and list(map(fold, rows[0].cells)) == list(map(fold, names)):
            skip = rows[0].end
        fits = len(names) == 1 or _agrees(rows, len(names))  # one name: nothing is a delimiter but the usual
        return _Guess((_EVEN if fits else _NO_FIT,), Dialect(delimiter, names, 1, skip))

    def at(place: int, *score: int) -> _Guess:
        return _Guess(score, Dialect(delimiter, rows[place].cells, rows[place].start, rows[place].end))

    top = range(min(len(rows), LOOK_AT // 2 if titles else 1))
    required = set(map(fold, wanted.columns or wanted.expected))
    named = [place for place in top if required and required <= set(map(fold, rows[place].cells))]
    if named:  # a title may be a column's name, too
        place = named[1] if len(named) > 1 and _is_title(rows, named[0]) and not _is_title(rows, named[1]) else named[0]
        return at(place, _NAMED, len(rows[place].cells), -place)
    for place in top:
        if not (_is_title(rows, place) if titles else len(rows[place].cells) == 1):
            below = rows[place + 1 :]
            if _agrees(below, len(rows[place].cells)) or not (below or place):
                return at(place, _EVEN, -place)
            if place == 0:
                return at(0, _UNEVEN)
            break
    is_list = all(len(row.cells) == 1 for row in rows)  # each of its rows looks like a title
    has_title = titles and is_list and _is_apart(rows, 0) and _names_its_columns(rows[1:], looks_like_file)
    return at(int(has_title), _NO_FIT)


def _is_title(rows: list[_Row], place: int) -> bool:
    cells = rows[place].cells
    if len(cells) == 2 and not cells[0]:  # one column beside pandas' index
        return False
    filled = sum(map(bool, cells))
    if filled == 1:
        return True
    if place + 2 >= len(rows):
        return False
    is_marked = _is_apart(rows, place) or cells[0].startswith("#")
    if is_marked and filled < sum(map(bool, rows[place + 1].cells)):
        return True
    has_groups = bool(cells[0]) and "" in cells  # merged cells above the names, as in "Clip,,Scores,,"
    return (is_marked or has_groups) and _names_its_columns(rows[place + 1 :], looks_like_file)


def _is_apart(rows: list[_Row], place: int) -> bool:
    """Return whether more empty rows follow this row than follow the next one."""
    gaps = [below.start - row.end for row, below in pairwise(rows[place : place + 3])]
    return len(gaps) == 2 and gaps[0] > gaps[1]


def _agrees(rows: list[_Row], width: int) -> bool:
    """Whether most rows have `width` cells, empty ones at the end aside."""
    return 2 * sum(len(cells) >= width and not any(cells[width:]) for cells, _, _ in rows) > len(rows)
