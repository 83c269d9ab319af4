"""Keeps bounded tables of file handles and of open descriptors."""

import os
import resource
from collections import OrderedDict
from contextlib import suppress
from typing import Generic, TypeVar

from .threads import fork_safe_lock

K = TypeVar("K")
V = TypeVar("V")

MAX_HANDLES = 4096  # per cache; each handle keeps its parsed headers
# The size of each descriptor table. On a mount, opening a file twice for one batch costs an extra round trip.
MAX_OPEN = max(64, min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] % (1 << 32) // 4, 512))

_lock = fork_safe_lock()


class LruCache(Generic[K, V]):
    """A thread-safe cache that evicts the least recently used item, so an index that every sample needs stays."""

    def __init__(self) -> None:
        self._items: OrderedDict[K, V] = OrderedDict()

    def get(self, key: K) -> V | None:
        try:
            self._items.move_to_end(key)
            return self._items[key]
        except KeyError:
            return None

    def __setitem__(self, key: K, value: V) -> None:
        self._items[key] = value
        if len(self._items) > MAX_HANDLES:
            with suppress(KeyError):
                self._items.popitem(last=False)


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
