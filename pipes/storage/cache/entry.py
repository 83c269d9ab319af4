"""Implements a cache entry: an append-only file with ranges of one object, shared by a machine's processes."""

import fcntl
import hashlib
import os
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from ...errors import warn
from ..counters import IO_COUNTERS
from ..lru import Descriptor, DescriptorTable
from ..threads import about_to_wait, keyed_lock
from . import log
from .folder import NO_LOCKS, Cache, release, remove
from .log import HEADER, RECORD
from .range_index import RangeIndex

TOUCH_SECONDS = 0.5  # how stale the time of an entry's last use may be

_CLOSED = None, RangeIndex(), b""
_open: DescriptorTable["CacheEntry", tuple[Descriptor, RangeIndex, bytes]] = DescriptorTable()


class CacheEntry:
    extents: RangeIndex
    _file_id: bytes  # the random id in the header of the file that `extents` describes
    _indexed: int  # how many bytes of that file have been indexed

    def __init__(self, cache: Cache, *key: str) -> None:
        self.cache = cache
        self.name = hashlib.blake2b(ascii(key).encode(), digest_size=16).hexdigest()
        self.path = f"{cache.folder}/{self.name}.entry"
        self._reset()

    def scatter(self, offsets: Sequence[int], length: int, target: memoryview, places: Sequence[int]) -> bool:
        """Read like `File.scatter`. Return False, with `target` undefined, if any range is absent or damaged."""
        with suppress(OSError):
            file, extents, file_id = _open.get(self, _CLOSED)
            if file and _read(file.number, extents, offsets, length, target, places):
                # Validate after the read. A file that was emptied and refilled meanwhile has a new id.
                status = os.fstat(file.number)
                if log.is_sealed(status) and os.pread(file.number, 8, 0) == file_id:
                    if time.time() - status.st_ctime > TOUCH_SECONDS:
                        self.refresh()
                    return True
            with self.locked(create=False) as descriptor:
                return descriptor >= 0 and self.read_locked(descriptor, offsets, length, target, places)
        return False

    def read_locked(
        self, descriptor: int, offsets: Sequence[int], length: int, target: memoryview, places: Sequence[int]
    ) -> bool:
        done = _read(descriptor, self.extents, offsets, length, target, places)
        return done and log.is_sealed(os.fstat(descriptor))

    def refresh(self) -> None:
        """Load what other processes have added or evicted, and mark the entry as used."""
        with suppress(OSError), self.locked(create=False):
            pass

    def add(self, pieces: Iterable[tuple[int, memoryview]]) -> None:
        """Store these disjoint (start, bytes) pieces, if the limit and the disk allow."""
        try:
            with self.locked() as descriptor:
                self.add_locked(descriptor, pieces)
        except OSError as error:
            if error.errno in NO_LOCKS:
                warn(f"nothing is cached: {self.cache.failure(error)}")

    def add_locked(self, descriptor: int, pieces: Iterable[tuple[int, memoryview]]) -> None:
        new = [
            (first, data[first - start : last - start])
            for start, data in pieces
            for first, last in self.extents.holes(start, start + len(data))
        ]
        old = os.fstat(descriptor).st_size
        position = old or HEADER.size
        if not new or not self.cache.grow(descriptor, position + sum(RECORD.size + len(d) for _, d in new)):
            return
        try:
            for start, data in new:
                checksum = zlib.crc32(data, log.first_checksum(self.name, start))
                log.write_at(descriptor, RECORD.pack(start, len(data), checksum), position)
                log.write_at(descriptor, data, position + RECORD.size)
                position += RECORD.size + len(data)
        except BaseException:
            os.ftruncate(descriptor, old)  # a full disk costs only the new ranges
            raise
        self.commit(descriptor, is_new=not old)

    def commit(self, descriptor: int, is_new: bool) -> None:
        if is_new:
            log.write_at(descriptor, HEADER.pack(os.urandom(8), log.boot()), 0)
        log.seal(descriptor)
        self._load(descriptor, os.fstat(descriptor).st_size)

    @contextmanager
    def locked(self, create: bool = True) -> Iterator[int]:
        """Lock the entry against other writers and eviction, and yield its descriptor. It is intact or empty.

        The descriptor is -1 if the entry does not exist and `create` is false.
        """
        # Once the folder is deleted, two threads could each lock a file of this name, and mix up their extents.
        with keyed_lock(self):
            yield from self._lock_file(create)

    def _lock_file(self, create: bool) -> Iterator[int]:
        while True:
            try:
                flags = os.O_RDWR | os.O_NOFOLLOW
                descriptor = self.cache.create(self.path) if create else os.open(self.path, flags)
            except FileNotFoundError:
                if create:
                    raise
                self._reset()
                break
            try:
                _wait_for_lock(descriptor)
                if self._validate(descriptor):
                    try:
                        yield descriptor
                    finally:
                        status = os.fstat(descriptor)
                        if status.st_nlink and not status.st_size:
                            remove(self.path, descriptor)
                    return
            except OSError as error:
                if error.errno in NO_LOCKS and not os.fstat(descriptor).st_size:
                    remove(self.path, descriptor)
                raise
            finally:
                release(descriptor)
        yield -1

    def _validate(self, descriptor: int) -> bool:
        """Check a file that was just locked. Return False if it was deleted, or was damaged and is deleted now."""
        status = os.fstat(descriptor)
        if not status.st_nlink:
            return False
        if not status.st_size:
            self._reset()
            return True
        header = os.pread(descriptor, HEADER.size, 0)
        if not log.is_sealed(status) or (header[:8] != self._file_id and header[8:] != log.boot()):
            if not log.is_intact(descriptor, self.name, status.st_size):
                remove(self.path, descriptor)
                return False
            # An unsealed file gets a new id, because what was indexed before may have been truncated since.
            file_id = header[:8] if log.is_sealed(status) else os.urandom(8)
            log.write_at(descriptor, HEADER.pack(file_id, log.boot()), 0)
        self.commit(descriptor, is_new=False)
        return True

    def _load(self, descriptor: int, size: int) -> None:
        file_id = os.pread(descriptor, 8, 0)
        if file_id != self._file_id:
            self._reset()
            self._file_id = file_id
        if self._indexed < size:
            self.extents.extend([record[:3] for record in log.records(descriptor, self._indexed, size)])
            self._indexed = size
        if self not in _open:
            _open.add(self, (Descriptor(os.dup(descriptor)), self.extents, file_id))

    def _reset(self) -> None:
        _open.discard(self)
        self._file_id, self._indexed, self.extents = b"", HEADER.size, RangeIndex()


def _wait_for_lock(descriptor: int) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        about_to_wait()
        fcntl.flock(descriptor, fcntl.LOCK_EX)


def _read(
    descriptor: int,
    extents: RangeIndex,
    offsets: Sequence[int],
    length: int,
    target: memoryview,
    places: Sequence[int],
) -> bool:
    positions, preadv = extents.positions(offsets, length), os.preadv
    if positions is not None and length < 1 << 30:
        for position, place in zip(positions, places, strict=True):
            if preadv(descriptor, (target[place : place + length],), position) < length:
                return False
    else:  # some range arrived in parts, or is too long for one system call
        for offset, place in zip(offsets, places, strict=True):
            for start, end, at in extents.cut(offset, offset + length):
                part = target[place + start - offset : place + end - offset]
                while part:
                    if at is None or not (done := preadv(descriptor, (part,), at)):
                        return False
                    part, at = part[done:], at + done
    IO_COUNTERS.read += length * len(offsets)
    return True
