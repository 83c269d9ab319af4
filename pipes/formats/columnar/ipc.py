"""Finds the byte ranges of the buffers in an Arrow stream or file, so that single cells can be read.

pyarrow's reader is not used for this, because it reads whole record batches unless the file is memory-mapped. A remote
file cannot be mapped, and a mapped file that shrinks crashes the process. On 277 MB of `datasets` files with 1,000 rows
per record batch, pyarrow read every byte just to count the rows (28 ms against 3.5 ms here, from the page cache), and
shuffled batches of 256 rows were 14 to 19 times slower.

A message is a marker (since Arrow 0.15), a length, a flatbuffer and a body. A stream is messages up to one of length 0.
A file has a footer that lists them.
"""

import struct
from typing import Any, NamedTuple

from ...storage import File

MAGIC, MARKER = b"ARROW1", b"\xff\xff\xff\xff"
SCHEMA, DICTIONARY, BATCH = 1, 2, 3
V5 = 4  # the version of the metadata since which unions and runs have no buffer for nulls

BufferSpan = tuple[int, int]  # offset and length

_FIRST_READ = 2048  # bytes; enough for most message headers


class Message(NamedTuple):
    kind: int
    start: int
    body: int  # offset of the body
    end: int
    rows: int = 0
    nodes: tuple[tuple[int, int], ...] = ()  # the length and null count of each array, parents first
    buffers: tuple[BufferSpan, ...] = ()  # with offsets from the start of the file
    variadic: tuple[int, ...] = ()  # the number of extra buffers of each view array
    is_compressed: bool = False
    version: int = V5


class _FlatTable:
    """Reads a flatbuffer table. Fields are numbered as in Arrow's Message.fbs, Schema.fbs and File.fbs."""

    def __init__(self, data: bytes, pointer: int = 0) -> None:
        self._data = data
        self._start = pointer + self._at("I", pointer)

    def _at(self, form: str, place: int) -> int:
        if place < 0:
            raise ValueError("a header points outside itself")
        return int(struct.unpack_from(f"<{form}", self._data, place)[0])

    def place(self, field: int) -> int:
        """Return the offset of a field, or 0 if it is absent."""
        index, slot = self._start - self._at("i", self._start), 4 + 2 * field
        offset = self._at("H", index + slot) if slot < self._at("H", index) else 0
        return offset and self._start + offset

    def number(self, field: int, form: str) -> int:
        return (place := self.place(field)) and self._at(form, place)

    def table(self, field: int) -> "_FlatTable":
        return _FlatTable(self._data, self.place(field) or -1)

    def vector(self, field: int, form: str) -> tuple[Any, ...]:
        if not (place := self.place(field)):
            return ()
        start = place + self._at("I", place)
        items = self._data[start + 4 : start + 4 + self._at("I", start) * struct.calcsize(f"<{form}")]
        return tuple(struct.iter_unpack(f"<{form}", items))


def messages(file: File) -> tuple[list[Message], bool]:
    """Return all messages, and whether the file has a footer, which then holds the schema."""
    head = file.read(0, min(file.size, len(MAGIC)))
    if head == MAGIC:
        return _messages_in_footer(file), True
    if head.startswith(b"FEA1"):
        raise file.bad("it is in the old format Feather 1. Read it with pyarrow.feather, and write it as version 2.")
    found: list[Message] = []
    while message := _message(file, found[-1].end if found else 0):
        found.append(message)
        if message.end == file.size:
            raise file.bad("it has no end marker, so its writer was not closed or it is cut off. Write it again.")
    if not found or found[0].kind != SCHEMA:
        raise ValueError("it has no schema")
    if file.size > found[-1].end + 8:
        raise file.bad("it has data after its end marker, which would be lost. Write one stream in each file.")
    return found, False


def _messages_in_footer(file: File) -> list[Message]:
    length, magic = struct.unpack("<I6s", file.read(max(file.size - 10, 0), 10))
    if magic != MAGIC:
        raise ValueError("it has no footer")
    footer = _FlatTable(file.read(file.size - 10 - length, length))
    _require_little_endian(file, footer.table(1))
    found = []
    for field, kind in ((2, DICTIONARY), (3, BATCH)):
        for (start,) in footer.vector(field, "q16x"):
            if (message := _message(file, start)) is None or message.kind != kind:
                raise ValueError("its footer lists a record batch that is not there")
            found.append(message)
    return found


def _message(file: File, start: int) -> Message | None:
    head = file.read(start, max(min(_FIRST_READ, file.size - start), 4))
    prefix = 8 if head.startswith(MARKER) else 4
    (length,) = struct.unpack_from("<I", head, prefix - 4)
    if not length:
        return None
    if (body := start + prefix + length) > file.size:
        raise ValueError(f"no message starts at byte {start:,}")
    flat = _FlatTable(head[prefix : body - start] if body - start <= len(head) else file.read(start + prefix, length))
    kind, header, size = flat.number(1, "B"), flat.table(2), flat.number(3, "q")
    file.check_range(body, size)
    if kind == SCHEMA and not start:
        _require_little_endian(file, header)
    elif kind not in (DICTIONARY, BATCH):
        raise ValueError(f"the message at byte {start:,} is not a record batch")
    if kind != BATCH:
        return Message(kind, start, body, body + size)
    rows, nodes, buffers = header.number(0, "q"), header.vector(1, "qq"), header.vector(2, "qq")
    if rows < 0 or any(min(span) < 0 or sum(span) > size for span in buffers) or any(min(x) < 0 for x in nodes):
        raise ValueError(f"the record batch at byte {start:,} has impossible sizes")
    buffers = tuple((body + offset, length) for offset, length in buffers)
    variadic = tuple(count for (count,) in header.vector(4, "Q"))
    is_compressed, version = bool(header.place(3)), flat.number(0, "h")
    return Message(kind, start, body, body + size, rows, nodes, buffers, variadic, is_compressed, version)


def _require_little_endian(file: File, schema: _FlatTable) -> None:
    if schema.number(0, "h"):
        raise file.bad("it is big-endian, which is not supported. Read it with pyarrow, and write it again.")
