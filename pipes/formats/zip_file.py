"""Finds the members of a zip that `torch.save` or `numpy.savez` wrote, so that they can be read in place.

Reading in place skips a member's checksum, and nothing else protects its header. So each member must have the name
that the directory gives it, and end exactly where the next one starts.
"""

import struct
import zipfile
import zlib
from collections.abc import Iterator

from ..storage import File

BLOCK = 8 << 20
# A damaged archive may raise any of these.
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, OSError, ValueError, RuntimeError, OverflowError)

_HEADER = struct.Struct("<4s22xHH")
_END, _END_SIZE = b"PK\5\6", 22
_ZIP64 = b"\1\0"  # the id of the ZIP64 extra field
_ENCRYPTED, _HAS_TRAILER, _UTF8 = 1, 8, 0x800  # flags


class MultipleArchivesError(Exception):
    """The file holds more than one archive."""


class Archive:
    """An open zip whose directory has been checked."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._stream = file.stream()
        self._zip = zipfile.ZipFile(self._stream)
        self.members = self._zip.infolist()
        starts = sorted(info.header_offset for info in self.members)
        self._ends = dict(zip(starts, [*starts[1:], self._zip.start_dir], strict=False))
        if len({info.filename for info in self.members}) < len(starts) or len(self._ends) < len(starts):
            raise ValueError("two members have the same name or place")
        if starts and starts[0] < 0:
            raise ValueError("its start is missing")
        # `zipfile` silently takes the last complete archive in a file.
        if (starts and starts[0]) or self._has_trailing_data():
            raise MultipleArchivesError

    def _has_trailing_data(self) -> bool:
        file, length = self._file, _END_SIZE + len(self._zip.comment)
        self._stream.seek(file.size - length)  # still in its buffer
        if self._stream.read(len(_END)) == _END:
            return False
        tail = file.read(max(self._zip.start_dir, file.size - (1 << 17)))
        return any(tail[tail.rindex(_END) + length :])

    def locate(self, info: zipfile.ZipInfo, head: int = 0) -> tuple[int, bytes] | None:
        """Return the offset of a member's data and its first `head` bytes, or None if it must be read with `blocks`."""
        if info.flag_bits & _ENCRYPTED or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{info.filename} is encrypted, or compressed in an unusual way")
        file, offset = self._file, info.header_offset
        is_utf8 = info.flag_bits & _UTF8 or info.orig_filename.isascii()  # UTF-8 encodes much faster than cp437
        name = info.orig_filename.encode("utf-8" if is_utf8 else "cp437")
        block = file.read(offset, max(min(_HEADER.size + len(name) + 128 + head, file.size - offset), 0))
        signature, name_size, extra_size = _HEADER.unpack_from(block)
        header_size = _HEADER.size + name_size + extra_size
        gap = self._ends[offset] - (offset + header_size + info.compress_size)
        if signature != b"PK\3\4" or block[_HEADER.size :][:name_size] != name or not 0 <= gap < _HEADER.size:
            raise ValueError(f"{info.filename} is not where the archive says")
        file.check_range(offset + header_size, info.compress_size)
        has_zip64_field = block.startswith(_ZIP64, _HEADER.size + name_size, header_size)
        is_zip64 = has_zip64_field or max(offset, info.file_size) >= 0xFFFFFFFF
        trailer = (24 if is_zip64 else 16) if info.flag_bits & _HAS_TRAILER else 0
        if info.compress_type != zipfile.ZIP_STORED or info.compress_size != info.file_size or gap != trailer:
            return None  # compressed, or laid out so that only its checksum can verify it
        head = min(head, info.file_size)
        data = block[header_size : header_size + head]
        return offset + header_size, data if len(data) == head else file.read(offset + header_size, head)

    def blocks(self, info: zipfile.ZipInfo, first: int = BLOCK) -> Iterator[bytes]:
        """Yield a member's bytes and verify its checksum. Memory use follows the real data, not the declared size."""
        size = 0
        with self._zip.open(info) as stream:
            while block := stream.read(BLOCK if size else first):
                size += len(block)
                yield block
        if size != info.file_size:
            raise ValueError(f"{info.filename} is shorter than it claims")
