"""Reads text and JSON files."""

import json
from typing import Any

import webencodings

from ..errors import RecipeError, SampleError
from ..storage import File

MAX_JSON = 2 << 30  # bytes; the index of a million MDS shards is half of this


def check_encoding(encoding: str | None) -> None:
    """Raise unless `encoding` is None or a text encoding that Python knows."""
    try:
        "a".encode("utf-8" if encoding is None else encoding)
    except (LookupError, ValueError):
        raise RecipeError(
            f"there is no text encoding {encoding!r}. Give `encoding` one of Python's names, such as "
            "'utf-8', 'cp1251' or 'shift_jis'."
        ) from None


def decode_text(file: File, limit: int | None = None, encoding: str | None = None) -> str:
    """Return the text of a file of at most `limit` bytes, with LF line ends.

    Without `encoding`, the file must be UTF-8, or UTF-16 with a byte order mark.
    """
    if limit is not None and file.size > limit:
        raise file.bad(
            f"the file has {file.size:,} bytes, and the limit for its kind is {limit:,}. "
            "Check that it is the right file, or split it."
        )
    data = file.read()
    if data.startswith(b"version https://git-lfs"):
        file.check_content("text")
    check_encoding(encoding)
    try:
        text: str = data.decode(encoding) if encoding else webencodings.decode(data, "utf-8", errors="strict")[0]
    except UnicodeError as error:
        before = getattr(error, "object", data)[: getattr(error, "start", 0)]
        line = before.count(b"\n") + 1
        raise file.bad(
            f"line {line} is not valid {encoding or getattr(error, 'encoding', 'utf-8')}. Save the file as "
            "uncompressed UTF-8 text, or give its `encoding=`, such as 'cp1252' for Excel's Western European CSV."
        ) from None
    for line_end in ("\r\n", "\r\n", "\r"):  # twice for CR CR LF, which Python's csv module writes on Windows
        if "\r" in text:
            text = text.replace(line_end, "\n")
    if "\ufeff" in text:  # Concatenated files keep their byte order marks.
        text = text.lstrip("\ufeff").replace("\n\ufeff", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise file.bad(
            f"line {line} has a zero byte, so the file is damaged, is not text, or has another encoding. "
            "Save it as UTF-8, or give its `encoding=`, such as 'utf-16-le' or 'utf-32'."
        )
    return text.removesuffix("\x1a")  # DOS's end-of-file mark, which `copy a+b` still appends


def read_json(file: File, encoding: str | None = None) -> Any:
    text = decode_text(file, MAX_JSON, encoding)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        file.check_content("JSON")
        raise json_error(file, error) from None


def json_error(file: File, error: ValueError | RecursionError, line: int | None = None) -> SampleError:
    """Convert a JSON parser's error to a `SampleError`. Pass `line` if the parsed text was one line of the file."""
    if not isinstance(error, json.JSONDecodeError):
        what = "is nested too deeply" if isinstance(error, RecursionError) else "has a number too long"
        return file.bad(f"{f'line {line}' if line else 'the JSON'} {what} to read. Correct it.")
    where = f"line {line or error.lineno}"
    near = error.doc[max(error.pos - 30, 0) : error.pos + 20].strip().replace("\n", " ")
    if "escape" in error.msg:
        return file.bad(
            f"{where} has a backslash that JSON does not allow, near: {near} "
            "Write paths with forward slashes, or double each backslash."
        )
    cut_off = error.msg.startswith("Unterminated") or not error.doc[error.pos :].strip()
    fix = "Is it cut off? Complete it." if cut_off else "Correct it."
    return file.bad(f"{where} is not valid JSON ({error.msg.removesuffix(' at')}), near: {near} {fix}")
