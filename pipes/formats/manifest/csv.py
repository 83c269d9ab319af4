"""Reads CSV and TSV manifests.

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
from .columns import DECIMAL_COMMA, MAX_LINE, ROWS_AT_ONCE, ColumnSelection, each_line, fold, make_table
from .header import SNIFF_ROWS, TOTALS, Dialect, find_dialect, require_header

CsvCells = list[list[str]]


class _BadQuoteError(SampleError):
    """The quotes of the file do not follow the rules of CSV."""


def read_csv(
    file: File, text: str, selection: ColumnSelection, default_delimiter: str, delimiter: str | None, allow_titles: bool
) -> pa.Table:
    """Read a table from CSV text. The last three arguments are those of `find_dialect`."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))  # one setting for the process; never lowered
    dialect = find_dialect(file, text, selection, default_delimiter, delimiter, allow_titles)
    if allow_titles and not selection.names:
        require_header(file, text, dialect)
    try:
        return _read(file, text, selection, dialect, quoted=True)
    except _BadQuoteError:
        if dialect.delimiter == "\t":  # much TSV is written without quoting, so its quotes are plain text
            return _read(file, text, selection, dialect, quoted=False)
    # Try once more without the spaces that hand-written files have around quoted cells.
    padded = rf'(?:^|(?<={re.escape(dialect.delimiter)})) *("[^"]*(?:""[^"]*)*")[ \t]*'
    return _read(file, re.sub(padded, r"\1", text, flags=re.MULTILINE), selection, dialect, quoted=True)


def _read(file: File, text: str, selection: ColumnSelection, dialect: Dialect, *, quoted: bool) -> pa.Table:
    header = [name or f"column_{position}" for position, name in enumerate(dialect.header, 1)]
    positions = selection.places(file, header, "`names`" if selection.names else f"the header in line {dialect.line}")
    required = [name for name in positions if name in (selection.columns or ()) or name not in selection.optional]
    required_indices = [positions[name] or 0 for name in required]
    min_cells = max((position + 1 for position in required_indices if dialect.header[position]), default=0)
    chunks: dict[str, list[pa.Array]] = {name: [] for name in positions}
    numbers = []
    first_rows: CsvCells = []
    for rows, lines in _row_batches(file, text, dialect, quoted):
        first_cells = [row[0].strip() for row in rows] if set(map(len, rows)) == {len(header)} else [""]
        if not all(first_cells) or dialect.header[0] in first_cells:
            rows, lines = _clean_rows(file, rows, lines, dialect, min_cells)
        first_rows = first_rows or rows[:SNIFF_ROWS]
        if not TOTALS.isdisjoint(row[0] for row in rows) and looks_like_file(first_rows[0][0].strip()):
            kept = [row[0] not in TOTALS for row in rows]  # below a column of files, "Total" is no sample
            rows, lines = list(compress(rows, kept)), list(compress(lines, kept))
        numbers.append(lines)
        for name, position in positions.items():
            if position is not None:
                chunks[name].append(pa.array([row[position] for row in rows], pa.string()))
    for name, position in positions.items():
        if position is not None:
            cells = pc.utf8_trim_whitespace(pa.chunked_array(chunks[name], pa.string()))
            cells = pc.if_else(pc.equal(cells, ""), pa.scalar(None, pa.string()), cells)
            chunks[name] = cells.chunks
            if dialect.header[position] or selection.columns is not None:
                continue
            if cells.null_count == len(cells):  # only a stray delimiter
                del chunks[name]
            elif any(dialect.header[:position]):  # pandas leaves only its index unnamed, and that comes first
                raise file.bad(
                    f"column {position + 1} has values but no name in line {dialect.line}. Name it, or say with "
                    "`columns` which ones to read. If the header is further down, give `skip_rows`."
                )
    table = make_table(chunks, numbers)
    if dialect.delimiter != ";" and not any(map(_has_decimal_commas, zip(*first_rows, strict=False))):
        return table
    return table.cast(pa.schema([field.with_metadata(DECIMAL_COMMA) for field in table.schema]))


def _has_decimal_commas(cells: Sequence[str]) -> bool:
    marks = {decimal_marks(cell) for cell in cells if cell.strip()}
    return "," in marks and marks <= {",", ".,"}


def _row_batches(file: File, text: str, dialect: Dialect, quoted: bool) -> Iterator[tuple[CsvCells, Sequence[int]]]:
    """Yield the rows below the header in batches, with the line number at which each starts."""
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
            rows.extend(islice(reader, ROWS_AT_ONCE))  # keeps the rows before an error
        except csv.Error as error:
            raise _BadQuoteError(
                f"the row in line {_start_lines(rows, first)[-1]} has a quote that is not closed where its "
                f"cell ends ({error}). Put quotes around the whole cell, and double those inside it.",
                file=file.path,
            ) from None
        if not rows:
            return
        if dialect.skip + reader.line_num + 1 == first + len(rows):
            yield rows, range(first, first + len(rows))
            continue
        lines = _start_lines(rows, first)[:-1]
        if dialect.delimiter == "\t":
            _check_stray_quotes(file, rows, lines, len(dialect.header))
        yield rows, lines


def _start_lines(rows: CsvCells, first: int) -> list[int]:
    return list(accumulate(("".join(row).count("\n") + 1 for row in rows), initial=first))


def _check_stray_quotes(file: File, rows: CsvCells, lines: Sequence[int], width: int) -> None:
    """Raise if two stray quotes in unquoted TSV may have joined the rows between them into one cell."""
    for row, line in zip(rows, lines, strict=True):
        parts = "\t".join(row).split("\n")
        if width > 1 and len(parts) > 1 and all(part.count("\t") == width - 1 for part in parts):
            raise file.bad(
                f"lines {line} to {line + len(parts) - 1} are ambiguous: they may be whole rows with stray "
                "quotes, or one row with a quoted cell. Remove the quotes, or save the file as JSON Lines."
            )


def _clean_rows(
    file: File, rows: CsvCells, lines: Sequence[int], dialect: Dialect, min_cells: int
) -> tuple[CsvCells, list[int]]:
    """Drop blank rows and the repeated headers of concatenated files, and pad rows of at least `min_cells` cells."""
    width, header = len(dialect.header), list(map(fold, dialect.header))
    kept, numbers = [], []
    for row, line in zip(rows, lines, strict=True):
        if not "".join(row).strip():
            continue
        if width > 1 and row[0].strip() == dialect.header[0] and list(map(fold, row)) == header:
            continue
        if len(row) < min_cells or "".join(row[width:]).strip():
            fix = f"Put quotes around a cell that holds {dialect.delimiter!r}."
            raise file.bad(
                f"line {line} has {len(row)} cell(s) for {width} column(s). "
                + (fix if len(row) > width else "Complete the row, or remove it.")
                + f" If the header in line {dialect.line} is misread, give `delimiter` or `skip_rows`."
            )
        kept.append(row + [""] * (width - len(row)))
        numbers.append(line)
    return kept, numbers
