"""Reads a track's sample tables from an MP4 or MOV. FFmpeg parses them too, but older PyAV does not expose them."""

import struct
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from ...storage import File

_PARENTS = (b"edts", b"mdia", b"minf", b"stbl")
_MAX_SAMPLES = 1 << 24  # three days at 60 frames a second; more are counted as packets
_TABLE_ERRORS = (KeyError, IndexError, ValueError, RecursionError, struct.error)  # a table is missing, damaged or rare


def _box(head: bytes, room: int) -> tuple[bytes, int, int]:
    """Return a box's name, header size and total size. `room` is the number of bytes left in its parent."""
    size, name = struct.unpack_from(">I4s", head)
    return (name, 16, int.from_bytes(head[8:16], "big")) if size == 1 else (name, 8, size or room)


def _top_boxes(file: File) -> Iterator[tuple[bytes, int, int]]:
    """Yield each top-level box's name, and the start and end of its content, which may lie past the end of the file."""
    start = 0
    while start + 8 <= file.size:
        name, header_size, size = _box(file.read(start, min(16, file.size - start)), file.size - start)
        if size < header_size:
            return
        yield name, start + header_size, start + size
        start += size


def data_end(file: File) -> int:
    """Return the offset at which the last box of data should end. A fragment's header must be followed by one."""
    ends = (end + 8 * (name == b"moof") for name, _, end in _top_boxes(file) if name in (b"moof", b"mdat"))
    return max(ends, default=0)


def _leaves(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    start = 0
    while start + 8 <= len(data):
        name, header_size, size = _box(data[start : start + 16], len(data) - start)
        if size < header_size:
            return
        content = data[start + header_size : start + size]
        yield from _leaves(content) if name in _PARENTS else [(name, content)]
        start += size


def _after_dates(header: bytes) -> int:
    """Return the number after a header box's dates: the track id in tkhd, or the ticks per second in mdhd and mvhd."""
    return int(struct.unpack_from(">I", header, 20 if header[0] else 12)[0])


class Track:
    """The sample tables of the track with the id `number`."""

    def __init__(self, file: File, number: int) -> None:
        top = list(_top_boxes(file))
        self._file, self._fragmented = file, any(name == b"moof" for name, _, _ in top)
        self._tables: dict[bytes, bytes] = {}
        with suppress(*_TABLE_ERRORS):
            _, start, end = next((box for box in top if box[0] == b"moov" and box[1] < file.size), (b"", 0, 0))
            movie = list(_leaves(file.read(start, min(end, file.size) - start)))
            for tables in (dict(_leaves(content)) for name, content in movie if name == b"trak"):
                if _after_dates(tables[b"tkhd"]) == number:
                    self._tables = tables | {b"mvhd": dict(movie)[b"mvhd"]}
                    break

    def end(self) -> int:
        """Return the file size that is needed to hold the whole track."""
        with suppress(*_TABLE_ERRORS):
            if not self._fragmented:
                offsets = (self._rows(b"co64", 1, ">i8") if b"co64" in self._tables else self._rows(b"stco", 1))[:, 0]
                runs = self._rows(b"stsc", 3)  # rows of (first chunk, samples per chunk, description)
                in_chunk = runs[np.searchsorted(runs[:, 0], np.arange(len(offsets)) + 1, "right") - 1, 1]
                before = np.concatenate([[0], self._sizes().cumsum()])  # bytes, before each sample
                lengths = np.diff(before[in_chunk.cumsum().clip(0, len(before) - 1)], prepend=0)
                return int((offsets + lengths)[lengths > 0].max())
        return data_end(self._file)

    def times(self) -> NDArray[np.float64] | None:
        """Return each sample's time in seconds, or None if samples are unlisted, empty, or not shown exactly once."""
        with suppress(*_TABLE_ERRORS):
            sizes, ticks = self._sizes(), _after_dates(self._tables[b"mdhd"])
            if ticks and not self._fragmented and sizes.all():
                steps = self._per_sample(b"stts", len(sizes))
                delays = self._per_sample(b"ctts", len(sizes)) if b"ctts" in self._tables else 0
                times = steps.cumsum() - steps + delays
                return times / ticks if self._shows_all(times, ticks) else None
        return None

    def _shows_all(self, times: NDArray[np.int64], ticks: int) -> bool:
        if b"elst" not in self._tables:
            return True
        data = self._tables[b"elst"]
        edits = struct.iter_unpack(">QqI" if data[0] else ">IiI", data[8:])
        [(duration, start, _)] = [edit for edit in edits if edit[1] != -1]  # -1: a pause
        movie_ticks = _after_dates(self._tables[b"mvhd"])
        return bool(start <= times.min() and (int(times.max()) + 1 - start) * movie_ticks <= duration * ticks)

    def _sizes(self) -> NDArray[np.int64]:
        fixed_size, count = struct.unpack_from(">II", self._tables[b"stsz"], 4)
        if count > _MAX_SAMPLES:
            raise ValueError("too many samples")
        sizes = np.full(count, fixed_size) if fixed_size else np.frombuffer(self._tables[b"stsz"], ">u4", count, 12)
        return sizes.astype(np.int64)

    def _per_sample(self, name: bytes, count: int) -> NDArray[np.int64]:
        repeats, values = self._rows(name, 2, ">i4").T
        if np.abs(repeats).sum() != count:
            raise ValueError("the tables disagree")
        return np.repeat(values, repeats)

    def _rows(self, name: bytes, columns: int, dtype: str = ">u4") -> NDArray[np.int64]:
        (count,) = struct.unpack_from(">I", self._tables[name], 4)
        return np.frombuffer(self._tables[name], dtype, count * columns, 8).astype(np.int64).reshape(-1, columns)
