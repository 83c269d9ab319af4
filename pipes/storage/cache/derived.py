"""Implements the cache entries that are written in one piece: unpacked shards, downloads and notes."""

import io
import os
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, BinaryIO

from ...errors import StorageError
from ..file import File
from . import log
from .entry import CacheEntry
from .folder import Cache, remove
from .log import HEADER, RECORD

WAIT_SECONDS = 60  # to wait for space that is held by entries still being written

_DATA = HEADER.size + RECORD.size  # where the bytes of an entry's first record start


class DerivedFile(File):
    """A file with the output of `make`, which runs again whenever the cache has lost that output."""

    def __init__(self, cache: Cache, source: File, tag: str, make: Callable[[BinaryIO], None], size: int) -> None:
        super().__init__(source.path, size, f"{source.stamp}/{tag}")
        self._source, self._make = source, make
        self._entry = CacheEntry(cache, "derived", source.identity, tag)
        try:
            with self._entry.locked() as descriptor:
                self.size = self._ensure(descriptor)
        except OSError as error:
            raise _wrap_error(cache, error) from None

    @property
    def identity(self) -> str:
        return self._entry.name

    def read_into(self, offset: int, target: memoryview) -> None:
        self.scatter((offset,), len(target), target, (0,))

    def scatter(self, offsets: Sequence[int], length: int, target: memoryview, places: Sequence[int]) -> None:
        if self._entry.scatter(offsets, length, target, places):
            return
        for offset in offsets:
            self.check_range(offset, length)
        try:
            with self._entry.locked() as descriptor:  # held while reading, to prevent another eviction
                same = self._ensure(descriptor) == self.size
                if not same or not self._entry.read_locked(descriptor, offsets, length, target, places):
                    raise StorageError(f"{self.path}: its copy in the cache keeps changing. Check that disk.")
        except OSError as error:
            raise _wrap_error(self._entry.cache, error) from None

    def _ensure(self, descriptor: int) -> int:
        if not os.fstat(descriptor).st_size:
            with self._source.read_once():
                write_whole(self._entry, descriptor, self._make, self.size, self.path)
        return self._entry.extents.end


def _wrap_error(cache: Cache, error: OSError) -> Exception:
    """Wrap an error of the cache's disk. One without an errno is a decompressor's report of bad data, and stays."""
    return error if error.errno is None else cache.failure(error)


def write_whole(entry: CacheEntry, descriptor: int, make: Callable[[BinaryIO], None], size: int, what: str) -> None:
    """Fill a locked, empty entry with one record. A failure removes the entry."""
    cache = entry.cache
    cache.require_room(size, what)
    try:
        deadline = time.monotonic() + WAIT_SECONDS
        while not cache.grow(descriptor, max(size, 1), force=time.monotonic() > deadline):
            time.sleep(0.05)
        sink = _Sink(entry, descriptor, size, what)
        with io.BufferedWriter(sink, 1 << 20) as out:
            make(out)
        sink.make_room(sink.size)
        os.ftruncate(descriptor, _DATA + sink.size)
        log.write_at(descriptor, RECORD.pack(0, sink.size, sink.checksum), HEADER.size)
        entry.commit(descriptor, is_new=True)
    except BaseException:
        remove(entry.path, descriptor)
        raise


class _Sink(io.RawIOBase):
    def __init__(self, entry: CacheEntry, descriptor: int, expected: int, what: str) -> None:
        self._cache, self._descriptor, self._expected, self._what = entry.cache, descriptor, expected, what
        self._room = -1
        self.size = 0
        self.checksum = log.first_checksum(entry.name, 0)

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.size

    def make_room(self, size: int) -> None:
        if size > self._room:
            self._cache.require_room(size, self._what)
            self._room = max(size, self._expected)
            self._cache.grow(self._descriptor, _DATA + self._room, force=True)

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        try:
            self.make_room(self.size + len(view))
            log.write_at(self._descriptor, view, _DATA + self.size)
        except OSError as error:  # so that `make` cannot mistake it for bad data
            raise self._cache.failure(error) from None
        self.checksum = zlib.crc32(view, self.checksum)
        self.size += len(view)
        return len(view)


def read_note(cache: Cache, name: str) -> bytes | None:
    entry = CacheEntry(cache, "note", name)
    with suppress(OSError), entry.locked(create=False) as descriptor:
        if descriptor >= 0 and log.is_intact(descriptor, entry.name, os.fstat(descriptor).st_size):
            data = memoryview(bytearray(entry.extents.end))
            if entry.read_locked(descriptor, (0,), len(data), data, (0,)):
                return bytes(data[1:])
    return None


def write_note(cache: Cache, name: str, data: bytes) -> None:
    entry = CacheEntry(cache, "note", name)
    with suppress(OSError), entry.locked() as descriptor:
        os.ftruncate(descriptor, 0)
    entry.add([(0, memoryview(b"\0" + data))])  # padded, because an empty range is never stored
