"""The ranges of a batch, fetched together.

A block does nothing until a read inside it finds its bytes neither in memory nor in the cache. So local and
cached data never pay for working out their ranges.
"""

from collections.abc import Callable, Iterable
from contextvars import ContextVar

from ...errors import SampleError
from ..file import File
from .byte_ranges import ByteRanges

# The threads of `Storage.each` inherit their caller's blocks, and never wait for each other's.
active: ContextVar[tuple["PrefetchScope", ...]] = ContextVar("latentpipes_blocks", default=())


class PrefetchScope:
    def __init__(self, ranges: Iterable[tuple[File, int, int]]) -> None:
        self.ranges: Iterable[tuple[File, int, int]] | None = ranges  # None once taken
        self.fetched: dict[str, ByteRanges | SampleError] = {}  # by the file's identity
        self.at_exit: dict[object, Callable[[], None]] = {}

    def __enter__(self) -> None:
        active.set((*active.get(), self))

    def __exit__(self, *error: object) -> None:
        active.set(tuple(block for block in active.get() if block is not self))
        for action in list(self.at_exit.values()):
            action()
        self.fetched = {}
