"""Reads manifests, which have one row per sample, from JSON, CSV, TSV, Parquet or plain lists."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from ...errors import RecipeError
from ...messages import suggest
from ...storage import File
from ...tensors.numerals import decimal_marks, plain_numeral
from ..text import check_encoding, decode_text
from .columns import DECIMAL_COMMA, LINE, MAX_BYTES, ColumnSelection, blocks, make_table, non_blank_lines
from .csv import read_csv
from .header import is_tab_separated
from .json import read_json_records
from .parquet import read_parquet

__all__ = ["DECIMAL_COMMA", "EXTENSIONS", "FORMATS", "LINE", "check_options", "read_manifest"]

FORMATS = ("jsonl", "json", "csv", "tsv", "parquet", "lines")
EXTENSIONS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".txt": "lines",
}


def read_manifest(
    file: File,
    *,
    format: str | None = None,
    columns: Sequence[str] | None = None,
    optional: Sequence[str] = (),
    names: Sequence[str] | None = None,
    records: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    skip_rows: int | None = None,
    decimal: str | None = None,
    expected: Sequence[str] = (),
) -> pa.Table:
    """Return a row per record. The column `LINE` holds the line where the record starts, or else its number.

    `columns` must exist and `optional` may. Both ignore case and spacing, and keep the caller's spelling. Without
    `columns`, all are kept, in lower case. `names` names the values of rows that have no names. `records` is the
    dotted key of the array in a JSON object. Nested values become JSON text. `skip_rows` skips that many lines and
    turns off the search for a title. `expected` names help to find the header. With a `decimal` mark, numbers in
    text cells are rewritten as Python writes them.
    """
    is_inferred = format is None
    format = _format_of(file) if format is None else format
    if format not in FORMATS:
        raise RecipeError(f"{format!r} is not a manifest format. {suggest(format, FORMATS)}")
    check_options(encoding, delimiter, skip_rows)
    for name, value, meant_for, fits in (
        ("records", records, "JSON", format == "json"),
        ("delimiter", delimiter, "CSV and TSV", format in ("csv", "tsv")),
        ("decimal", decimal, "text", format != "parquet"),
        ("encoding", encoding, "text", format != "parquet"),
        ("skip_rows", skip_rows, "text", format != "parquet"),
    ):
        if value is not None and not fits:
            raise RecipeError(
                f"{file.path}: `{name}` is for {meant_for}, and this is read as {format}. "
                "Leave it out, or set `format`."
            )
    selection = ColumnSelection(columns, optional, names or None, expected)
    if format == "parquet":
        return read_parquet(file, selection)
    text = decode_text(file, MAX_BYTES, encoding)
    if skip_rows:
        text = _skip_lines(file, text, skip_rows)
    if not text or text.isspace():
        raise file.bad("the file is empty, not a manifest. Copy or write it again.")
    if text[:64].lstrip().startswith("<"):
        file.check_content("a manifest")
    if format == "lines" and is_inferred and not names and is_tab_separated(text):
        format = "tsv"
    if format == "lines":
        table = _read_lines(file, text, selection)
    elif format in ("csv", "tsv"):
        table = read_csv(
            file, text, selection, "," if format == "csv" else "\t", delimiter, allow_titles=skip_rows is None
        )
    else:
        table = read_json_records(file, text, selection, by_line=format == "jsonl", key=records)
    if decimal is None:
        return table
    return pa.table({name: _with_plain_numbers(table[name], decimal) for name in table.column_names})


def check_options(encoding: str | None, delimiter: str | None, skip_rows: int | None) -> None:
    check_encoding(encoding)
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n\0'):
        raise RecipeError(
            f"`delimiter` must be one character, and no quote or line end, not {delimiter!r}. "
            'Write a tab as "\\t", in double quotes.'
        )
    if skip_rows is not None and skip_rows < 0:
        raise RecipeError(f"`skip_rows` cannot be negative, and is {skip_rows}.")


def _with_plain_numbers(column: pa.ChunkedArray, decimal: str) -> pa.ChunkedArray:
    if column.type != pa.string():
        return column
    texts = pc.unique(column.filter(pc.match_substring_regex(column, r"^[^A-DF-Za-df-z]*[.,][^A-DF-Za-df-z]*$")))
    plain = [plain_numeral(text, decimal) if decimal in decimal_marks(text) else text for text in texts.to_pylist()]
    return pc.coalesce(pa.array(plain, pa.string()).take(pc.index_in(column, value_set=texts)), column)


def _skip_lines(file: File, text: str, count: int) -> str:
    """Blank the first `count` lines, so that the others keep their line numbers."""
    parts = text.split("\n", min(count, len(text)))
    if len(parts) <= count or not parts[-1].strip():
        raise file.bad(f"nothing is left after `skip_rows={count}`. Give the number of lines above the header.")
    return "\n" * count + parts[-1]


def _format_of(file: File) -> str:
    name = (file.path.partition("?")[0] if file.path.startswith("http") else file.path).lower()
    for extension, format in EXTENSIONS.items():
        if name.endswith(extension):
            return format
    raise RecipeError(
        f"{file.path}: its extension does not identify the format. Set `format` to one of {', '.join(FORMATS)}."
    )


def _read_lines(file: File, text: str, selection: ColumnSelection) -> pa.Table:
    header = selection.names or ["text"]
    if len(header) > 1:
        raise RecipeError(
            f"{file.path}: a plain list has one column, and `names` has {len(header)}. "
            "Give one name, or set `format` to csv or tsv."
        )
    positions = selection.places(file, header, "this plain list")
    pieces, numbers = [], []
    for first, span in blocks(file, text):
        lines, line_numbers = non_blank_lines(text[span], first)
        pieces.append(pa.array(lines, pa.string()))
        numbers.append(line_numbers)
    return make_table({name: [] if position is None else pieces for name, position in positions.items()}, numbers)
