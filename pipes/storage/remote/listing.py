"""What is in a remote folder."""

from collections.abc import Iterable

import numpy as np

from .driver import Info, Page


def _encode(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


class Listing:
    """Arrays, not an object a file: there may be millions, and forked workers share them."""

    def __init__(self, pages: Iterable[Page]) -> None:
        rows: list[tuple[bytes, int, bytes]] = []
        self.folders: list[str] = []
        self.given = False  # whether the server lists this folder at all
        for page in pages:
            self.given = True
            self.folders += page.folders
            for name, info in page.files.items():
                rows.append((_encode(name), info.size, _encode(info.version)) if info else (_encode(name), -1, b""))
        rows.sort()
        self._names = np.array([row[0] for row in rows], dtype=bytes)
        self._sizes = np.array([row[1] for row in rows], dtype=np.int64)
        self._versions = np.array([row[2] for row in rows], dtype=bytes)

    @property
    def files(self) -> list[str]:
        return [name.decode(errors="surrogateescape") for name in self._names.tolist()]

    def find(self, name: str) -> Info | None:
        """None if it is not listed. The size is -1 if only its name is."""
        key = _encode(name)
        if len(key) > self._names.itemsize:  # the search would copy every name to the new width
            return None
        index = int(self._names.searchsorted(key))
        if index == len(self._names) or self._names[index] != key:
            return None
        return Info(int(self._sizes[index]), self._versions[index].decode(errors="surrogateescape"))
