"""Keeps a bounded number of file descriptors open between reads."""

import os
import resource
from typing import TypeVar

from .threads import fork_safe_lock

K = TypeVar("K")
V = TypeVar("V")

# The size of each table. On a mount, opening a file twice for one batch costs an extra round trip.
MAX_OPEN = max(64, min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] % (1 << 32) // 4, 512))

_lock = fork_safe_lock()


class Descriptor:
    """A descriptor that closes with its last reference, so that evicting it from a table never disturbs a read."""

    __slots__ = ("number",)

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self, close: object = os.close) -> None:
        close(self.number)  # type: ignore[operator]  # bound early: `os` may be gone at exit


class DescriptorTable(dict[K, V]):
    """A dict that evicts its oldest item beyond `MAX_OPEN`. Lookups take no lock."""

    def add(self, key: K, value: V) -> None:
        with _lock:
            self[key] = value
            if len(self) > MAX_OPEN:
                del self[next(iter(self))]

    def discard(self, key: K) -> None:
        with _lock:
            self.pop(key, None)
