"""Finds the offset and size of each member of an uncompressed tar."""

import json
import math
import posixpath
import tarfile
from typing import Any, Protocol, runtime_checkable

from ..storage import File, Storage

MAX_HEADER = 1 << 20  # bytes of one member's long name or pax records

# Bytes read at once. A remote request costs about as much as half a megabyte of data, so members that are
# smaller than that on average are read through, and larger ones are skipped.
LOCAL_WINDOW = 4 << 10
SHORT_WINDOW = 64 << 10
LONG_WINDOW = 8 << 20
SMALL_MEMBER = 512 << 10

_COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bzip2",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x04\x22\x4d\x18": "lz4",
}

Member = tuple[str, int, int]


@runtime_checkable
class LimitedStorage(Protocol):
    """A storage that gives only the first members of a large tar, as that of `inspect` does."""

    def first_members(self, file: File) -> list[Member]: ...


class _ScanLimitError(Exception):
    """A scan has read as many bytes as it may."""


def read_members(storage: Storage, file: File) -> list[Member]:
    """Return (name, data offset, size) for each file in the tar, in order. A link gets its target's data."""
    if isinstance(storage, LimitedStorage):
        return storage.first_members(file)
    if (members := known_members(storage, file.identity)) is None:
        members, _ = scan(file)
        storage.save_note(f"tar-members-1:{file.identity}", json.dumps(members, separators=(",", ":")).encode())
    return members


def known_members(storage: Storage, identity: str) -> list[Member] | None:
    """Return the cached members of the tar with this `File.identity`, or None if this machine has not scanned it."""
    cached = storage.load_note(f"tar-members-1:{identity}")
    return None if cached is None else list(map(tuple, json.loads(cached)))


def scan(file: File, max_bytes: float = math.inf) -> tuple[list[Member], bool]:
    """Return the members that reading about `max_bytes` finds, and whether those are all."""
    window = _Window(file, max_bytes)
    source: Any = window
    entries: list[tuple[str, Member | str]] = []  # a name with its data, or with its symbolic link's target
    by_name: dict[str, Member | str | None] = {}  # None for a folder
    end = 0
    try:
        with tarfile.open(fileobj=source, mode="r:", encoding="utf-8", errors="backslashreplace") as archive:
            for info in archive:
                archive.members.clear()  # type: ignore[attr-defined]  # or memory grows with each member
                if info.size < 0 or not end < archive.offset <= file.size:
                    raise tarfile.ReadError(f"{info.name} does not fit in the file")
                end = archive.offset
                target = by_name[posixpath.normpath(info.name)] = _target(file, info, by_name)
                if target is not None:
                    entries.append((info.name, target))
                if file.remote:
                    window.size = LONG_WINDOW if end <= SMALL_MEMBER * len(entries) else SHORT_WINDOW
        _check_end(file, window, end)
    except _ScanLimitError:
        return [(name, *target[1:]) for name, target in entries if not isinstance(target, str)], False
    except (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError) as error:
        if not end:
            _check_is_tar(file)
        raise file.bad(f"the tar is cut off or damaged after byte {end:,} ({error}). Copy or write it again.") from None
    resolved = ((name, _follow_links(file, name, target, by_name)) for name, target in entries)
    return [(name, member[1], member[2]) for name, member in resolved if member], True


def _target(file: File, info: tarfile.TarInfo, earlier: dict[str, Member | str | None]) -> Member | str | None:
    """Return a member's data, or the name that a link points to, or None for a folder or special file."""
    if info.issparse():
        raise file.bad(f"{info.name} is stored sparse. Write the tar again without --sparse.")
    if info.isreg():
        return info.name, info.offset_data, info.size
    if info.islnk():
        target = posixpath.normpath(info.linkname)
        return earlier.get(target, target)
    if info.issym():
        return posixpath.normpath(posixpath.join(posixpath.dirname(info.name), info.linkname))
    return None


def _follow_links(
    file: File, name: str, target: Member | str | None, by_name: dict[str, Member | str | None]
) -> Member | None:
    for _ in range(40):
        if not isinstance(target, str):
            return target
        target = by_name.get(target, target)
    raise file.bad(f"{name} links to {target}, which is not in the tar. Write it again with --dereference.")


def _check_is_tar(file: File) -> None:
    head = file.read(0, min(file.size, 8))
    for magic, name in _COMPRESSIONS.items():
        if head.startswith(magic):
            raise file.bad(
                f"this tar is compressed with {name}, so its members cannot be read by range. "
                f"Decompress it first (`{name} -d`)."
            )
    file.check_content("a tar")


def _check_end(file: File, window: "_Window", end: int) -> None:
    """Check that only padding follows, because `tarfile` stops silently at a damaged header or a missing member."""
    if file.size - end < tarfile.BLOCKSIZE:
        raise file.bad(f"the tar is cut off: it has no end mark after byte {end:,}. Copy or write it again.")
    window.seek(end)
    while block := window.read(MAX_HEADER):
        if block.count(0) != len(block):
            raise file.bad(
                f"the tar stops at byte {end:,}, but more data follows: it is cut off or damaged, or several were "
                "joined with `cat`. Write it again, or join them with `tar --concatenate`."
            )


class _Window:
    """A minimal file object for `tarfile`. Unlike `io.BufferedReader`, it can change its buffer size while reading."""

    def __init__(self, file: File, max_bytes: float) -> None:
        self._bytes_left = max_bytes
        self.size = SHORT_WINDOW if file.remote else LOCAL_WINDOW
        self._file = file
        self._data = b""
        self._start = 0
        self._position = 0

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        self._position = position

    def read(self, length: int) -> bytes:
        if not 0 <= length <= MAX_HEADER:
            raise tarfile.ReadError(f"a header claims {length:,} bytes")
        rest = self._file.size - self._position
        length = min(length, rest)
        if length <= 0:
            return b""
        if not self._start <= self._position <= self._start + len(self._data) - length:
            if self._bytes_left <= 0:
                raise _ScanLimitError
            self._start = self._position
            self._data = self._file.read(self._start, min(max(length, self.size), rest))
            self._bytes_left -= len(self._data)
        self._position += length
        return self._data[self._position - length - self._start : self._position - self._start]
