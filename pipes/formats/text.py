"""Text files, however they were saved."""

import json
from pathlib import PurePosixPath
from typing import Any

import charset_normalizer

from ..errors import RecipeError, SampleError, warn
from ..storage import File

MAX_JSON = 2 << 30  # bytes; the index of a million MDS shards is half of this

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]  # UTF-16 and UTF-32 only with their byte order mark
_PACKED = (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"PAR1\x15", b"\xd0\xcf\x11\xe0")
_FIX = "Save it as UTF-8, or name its encoding with `encoding=`."

_warned: set[tuple[str, str]] = set()  # the groups and endings of files that were not Unicode


def check_encoding(encoding: str | None) -> None:
    try:
        "a".encode("utf-8" if encoding is None else encoding)
    except (LookupError, ValueError):
        raise RecipeError(
            f"there is no text encoding {encoding!r}. Give `encoding` one of Python's names, such as "
            "'utf-8', 'cp1251' or 'shift_jis'."
        ) from None


def decode_text(file: File, limit: int | None = None, encoding: str | None = None, *, group: str = "") -> str:
    """The text of a file of at most `limit` bytes, with LF endings.

    Without `encoding`, a file that is not Unicode is read as Windows-1252. A process warns of the first such
    file of each `group` and ending.
    """
    if limit is not None and file.size > limit:
        raise file.bad(
            f"the file has {file.size:,} bytes, and the limit for its kind is {limit:,}. "
            "Check that it is the right file, or split it."
        )
    data = file.read()
    if data.startswith(b"version https://git-lfs"):
        file.check_content("text")
    if data.startswith(_PACKED):
        raise file.bad("this is a compressed or binary file, not text. Unpack it, or save it as plain text.")
    if encoding is None:
        # With no sample to score, the first encoding that fits every byte wins. Scores take odd but valid
        # UTF-8, such as "$5 °", for something else.
        match = charset_normalizer.from_bytes(
            data, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
        ).best()
        if match is None:
            raise file.bad(f"line {_first_not_utf8(data)} is neither Unicode nor Windows-1252. {_FIX}")
        text, is_assumed = str(match), match.encoding == "cp1252"
    else:
        text, is_assumed = _decode_as(file, data, encoding), False
    for ending in ("\r\n", "\r\n", "\r"):  # twice for CR CR LF, which Python's csv module writes on Windows
        if "\r" in text:
            text = text.replace(ending, "\n")
    if "\ufeff" in text:  # files that were joined keep their marks
        text = text.lstrip("\ufeff").replace("\n\ufeff", "\n")
    if "\0" in text:
        line = line_at(text, text.index("\0"))
        raise file.bad(
            f"line {line} has a zero byte, so the file is damaged, not text, or UTF-16 without a byte order "
            "mark. Write it again as UTF-8, or give its `encoding=`, such as 'utf-16-le' or 'utf-16-be'."
        )
    if is_assumed:
        _report_not_unicode(file, data, group)
    return text.removesuffix("\x1a")  # the end mark of DOS, which `copy a+b` still appends


def read_json(file: File, encoding: str | None = None) -> Any:
    text = decode_text(file, MAX_JSON, encoding)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        file.check_content("JSON")
        raise json_error(file, error) from None


def json_error(file: File, error: ValueError | RecursionError, line: int | None = None) -> SampleError:
    """Word what the JSON parser raised. `line` is for text that was one line of the file."""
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


def line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _decode_as(file: File, data: bytes, encoding: str) -> str:
    check_encoding(encoding)
    try:
        return data.decode(encoding)
    except UnicodeError as error:
        line = data[: getattr(error, "start", 0)].decode(encoding, "replace").count("\n") + 1
        raise file.bad(f"line {line} cannot be read as {encoding}. Correct the line, or `encoding=`.") from None


def _first_not_utf8(data: bytes) -> int:
    try:
        data.decode()
    except UnicodeDecodeError as error:
        return data.count(b"\n", 0, error.start) + 1
    return 1


def _report_not_unicode(file: File, data: bytes, group: str) -> None:
    if not data.decode(errors="ignore").isascii():
        # One bad byte must not garble every other accent of a UTF-8 file.
        raise file.bad(f"line {_first_not_utf8(data)} is not UTF-8, but other parts of the file are. {_FIX}")
    key = group, PurePosixPath(file.path).suffix
    if key not in _warned:
        _warned.add(key)
        warn(
            f"{file.path} is not Unicode and is read as Windows-1252, which garbles text in any other code "
            f"page. {_FIX} More files like it get no warning."
        )
