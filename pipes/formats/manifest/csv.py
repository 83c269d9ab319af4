"""CSV and TSV manifests.

The standard library parses them, because Arrow's reader counts no lines and lets a stray quote swallow rows.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, compress, islice

import pyarrow as pa
import pyarrow.compute as pc

from ...core.spelling import looks_like_file
from ...errors import SampleError
from ...storage import File
from ...tensors.numerals import decimal_marks
from .columns import DECIMAL_COMMA, MAX_LINE, RUN, ColumnSelection, each_line, fold, make_table
from .header import LOOK_AT, TOTALS, Dialect, find_dialect, require_header

CsvCells = list[list[str]]


class _BadQuoteError(SampleError):
    """The quotes of the file do not follow the rules of CSV."""


def read_csv(
    file: File, text: str, wanted: ColumnSelection, usual: str, delimiter: str | None, titles: bool
) -> pa.Table:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))  # one setting for the process; never lowered
    dialect = find_dialect(file, text, wanted, usual, delimiter, titles)
    if titles and not wanted.names:
        require_header(file, text, dialect)
    try:
        return _read(file, text, wanted, dialect, quoted=True)
    except _BadQuoteError:
        if dialect.delimiter == "\t":  # much TSV is written without quoting, so its quotes are plain text
            return _read(file, text, wanted, dialect, quoted=False)
    padded = rf'(?:^|(?<={re.escape(dialect.delimiter)})) *("[^"]*(?:""[^"]*)*")[ \t]*'
    return _read(file, re.sub(padded, r"\1", text, flags=re.MULTILINE), wanted, dialect, quoted=True)


def _read(file: File, text: str, wanted: ColumnSelection, dialect: Dialect, *, quoted: bool) -> pa.Table:
    header = [name or f"column_{place}" for place, name in enumerate(dialect.header, 1)]
    places = wanted.places(file, header, "`names`" if wanted.names else f"the header in line {dialect.line}")
    required = [name for name in places if name in (wanted.columns or ()) or name not in wanted.optional]
    needed = max((at + 1 for name in required if dialect.header[at := places[name] or 0]), default=0)
    pieces: dict[str, list[pa.Array]] = {name: [] for name in places}
    numbers = []
    top: CsvCells = []
    for rows, lines in _runs(file, text, dialect, quoted):
        firsts = [row[0].strip() for row in rows] if set(map(len, rows)) == {len(header)} else [""]
        if not all(firsts) or dialect.header[0] in firsts:
            rows, lines = _tidy(file, rows, lines, dialect, needed)
        top = top or rows[:LOOK_AT]
        if not TOTALS.isdisjoint(row[0] for row in rows) and looks_like_file(top[0][0].strip()):
            kept = [row[0] not in TOTALS for row in rows]  # below a column of files, "Total" is no sample
            rows, lines = list(compress(rows, kept)), list(compress(lines, kept))
        numbers.append(lines)
        for name, place in places.items():
            if place is not None:
                pieces[name].append(pa.array([row[place] for row in rows], pa.string()))
    for name, place in places.items():
        if place is not None:
            cells = pc.utf8_trim_whitespace(pa.chunked_array(pieces[name], pa.string()))
            cells = pc.if_else(pc.equal(cells, ""), pa.scalar(None, pa.string()), cells)
            pieces[name] = cells.chunks
            if dialect.header[place] or wanted.columns is not None:
                continue
            if cells.null_count == len(cells):  # only a spare delimiter
                del pieces[name]
            elif any(dialect.header[:place]):  # pandas leaves only its index unnamed, and that comes first
                raise file.bad(
                    f"column {place + 1} has values but no name in line {dialect.line}. Name it, or say with "
                    "`columns` which ones to read. If the header is further down, give `skip_rows`."
                )
    table = make_table(pieces, numbers)
    if dialect.delimiter != ";" and not any(map(_has_decimal_commas, zip(*top, strict=False))):
        return table
    return table.cast(pa.schema([field.with_metadata(DECIMAL_COMMA) for field in table.schema]))


def _has_decimal_commas(cells: Sequence[str]) -> bool:
    marks = {decimal_marks(cell) for cell in cells if cell.strip()}
    return "," in marks and marks <= {",", ".,"}


def _runs(file: File, text: str, dialect: Dialect, quoted: bool) -> Iterator[tuple[CsvCells, Sequence[int]]]:
    """Rows below the header, a run at a time, with the lines where they start."""
    reader = csv.reader(
        islice(each_line(file, text), dialect.skip, None),
        delimiter=dialect.delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    while True:
        rows: CsvCells = []
        first = dialect.skip + reader.line_num + 1
        try:
            rows.extend(islice(reader, RUN))  # keeps the rows before an error
        except csv.Error as error:
            raise _BadQuoteError(
                f"the row in line {_starts(rows, first)[-1]} has a quote that is not closed where its "
                f"cell ends ({error}). Put quotes around the whole cell, and double those inside it.",
                file=file.path,
            ) from None
        if not rows:
            return
        if dialect.skip + reader.line_num + 1 == first + len(rows):
            yield rows, range(first, first + len(rows))
            continue
        lines = _starts(rows, first)[:-1]
        if dialect.delimiter == "\t":
            _refuse_swallowed(file, rows, lines, len(dialect.header))
        yield rows, lines


def _starts(rows: CsvCells, first: int) -> list[int]:
    return list(accumulate(("".join(row).count("\n") + 1 for row in rows), initial=first))


def _refuse_swallowed(file: File, rows: CsvCells, lines: Sequence[int], width: int) -> None:
    """In TSV without quoting, two stray quotes would join the rows between them into one cell."""
    for row, line in zip(rows, lines, strict=True):
        parts = "\t".join(row).split("\n")
        if width > 1 and len(parts) > 1 and all(part.count("\t") == width - 1 for part in parts):
            raise file.bad(
                f"lines {line} to {line + len(parts) - 1} are ambiguous: they may be whole rows with stray "
                "quotes, or one row with a quoted cell. Remove the quotes, or save the file as JSON Lines."
            )


def _tidy(
    file: File, rows: CsvCells, lines: Sequence[int], dialect: Dialect, needed: int
) -> tuple[CsvCells, list[int]]:
    """Without blank rows and the repeated headers of joined files, and with every row at full width."""
    width, header = len(dialect.header), list(map(fold, dialect.header))
    kept, numbers = [], []
    for row, line in zip(rows, lines, strict=True):
        if not "".join(row).strip():
            continue
        if width > 1 and row[0].strip() == dialect.header[0] and list(map(fold, row)) == header:
            continue
        if len(row) < needed or "".join(row[width:]).strip():
            fix = f"Put quotes around a cell that holds {dialect.delimiter!r}."
            raise file.bad(
                f"line {line} has {len(row)} cell(s) for {width} column(s). "
                + (fix if len(row) > width else "Complete the row, or remove it.")
                + f" If the header in line {dialect.line} is misread, give `delimiter` or `skip_rows`."
            )
        kept.append(row + [""] * (width - len(row)))
        numbers.append(line)
    return kept, numbers
