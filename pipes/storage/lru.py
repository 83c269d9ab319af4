"""A bounded table of handles."""

from collections import OrderedDict
from contextlib import suppress
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")

MAX_HANDLES = 4096  # with their parsed headers, that a process keeps


class LruCache(Generic[K, V]):
    """The least recently used goes first, so an index that every sample needs stays. Threads need no lock."""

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
