"""Defines `File`, a handle that reads byte ranges of one version of one file."""

import hashlib
import io
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, BinaryIO, TypeVar

from ..errors import SampleError

T = TypeVar("T")

SMALL = 1 << 20  # any read of a remote file up to this size fetches all of it
WHOLE = 32 << 20  # `stream()` does the same up to this size, which is also the largest single request

_MEMBER = re.compile(r"(.+?)::(.+)@(\d+)\+(\d+)", re.DOTALL)


def missing_file_error(path: str, cause: str = "no such file") -> SampleError:
    return SampleError(f"{cause}. Restore it, or leave the sample out.", file=path, kind="missing")


class FileChangedError(SampleError):
    """The file is no longer the version that its handle was opened on."""


def changed_file_error(path: str) -> FileChangedError:
    return FileChangedError("the file changed while it was being read. Do not write to a dataset in use.", file=path)


class File(ABC):
    """A handle on one version of a file. `path` is safe to print, and `stamp` differs between versions."""

    remote = False
    checked_against: object = None  # the path and the pinned versions that this handle was last checked against

    def __init__(self, path: str, size: int, stamp: str) -> None:
        self.path = path
        self.size = size
        self.stamp = stamp
        self._parsed: dict[object, Any] = {}

    @abstractmethod
    def read_into(self, offset: int, target: memoryview) -> None:
        """Fill `target` completely, or raise. This is safe from any thread, and after a fork."""

    def scatter(self, offsets: Sequence[int], length: int, target: memoryview, places: Sequence[int]) -> None:
        """Read `length` bytes from each of `offsets` into `target`, at the matching position in `places`."""
        for offset, place in zip(offsets, places, strict=True):
            self.read_into(offset, target[place : place + length])

    def fetch(self, offset: int, length: int) -> None:  # noqa: B027
        """Hint that this range will be read in parts, so that a remote file can fetch it in one request."""

    def fetch_whole(self) -> None:
        self.fetch(0, self.size)

    def read_once(self) -> AbstractContextManager[None]:
        """Return a context in which the file is read once from start to end, so that none of it is cached."""
        return nullcontext()

    @property
    def identity(self) -> str:
        """A string that identifies this version of the file in cache keys. It is not meant to be printed."""
        return f"{self.path}\0{self.stamp}"

    @property
    def version(self) -> str:
        """A version string that, unlike `stamp`, is the same for a copy with the same size and modification time."""
        return self.stamp

    def read(self, offset: int = 0, length: int | None = None) -> bytes:
        """Read exactly `length` bytes (default: the rest). The range is checked before anything is allocated."""
        length = max(self.size - offset, 0) if length is None else length
        self.check_range(offset, length)
        data = bytearray(length)
        self.read_into(offset, memoryview(data))
        return bytes(data)

    def stream(self) -> BinaryIO:
        """Return a seekable file object with an independent position, for libraries that need one."""
        if self.remote and self.size <= WHOLE:
            self.fetch_whole()
        return _Buffered(_Stream(ReadAhead(self) if self.remote else self))

    def parsed(self, parse: Callable[["File"], T]) -> T:
        """Return `parse(self)`, cached for the lifetime of this handle. Use it for headers, not for data."""
        if parse not in self._parsed:
            self._parsed[parse] = parse(self)
        result: T = self._parsed[parse]
        return result

    def check_range(self, offset: int, length: int) -> None:
        if offset < 0 or length < 0 or offset + length > self.size:
            raise self.bad(
                f"the file is cut off or damaged: it has {self.size:,} bytes, and {length:,} are needed "
                f"from byte {offset:,}. Copy or write it again."
            )

    def check_content(self, expected: str) -> None:
        """Raise if this is an empty file, an LFS pointer or a web page. Call it when parsing as `expected` fails."""
        head = self.read(0, min(self.size, 64))
        if not head:
            raise self.bad(f"the file is empty, not {expected}. Copy or write it again.")
        if head.startswith(b"version https://git-lfs"):
            raise self.bad(f"this is a Git LFS pointer, not {expected}. Run `git lfs pull` in its repository.")
        if head.lstrip().lower().startswith((b"<!doctype html", b"<html")):
            raise self.bad(f"this is a web page, not {expected}. Download the file again.")

    def bad(self, cause: str) -> SampleError:
        return SampleError(cause, file=self.path)


class MemoryFile(File):
    """A file whose bytes are already in memory, such as the value of an MDS column."""

    def __init__(self, path: str, data: bytes) -> None:
        super().__init__(path, len(data), "")
        self._data = memoryview(data)

    @property
    def identity(self) -> str:
        return hashlib.sha256(self._data).hexdigest()

    def read_into(self, offset: int, target: memoryview) -> None:
        self.check_range(offset, len(target))
        target[:] = self._data[offset : offset + len(target)]


class ArchiveMember(File):
    """A file that is stored uncompressed inside an archive, at offset `start`."""

    def __init__(self, archive: File, name: str, start: int, size: int) -> None:
        archive.check_range(start, size)
        super().__init__(f"{archive.path}::{name}", size, f"{archive.stamp}@{start}")
        self.archive = archive
        self.start = start
        self.remote = archive.remote

    @property
    def identity(self) -> str:
        return f"{self.archive.identity}\0{self.start}+{self.size}"

    def read_into(self, offset: int, target: memoryview) -> None:
        self.check_range(offset, len(target))
        if self.remote and self.size <= SMALL:
            self.fetch_whole()
        self.archive.read_into(self.start + offset, target)

    def fetch(self, offset: int, length: int) -> None:
        self.archive.fetch(self.start + offset, length)


class ReadAhead(File):
    """A wrapper that turns many small reads into a few. Its window grows from `step` while reads move forwards."""

    def __init__(self, file: File, step: int = 64 << 10) -> None:
        super().__init__(file.path, file.size, file.stamp)
        self._file, self._step = file, step
        self._window = 0, memoryview(b"")

    def read_into(self, offset: int, target: memoryview) -> None:
        self.check_range(offset, len(target))
        start, data = self._window
        if start <= offset < start + len(data):
            known = data[offset - start : offset - start + len(target)]
            target[: len(known)] = known
            offset, target = offset + len(known), target[len(known) :]
        is_sequential = 0 <= offset - start - len(data) <= SMALL
        grown = min(2 * len(data), WHOLE // 4) if is_sequential else 0
        length = min(max(self._step, grown), self.size - offset)
        if len(target) >= length:
            if target:
                self._file.read_into(offset, target)
        elif target:
            data = memoryview(bytearray(length))
            self._file.read_into(offset, data)
            self._window = offset, data
            target[:] = data[: len(target)]


def member_path(archive: str, name: str, start: int, size: int) -> str:
    """Return the path that `Storage.open` opens as an `ArchiveMember`."""
    return f"{archive}::{name}@{start}+{size}"


def split_member(path: str) -> tuple[str, str, int, int] | None:
    match = _MEMBER.fullmatch(path) if "::" in path else None
    return (match[1], match[2], int(match[3]), int(match[4])) if match else None


class _Buffered(io.BufferedReader):
    raw: "_Stream"

    def read(self, size: int | None = -1) -> bytes:
        """Limit the read to the file's size. The base class allocates `size`, which damage can make gigabytes."""
        return super().read(size and min(size, self.raw.size))


class _Stream(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self._file, self.size = file, file.size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")[: max(self._file.size - self._position, 0)]
        if len(target):
            self._file.read_into(self._position, target)
        self._position += len(target)
        return len(target)

    def readall(self) -> bytes:
        data = self._file.read(min(self._position, self._file.size))
        self._position += len(data)
        return data
