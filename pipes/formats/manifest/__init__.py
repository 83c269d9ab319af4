"""Manifests: a row for each sample, in any of the formats that people keep them in."""

from collections.abc import Sequence

import pyarrow as pa

from ...errors import RecipeError
from ...messages import suggest
from ...storage import File
from ..text import decode_text
from .columns import LINE, MAX_BYTES, Wanted, blocks, filled_lines, make_table
from .csv import read_csv
from .json import read_json_records
from .parquet import read_parquet

__all__ = ["EXTENSIONS", "FORMATS", "LINE", "read_manifest"]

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
) -> pa.Table:
    """A row for each record, with the line where it starts (or its number) in the column `LINE`.

    `columns` must exist and `optional` may; both match whatever the case and spacing, and come back as the
    caller spells them. Without `columns`, all are kept, in lower case. `names` names the values of rows that
    have no names. `records` is the dotted key of the array in a JSON object. Nested values are JSON text.
    """
    format = _format_of(file) if format is None else format
    if format not in FORMATS:
        raise RecipeError(f"{format!r} is not a manifest format. {suggest(format, FORMATS)}")
    if records is not None and format != "json":
        raise RecipeError(f"{file.path}: `records` is for JSON, and this is read as {format}. Leave it out.")
    wanted = Wanted(columns, optional, names or None)
    if format == "parquet":
        return read_parquet(file, wanted)
    text = decode_text(file, MAX_BYTES)
    if not text or text.isspace():
        raise file.bad("the file is empty, not a manifest. Copy or write it again.")
    if text[:64].lstrip().startswith("<"):
        file.check_content("a manifest")
    if format == "lines":
        return _read_lines(file, text, wanted)
    if format in ("csv", "tsv"):
        return read_csv(file, text, wanted, "," if format == "csv" else "\t")
    return read_json_records(file, text, wanted, by_line=format == "jsonl", key=records)


def _format_of(file: File) -> str:
    name = (file.path.partition("?")[0] if file.path.startswith("http") else file.path).lower()
    for extension, format in EXTENSIONS.items():
        if name.endswith(extension):
            return format
    raise RecipeError(
        f"{file.path}: its extension does not tell the format. Set `format` to one of {', '.join(FORMATS)}."
    )


def _read_lines(file: File, text: str, wanted: Wanted) -> pa.Table:
    header = wanted.names or ["text"]
    if len(header) > 1:
        raise RecipeError(
            f"{file.path}: a plain list has one column, and `names` has {len(header)}. "
            "Give one name, or set `format` to csv or tsv."
        )
    places = wanted.places(file, header, "this plain list")
    pieces, numbers = [], []
    for first, span in blocks(file, text):
        lines, run = filled_lines(text[span], first)
        pieces.append(pa.array(lines, pa.string()))
        numbers.append(run)
    return make_table({name: [] if place is None else pieces for name, place in places.items()}, numbers)
