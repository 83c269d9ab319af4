"""Stores the listing of a remote folder."""

from collections.abc import Iterable

import numpy as np

from .driver import FileInfo, Page


def _encode(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


class Listing:
    """A folder's files, held in arrays because there may be millions, and forked workers share them."""

    def __init__(self, pages: Iterable[Page]) -> None:
        rows: list[tuple[bytes, int, bytes]] = []
        self.folders: list[str] = []
        self.available = False  # whether the server lists this folder at all
        for page in pages:
            self.available = True
            self.folders += page.folders
            for name, info in page.files.items():
                size, version = (info.size, info.version) if info else (-1, "")
                rows.append((_encode(name), size, _encode(version)))
        rows.sort()
        self._names = np.array([row[0] for row in rows], dtype=bytes)
        self._sizes = np.array([row[1] for row in rows], dtype=np.int64)
        self._versions = np.array([row[2] for row in rows], dtype=bytes)

    @property
    def files(self) -> list[str]:
        return [name.decode(errors="surrogateescape") for name in self._names.tolist()]

    def find(self, name: str) -> FileInfo | None:
        """Return a file's metadata, or None if it is not listed. The size is -1 if only its name is listed."""
        key = _encode(name)
        if len(key) > self._names.itemsize:  # the search would copy every name to the new width
            return None
        index = int(self._names.searchsorted(key))
        if index == len(self._names) or self._names[index] != key:
            return None
        return FileInfo(int(self._sizes[index]), self._versions[index].decode(errors="surrogateescape"))
