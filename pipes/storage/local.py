"""Reads files on a mounted file system.

They are read with `pread`, never mapped: a mapped file that shrinks kills the process, and mapped pages
count towards a worker's memory.
"""

import errno
import math
import os
import stat
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from ..errors import PipeError, SampleError, StorageError
from . import prefetch
from .counters import IO_COUNTERS
from .file import File, changed_file_error, missing_file_error
from .latency import Latency, watch_for_waits
from .lru import Descriptor, DescriptorTable
from .threads import about_to_wait, parallel_map

T = TypeVar("T")

SETTLE_SECONDS = 2  # a folder that changed more recently could change again without getting a new timestamp
ADVICE = 128 << 10  # bytes: the kernel's usual read-ahead, and the most that it reads for one `posix_fadvise`
PAUSES = (0, 0.1, 0.5, 1, 2, 4, 8)  # seconds before each retry

# A network or FUSE mount returns these errors while its server restarts or fails over.
_TRANSIENT = {errno.ESTALE, errno.EIO, errno.ENOTCONN, errno.ETIMEDOUT, errno.EHOSTDOWN}

_NOWAIT: int = getattr(os, "RWF_NOWAIT", 0)  # makes a read fail at once unless its data is in the page cache
_lacks_nowait: set[int] = set()  # the devices that do not support that flag, which includes most mounts
_open: DescriptorTable["LocalFile", Descriptor] = DescriptorTable()
_stat = partial(Latency().timed, lambda path: os.stat(path))
_open_file = partial(Latency().timed, lambda path: os.open(path, os.O_RDONLY))
_scandir = partial(Latency().timed, lambda path: os.scandir(path))


def _read_ahead() -> None:
    """Ask the kernel to read all ranges of the batch at once, which overlaps their round trips on a mount."""
    by_file: dict[File, list[tuple[int, int]]] = {}
    for scope in prefetch.active.get():
        for file, offset, length in scope.take(remote=False):
            by_file.setdefault(file, []).append((offset, length))

    def advise(file: File) -> None:
        for offset, length in by_file[file]:
            file.fetch(offset, length)

    parallel_map(advise, list(by_file))


def close_descriptors(path: str) -> None:
    """Let go of a file that was deleted. Its space is not freed while it is open."""
    for file in [file for file in list(_open) if file.path == path]:
        _open.discard(file)


def stamp_of(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ino}"


def failure(path: str, error: OSError) -> PipeError:
    """Convert `error` to a `SampleError` if only this file is at fault, and to a `StorageError` otherwise."""
    if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG):
        return missing_file_error(path, "a link whose target is missing" if os.path.islink(path) else "no such file")
    if error.errno in (errno.EACCES, errno.EPERM):
        return SampleError("permission denied. Give this user permission to read it.", file=path)
    return StorageError(f"{path}: {error.strerror}. Check the file system and this process's limits.")


def _retried(function: Callable[[str], T], path: str) -> T:
    for pause in PAUSES:
        try:
            return function(path)
        except OSError as error:
            if error.errno not in _TRANSIENT:
                raise
        time.sleep(pause)
    return function(path)


def _mode(path: str) -> int:
    """Return the file mode, or 0 if nothing is there. Unlike `os.path.isfile`, raise if the mount is failing."""
    try:
        return _retried(_stat, path).st_mode
    except OSError as error:
        if error.errno in _TRANSIENT:
            raise failure(path, error) from None
    except ValueError:  # a null byte
        pass
    return 0


def is_file(path: str) -> bool:
    return stat.S_ISREG(_mode(path))


def is_folder(path: str) -> bool:
    return stat.S_ISDIR(_mode(path))


def status_of(path: str) -> os.stat_result:
    try:
        status = _retried(_stat, path)
    except OSError as error:
        raise failure(path, error) from None
    if not stat.S_ISREG(status.st_mode):
        raise SampleError("this is a folder or a device, not a file. Correct the path.", file=path)
    return status


