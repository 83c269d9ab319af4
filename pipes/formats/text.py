"""Text files, however they were saved."""

import codecs
import json
import re
from typing import Any

from ..errors import SampleError
from ..storage import File

MAX_JSON = 2 << 30  # bytes; the index of a million MDS shards is half of this

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),  # starts like UTF-16's mark, so it comes first
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
_PACKED = (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"PAR1\x15", b"\xd0\xcf\x11\xe0")
_MULTI_BYTE = re.compile("[^\x00-\x7f\udc80-\udcff]")  # in text decoded with `surrogateescape`


def decode_text(file: File, limit: int | None = None, encoding: str | None = None) -> str:
    """The text of a UTF-8, UTF-16, UTF-32 or Windows-1252 file of at most `limit` bytes, with LF endings."""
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
    text = _decode(file, data, encoding)
    for ending in ("\r\n", "\r\n", "\r"):  # twice for CR CR LF, which Python's csv module writes on Windows
        if "\r" in text:
            text = text.replace(ending, "\n")
    if "\ufeff" in text:  # files that were joined keep their marks
        text = text.lstrip("\ufeff").replace("\n\ufeff", "\n")
    if "\0" in text:
        line = line_at(text, text.index("\0"))
        raise file.bad(f"line {line} has a zero byte, so the file is damaged or not text. Write it again.")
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


def _decode(file: File, data: bytes, encoding: str | None) -> str:
    encoding = encoding or next((name for mark, name in _BOMS if data.startswith(mark)), None) or _wide_encoding(data)
    if encoding is None:
        try:
            return data.decode()
        except UnicodeDecodeError as error:
            escaped = data.decode(errors="surrogateescape")
            if valid := _MULTI_BYTE.search(escaped):
                line = data.count(b"\n", 0, error.start) + 1
                raise file.bad(
                    f"line {line} is not UTF-8 (byte {data[error.start]:#04x}), but line "
                    f"{line_at(escaped, valid.start())} has UTF-8 characters, so the encoding is ambiguous. "
                    "Correct the line, and save the whole file as UTF-8."
                ) from None
        encoding = "windows-1252"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding).count("\n") + 1
        raise file.bad(
            f"line {line} cannot be read as {encoding.upper()} text. Correct it, and save the file as UTF-8."
        ) from None


def _wide_encoding(data: bytes) -> str | None:
    """Without a mark, UTF-16 and UTF-32 show in where the zero bytes of spaces and Latin letters fall."""
    head = data[:4096]
    if b"\0" not in head:
        return None
    if len(head) % 4 == 0:
        for name, top, plane in (("utf-32-le", 3, 2), ("utf-32-be", 0, 1)):
            if not any(head[top::4]) and max(head[plane::4]) <= 0x10:
                return name
    even, odd = head[0::2].count(0), head[1::2].count(0)
    # A stray zero byte in 8-bit text must not turn the file into Chinese, so its lines have to be wide too.
    for name, high, low in (("utf-16-le", odd, even), ("utf-16-be", even, odd)):
        wide_lines = re.search("[\r\n]", head.decode(name, "ignore")) and high >= max(2, head.count(b"\n") // 4)
        if high > low and (wide_lines or high >= len(head) / 8):
            return name
    return None
