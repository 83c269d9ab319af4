"""One file of the cache: ranges of one object, only ever appended to, shared by a machine's processes."""

import fcntl
import hashlib
import os
import threading
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from ...errors import warn
from ..counters import IO_COUNTERS
from ..local import MAX_OPEN, Descriptor
from ..threads import about_to_wait, keyed_lock
from . import log
from .folder import NO_LOCKS, Cache, release, remove
from .log import HEADER, RECORD
from .range_index import RangeIndex

TOUCH_SECONDS = 0.5  # how stale the time of an entry's last use may be

_CLOSED = None, RangeIndex(), b""
_open: dict["CacheEntry", tuple[Descriptor, RangeIndex, bytes]] = {}
_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class CacheEntry:
    extents: RangeIndex
    _birth: bytes  # of the file that `extents` describes
    _indexed: int  # how much of that file they cover

    def __init__(self, cache: Cache, *key: str) -> None:
        self.cache = cache
        self.name = hashlib.blake2b(ascii(key).encode(), digest_size=16).hexdigest()
        self.path = f"{cache.folder}/{self.name}.entry"
        self._forget()

    def scatter(self, offsets: Sequence[int], length: int, target: memoryview, places: Sequence[int]) -> bool:
        """Like `File.scatter`, but False, with `target` undefined, unless all of it is here and sound."""
        with suppress(OSError):
            file, extents, birth = _open.get(self, _CLOSED)
            if file and _read(file.number, extents, offsets, length, target, places):
                # After the read, to vouch for it. A file that was emptied and refilled has a new birth.
                status = os.fstat(file.number)
                if log.is_sealed(status) and os.pread(file.number, 8, 0) == birth:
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
        """Learn what other processes have added or evicted, and mark the entry as used."""
        with suppress(OSError), self.locked(create=False):
            pass

    def add(self, pieces: Iterable[tuple[int, memoryview]]) -> None:
        """Keep these disjoint (start, bytes) pieces, if the limit and the disk allow."""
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
        """The descriptor of the entry, sound or empty, which nobody else writes or evicts meanwhile.

        It is -1 if there is no entry and none is to be created.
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
                self._forget()
                break
            try:
                _wait_for_lock(descriptor)
                if self._admit(descriptor):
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

    def _admit(self, descriptor: int) -> bool:
        """Check a file that was just locked. False if it is gone, or was damaged and is gone now."""
        status = os.fstat(descriptor)
        if not status.st_nlink:
            return False
        if not status.st_size:
            self._forget()
            return True
        header = os.pread(descriptor, HEADER.size, 0)
        if not log.is_sealed(status) or (header[:8] != self._birth and header[8:] != log.boot()):
            if not log.is_intact(descriptor, self.name, status.st_size):
                remove(self.path, descriptor)
                return False
            # A new birth, because what was indexed before may have been cut off since.
            birth = header[:8] if log.is_sealed(status) else os.urandom(8)
            log.write_at(descriptor, HEADER.pack(birth, log.boot()), 0)
        self.commit(descriptor, is_new=False)
        return True

    def _load(self, descriptor: int, size: int) -> None:
        birth = os.pread(descriptor, 8, 0)
        if birth != self._birth:
            self._forget()
            self._birth = birth
        if self._indexed < size:
            self.extents.extend([record[:3] for record in log.records(descriptor, self._indexed, size)])
            self._indexed = size
        if self not in _open:
            opened = Descriptor(os.dup(descriptor)), self.extents, birth
            with _lock:
                _open[self] = opened
                if len(_open) > MAX_OPEN:
                    del _open[next(iter(_open))]

    def _forget(self) -> None:
        with _lock:
            _open.pop(self, None)
        self._birth, self._indexed, self.extents = b"", HEADER.size, RangeIndex()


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