class LocalFile(File):
    def __init__(self, path: str, status: os.stat_result) -> None:
        super().__init__(path, status.st_size, stamp_of(status))
        self._device = status.st_dev
        self._remounted = False  # after a remount, the same file may have another inode

    @property
    def version(self) -> str:
        return self.stamp.rpartition("-")[0]  # without the inode

    def read_into(self, offset: int, target: memoryview) -> None:
        self.scatter((offset,), len(target), target, (0,))

    def scatter(self, offsets: Sequence[int], length: int, target: memoryview, places: Sequence[int]) -> None:
        try:
            _retried(lambda _: self._scatter(offsets, length, target, places), self.path)
        except OSError as error:
            raise failure(self.path, error) from None
        IO_COUNTERS.read += length * len(offsets)

    def _scatter(self, offsets: Sequence[int], length: int, target: memoryview, places: Sequence[int]) -> None:
        try:
            descriptor = _open.get(self) or self._reopen()
            number, preadv = descriptor.number, os.preadv
            flags = 0 if self._device in _lacks_nowait else _NOWAIT
            has_waited = None if flags else watch_for_waits()
            for offset, place in zip(offsets, places, strict=True):
                if has_waited and length > ADVICE:  # a long read would block many times before we could notice
                    os.pread(number, 1, offset + length // 2)  # its ends may be cached with a header or neighbour
                if has_waited and has_waited():
                    has_waited = None
                    _read_ahead()
                try:
                    done = preadv(number, (target[place : place + length],), offset, flags)
                except OSError as error:
                    if error.errno in (errno.EOPNOTSUPP, errno.EINVAL) and flags:
                        _lacks_nowait.add(self._device)
                        return self._scatter(offsets, length, target, places)
                    if error.errno != errno.EAGAIN:
                        raise
                    done = 0
                if done < length and flags:
                    flags = 0
                    _read_ahead()
                    about_to_wait()
                while done < length:  # Linux reads at most 2 GiB, and network file systems may return less
                    more = preadv(number, (target[place + done : place + length],), offset + done)
                    if not more:
                        self.check_range(offset, length)
                        raise changed_file_error(self.path)
                    done += more
            if has_waited and has_waited():
                _read_ahead()
        except OSError as error:
            self._remounted |= error.errno in _TRANSIENT
            _open.discard(self)
            raise

    def fetch(self, offset: int, length: int) -> None:
        with suppress(OSError, PipeError, AttributeError, OverflowError):  # the read will report the error
            descriptor, end = _open.get(self) or self._reopen(), min(offset + length, self.size)
            for start in range(offset, end, ADVICE):
                os.posix_fadvise(descriptor.number, start, min(ADVICE, end - start), os.POSIX_FADV_WILLNEED)

    def _reopen(self) -> Descriptor:
        descriptor = Descriptor(_open_file(self.path))
        stamp = stamp_of(os.fstat(descriptor.number))
        if stamp != self.stamp and not (self._remounted and stamp.startswith(f"{self.version}-")):
            raise changed_file_error(self.path)
        _open.add(self, descriptor)
        return descriptor


class Entries(NamedTuple):
    """The names in a folder, unsorted."""

    files: list[str]
    folders: list[str]
    links: Collection[str] = ()  # those of either kind that are symbolic links


def list_folder(path: str) -> Entries:
    """Return the names in `path`. A broken link is a file, which fails when read."""
    try:
        return _retried(_scan, path)
    except (FileNotFoundError, NotADirectoryError):
        return Entries([], [])
    except OSError as error:
        raise StorageError(f"{path}: cannot list this folder: {error.strerror}.") from None


def _scan(path: str) -> Entries:
    files: list[str] = []
    folders: list[str] = []
    links: set[str] = set()
    with _scandir(path) as entries:
        for entry in entries:
            if entry.is_symlink():
                links.add(entry.name)
            try:
                names = folders if entry.is_dir() else files
            except OSError as error:
                if error.errno in _TRANSIENT:
                    raise
                names = files  # a link to itself
            names.append(entry.name)
    return Entries(files, folders, links)


def names_version(folder: str) -> object:
    """Return a value that changes with the folder's names, or NaN (equal to nothing) if a change could be missed."""
    try:
        status = _retried(_stat, folder)
    except OSError:
        return None
    is_settled = abs(time.time() - status.st_ctime) > SETTLE_SECONDS
    return f"{status.st_ino}-{status.st_ctime_ns}" if is_settled else math.nan
