"""Files on a mounted file system.

They are read with `pread`, never mapped: a mapped file that shrinks kills the process, and mapped pages
count towards a worker's memory.
"""

import errno
import os
import stat
import threading
from collections.abc import Sequence

from ..errors import PipeError, SampleError, StorageError
from .counters import IO_COUNTERS
from .file import File

MAX_OPEN = 64  # descriptors a process keeps; far below the smallest usual `ulimit -n`


class Descriptor:
    """Closed when its last user lets go, so that dropping it from `_open` never disturbs a read."""

    __slots__ = ("number",)

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self, close: object = os.close) -> None:
        close(self.number)  # type: ignore[operator]  # bound early: `os` may be gone at exit


_open: dict["LocalFile", Descriptor] = {}
_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def stamp_of(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ino}"


def failure(path: str, error: OSError) -> PipeError:
    """Tell a fault of this one file from a fault of the machine."""
    if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG):
        what = "a link whose target is missing" if os.path.islink(path) else "no such file"
        return SampleError(f"{what}. Restore it, or leave the sample out.", file=path, kind="missing")
    if error.errno in (errno.EACCES, errno.EPERM):
        return SampleError("permission denied. Give this user the right to read it.", file=path)
    return StorageError(f"{path}: {error.strerror}. Check the file system and this process's limits.")


def status_of(path: str) -> os.stat_result:
    try:
        status = os.stat(path)
    except OSError as error:
        raise failure(path, error) from None
    if not stat.S_ISREG(status.st_mode):
        raise SampleError("this is a folder or a device, not a file. Correct the path.", file=path)
    return status


class LocalFile(File):
    def __init__(self, path: str, status: os.stat_result) -> None:
        super().__init__(path, status.st_size, stamp_of(status))

    @property
    def version(self) -> str:
        return self.stamp.rpartition("-")[0]  # without the inode

    def read_into(self, offset: int, target: memoryview) -> None:
        self.scatter((offset,), len(target), target, (0,))

    def scatter(self, offsets: Sequence[int], length: int, target: memoryview, places: Sequence[int]) -> None:
        descriptor = _open.get(self) or self._reopen()
        number, preadv = descriptor.number, os.preadv
        try:
            for offset, place in zip(offsets, places, strict=True):
                done = preadv(number, (target[place : place + length],), offset)
                while done < length:  # Linux stops at 2 GiB, and network file systems where they like
                    more = preadv(number, (target[place + done : place + length],), offset + done)
                    if not more:
                        self.check_range(offset, length)
                        raise self._changed()
                    done += more
        except OSError as error:
            raise failure(self.path, error) from None
        IO_COUNTERS.read += length * len(offsets)

    def _reopen(self) -> Descriptor:
        try:
            descriptor = Descriptor(os.open(self.path, os.O_RDONLY))
            status = os.fstat(descriptor.number)
        except OSError as error:
            raise failure(self.path, error) from None
        if stamp_of(status) != self.stamp:
            raise self._changed()
        with _lock:
            _open[self] = descriptor
            if len(_open) > MAX_OPEN:
                del _open[next(iter(_open))]
        return descriptor

    def _changed(self) -> SampleError:
        return self.bad("the file changed while it was being read. Do not write to a dataset in use.")


def list_folder(path: str) -> tuple[list[str], list[str]]:
    """The names of the files and of the folders in `path`. A broken link counts as a file, to fail later."""
    files: list[str] = []
    folders: list[str] = []
    try:
        with os.scandir(path) as entries:
            for entry in entries:
                try:
                    is_folder = entry.is_dir()
                except OSError:  # a link to itself
                    is_folder = False
                (folders if is_folder else files).append(entry.name)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        raise StorageError(f"{path}: cannot list this folder: {error.strerror}.") from None
    return files, folders
