"""Finds the delimiter of a CSV file, and its header under any title.

An ambiguous file raises an error that gives the arguments for each reading.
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

SNIFF_ROWS = 50  # rows; a header is among the first half
TOTALS = {spell(x) for x in ("total", "totals", "grand total", "sum") for spell in (str, str.title, str.upper)}

# How well a header fits: none is found, the rows have another width, they have its width, it has the required names.
_NO_FIT, _UNEVEN, _EVEN, _NAMED = range(4)

_DECLARED = re.compile(r'"?sep=([^\w\n"])"?[,;\t ]*\n', re.IGNORECASE)  # Excel's first line


class Dialect(NamedTuple):
    """The delimiter and header of a CSV file."""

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
    file: File, text: str, selection: ColumnSelection, default_delimiter: str, delimiter: str | None, allow_titles: bool
) -> Dialect:
    """Choose the delimiter and header that fit the first rows best.

    `default_delimiter` is the format's and `delimiter` is the user's. `allow_titles` allows lines above the header.
    """
    start = above = next(at for at, character in enumerate(text) if character != "\n")  # `above` counts lines
    if declared := _DECLARED.match(text, start):
        start, above, delimiter = declared.end(), above + 1, delimiter or declared[1]
    delimiters = [delimiter] if delimiter else list(dict.fromkeys([default_delimiter, ",", ";", "\t", "|"]))
    head = text[start : start + (1 << 20)]
    rows = {candidate: _first_rows(head, candidate, above) for candidate in delimiters}
    guesses = [_guess(rows[candidate], candidate, selection, allow_titles, above) for candidate in delimiters]
    best = max(guesses, key=lambda guess: guess.score)  # Ties go to the first, which is the default.
    plain = _guess(rows[delimiters[0]], delimiters[0], selection, False, above)  # the default delimiter, and no title
    found = best.dialect
    if found == plain.dialect:
        tied = [guess.dialect for guess in guesses[1:] if guess.score == best.score and len(found.header) > 1]
        if tied and best.score[0] == _EVEN:
            raise _ambiguity_error(file, found, tied[0])
        return found
    if selection.names or (best.score[0] == _NAMED and plain.score[0] != _NAMED):
        return found
    has_title = found.line > plain.dialect.line
    if not has_title and best.score[0] == _EVEN and plain.score[0] != _NAMED and len(plain.dialect.header) == 1:
        return found  # the header splits as the rows do, and no column is called "video;caption"
    is_plain_valid = _is_valid(file, text, plain.dialect)
    if not has_title:
        if is_plain_valid:
            raise _ambiguity_error(file, plain.dialect, found)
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
    if not is_record and (is_marked or best.score[0] == _NAMED or _has_gap_below(rows[found.delimiter], len(top) - 1)):
        return found
    if is_plain_valid:
        raise _ambiguity_error(file, plain.dialect, found)
    raise file.bad(
        f"line {found.line} has more cells than line {plain.dialect.line}. If it is the header, give "
        f"`skip_rows={found.line - 1}`. If it is a record, name every column in line {plain.dialect.line} and put "
        f"quotes around cells that hold {found.delimiter!r}, or read whole lines with `format='lines', "
        f"skip_rows={plain.dialect.line}`."
    )


def require_header(file: File, text: str, dialect: Dialect) -> None:
    """Raise if the header is a record, as "a.jpg" is above "b.jpg"."""
    rows = [row for row in _first_rows(text[: 1 << 20], dialect.delimiter, 0) if row.start > dialect.skip]
    for index, name in enumerate(dialect.header):
        extension = "." + name.rpartition(".")[2].lower()
        below = (cell.lower() for row in rows for cell in row.cells[index : index + 1])
        if looks_like_file(name) and any(cell.endswith(extension) for cell in below):
            raise file.bad(
                f"line {dialect.line} names the file {name!r}, so it is a record and there is no header. "
                f"Name the columns with `names`. If it is the header, give `skip_rows={dialect.line - 1}`."
            )


def is_tab_separated(text: str) -> bool:
    """Return whether a .txt file is a sheet with a header, as Excel saves "Text" and "Unicode Text"."""
    rows = _first_rows(text[: 1 << 20], "\t", 0)
    width = len(rows[0].cells) if rows else 0
    return width > 1 and _most_have_width(rows[1:], width) and _names_its_columns(rows, _is_value)


def _ambiguity_error(file: File, first: Dialect, second: Dialect) -> SampleError:
    def reading(dialect: Dialect) -> str:
        arguments = f"delimiter={dialect.delimiter!r}, skip_rows={dialect.line - 1}"
        return f"For the columns {dialect.header[:5]}, give `{arguments}`."

    return file.bad(f"the file is ambiguous. {reading(first)} {reading(second)}")


def _is_value(cell: str) -> bool:
    """Return whether a cell holds a number or a path, which the name of a column hardly does."""
    return bool(decimal_marks(cell)) or looks_like_file(cell) or "://" in cell


def _names_its_columns(rows: list[_Row], is_value: Callable[[str], bool]) -> bool:
    """Return whether the first row has a word above a column of values, and does not start with a path itself."""
    header, records = rows[0].cells, [row.cells for row in rows[1:] if row.cells[0] not in TOTALS]
    for index, name in enumerate(header):
        cells = [record[index] for record in records if index < len(record) and record[index] not in ("", name)]
        if name and cells and not _is_value(name) and 10 * sum(map(is_value, cells)) >= 9 * len(cells):
            return not any(map(looks_like_file, header[:1]))
    return False


def _is_valid(file: File, text: str, dialect: Dialect) -> bool:
    """Return whether all rows fit the header, with no value in a column that lacks a name."""
    header, is_strict = dialect.header, dialect.delimiter != "\t"  # much TSV is written without quoting
    first = next((index for index, name in enumerate(header) if name), 0)  # pandas' index comes before it
    unnamed = [index for index in range(first, len(header)) if not header[index]]
    source = islice(each_line(file, text), dialect.skip, None)
    try:
        return not any(
            len(row) < len(header) or "".join([*row[len(header) :], *(row[index] for index in unnamed)]).strip()
            for row in csv.reader(source, delimiter=dialect.delimiter, skipinitialspace=True, strict=is_strict)
            if "".join(row).strip()
        )
    except csv.Error:
        return False


def _first_rows(head: str, delimiter: str, above: int) -> list[_Row]:
    reader = csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=True)
    rows, start = [], above + 1
    with suppress(csv.Error):
        for cells in islice(reader, 100 * SNIFF_ROWS):
            if any(map(str.strip, cells)):
                rows.append(_Row([cell.strip() for cell in cells], start, above + reader.line_num))
            if len(rows) == SNIFF_ROWS:
                break
            start = above + reader.line_num + 1
    return rows


def _guess(rows: list[_Row], delimiter: str, selection: ColumnSelection, allow_titles: bool, above: int) -> _Guess:
    """Return the best header for this delimiter, and how well it fits."""
    if selection.names or not rows:
        names = list(selection.names or ())
        skip = rows[0].start - 1 if rows else above
        if rows and list(map(fold, rows[0].cells)) == list(map(fold, names)):
            skip = rows[0].end
        fits = len(names) == 1 or _most_have_width(rows, len(names))  # One name fits the default delimiter.
        return _Guess((_EVEN if fits else _NO_FIT,), Dialect(delimiter, names, 1, skip))

    def header_at(index: int, *score: int) -> _Guess:
        return _Guess(score, Dialect(delimiter, rows[index].cells, rows[index].start, rows[index].end))

    top = range(min(len(rows), SNIFF_ROWS // 2 if allow_titles else 1))
    required = set(map(fold, selection.columns or selection.expected))
    named = [index for index in top if required and required <= set(map(fold, rows[index].cells))]
    if named:  # a title may be a column's name, too
        index = named[0]
        if len(named) > 1 and _is_title(rows, index) and not _is_title(rows, named[1]):
            index = named[1]
        return header_at(index, _NAMED, len(rows[index].cells), -index)
    for index in top:
        if not (_is_title(rows, index) if allow_titles else len(rows[index].cells) == 1):
            below = rows[index + 1 :]
            if _most_have_width(below, len(rows[index].cells)) or not (below or index):
                return header_at(index, _EVEN, -index)
            if index == 0:
                return header_at(0, _UNEVEN)
            break
    is_list = all(len(row.cells) == 1 for row in rows)  # Each of its rows resembles a title.
    has_title = allow_titles and is_list and _has_gap_below(rows, 0) and _names_its_columns(rows[1:], looks_like_file)
    return header_at(int(has_title), _NO_FIT)


def _is_title(rows: list[_Row], index: int) -> bool:
    """Return whether a row is a title or comment above the header."""
    cells = rows[index].cells
    if len(cells) == 2 and not cells[0]:  # one column beside pandas' index
        return False
    filled = sum(map(bool, cells))
    if filled == 1:
        return True
    if index + 2 >= len(rows):
        return False
    is_marked = _has_gap_below(rows, index) or cells[0].startswith("#")
    if is_marked and filled < sum(map(bool, rows[index + 1].cells)):
        return True
    has_groups = bool(cells[0]) and "" in cells  # merged cells above the names, as in "Clip,,Scores,,"
    return (is_marked or has_groups) and _names_its_columns(rows[index + 1 :], looks_like_file)


def _has_gap_below(rows: list[_Row], index: int) -> bool:
    """Return whether more empty rows follow this row than follow the next one."""
    gaps = [below.start - row.end for row, below in pairwise(rows[index : index + 3])]
    return len(gaps) == 2 and gaps[0] > gaps[1]


def _most_have_width(rows: list[_Row], width: int) -> bool:
    """Return whether most rows have `width` cells, ignoring empty ones at the end."""
    return 2 * sum(len(cells) >= width and not any(cells[width:]) for cells, _, _ in rows) > len(rows)
