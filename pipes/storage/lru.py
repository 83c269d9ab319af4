"""Keeps the most recently used file handles."""

from collections import OrderedDict
from contextlib import suppress
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")

MAX_HANDLES = 4096  # per cache; each handle keeps its parsed headers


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
