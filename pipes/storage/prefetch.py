"""The ranges of a batch, fetched together.

A block does nothing until a read inside it finds its bytes neither in memory nor in the cache. So local and
cached data never pay for working out their ranges.
"""

import os
from collections.abc import Callable, Iterable

from ..errors import SampleError
from .file import File
from .pieces import Pieces

active: list["Block"] = []  # of every thread, since a block's reads may come from `Storage.each`
os.register_at_fork(after_in_child=active.clear)


class Block:
    def __init__(self, ranges: Iterable[tuple[File, int, int]]) -> None:
        self.ranges: Iterable[tuple[File, int, int]] | None = ranges  # None once taken
        self.fetched: dict[str, Pieces | SampleError] = {}  # by the file's identity
        self.at_exit: dict[object, Callable[[], None]] = {}

    def __enter__(self) -> None:
        active.append(self)

    def __exit__(self, *error: object) -> None:
        if self in active:
            active.remove(self)
        for action in list(self.at_exit.values()):
            action()
        self.fetched = {}
