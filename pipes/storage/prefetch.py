"""Collects the byte ranges of a batch, so that they are fetched together.

A scope does nothing until a read inside it has to wait for a disk or a server. So the ranges are never computed for
data that is in the page cache or in our cache.
"""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

from .file import File
from .threads import keyed_lock

Range = tuple[File, int, int]  # file, offset and length

# The threads of `Storage.each` inherit their caller's scopes, and never wait for each other's.
active: ContextVar[tuple["PrefetchScope", ...]] = ContextVar("latentpipes_scopes", default=())


class PrefetchScope:
    def __init__(self, ranges: Iterable[Range]) -> None:
        self._ranges = ranges
        self._taken: set[bool] = set()
        self.fetched: dict[str, Any] = {}  # a remote file's bytes or its error, by its identity
        self.at_exit: dict[object, Callable[[], None]] = {}

    def __enter__(self) -> None:
        active.set((*active.get(), self))

    def __exit__(self, *error: object) -> None:
        active.set(tuple(scope for scope in active.get() if scope is not self))
        for action in list(self.at_exit.values()):
            action()
        self.fetched = {}

    def take(self, remote: bool) -> list[Range]:
        """Return the scope's remote or local ranges the first time that they are requested, and nothing afterwards."""
        if remote in self._taken:
            return []
        with keyed_lock(self):
            self._taken.add(remote)
            self._ranges = list(self._ranges)
        return [span for span in self._ranges if span[0].remote == remote]
