"""Fetched bytes in memory, and which requests to make for a set of ranges."""

import os
import threading
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import TypeVar

from ..cache.range_index import Span

K = TypeVar("K")

WASTE = 0.05  # of the bytes wanted: what the gaps between merged ranges may add up to
MAX_GAP = 1 << 20  # longer than this takes more time to download than a request of its own
MAX_KEPT = 512 << 20
MAX_KEPT_COUNT = 4096

_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def merge(wanted: Mapping[K, Iterable[Span]]) -> dict[K, list[Span]]:
    """Sorted, disjoint spans that cover each file's. The shortest gaps are bridged, within one budget."""
    runs: dict[K, list[Span]] = {}
    for key, spans in wanted.items():
        runs[key] = _bridge(sorted(spans), set())
    budget = WASTE * sum(end - start for spans in runs.values() for start, end in spans)
    gaps = [(b[0] - a[1], key, b[0]) for key, spans in runs.items() for a, b in pairwise(spans)]
    bridged: dict[K, set[int]] = {key: set() for key in runs}
    for gap, key, start in sorted(gaps, key=lambda item: item[0]):
        budget -= gap
        if budget < 0 or gap > MAX_GAP:
            break
        bridged[key].add(start)
    return {key: _bridge(spans, bridged[key]) for key, spans in runs.items()}


def _bridge(spans: list[Span], joined: set[int]) -> list[Span]:
    """Unite the spans that touch, and those whose start is in `joined`, with the one before."""
    result: list[Span] = []
    for start, end in spans:
        if result and (start <= result[-1][1] or start in joined):
            result[-1] = result[-1][0], max(result[-1][1], end)
        else:
            result.append((start, end))
    return result


class ByteRanges:
    """Ranges of one object."""

    def __init__(self) -> None:
        self.starts: list[int] = []
        self.data: list[memoryview] = []

    def add(self, start: int, data: memoryview) -> None:
        index = bisect_right(self.starts, start)
        self.starts.insert(index, start)
        self.data.insert(index, data)

    def remove(self, start: int) -> None:
        index = bisect_right(self.starts, start) - 1
        del self.starts[index], self.data[index]

    def find(self, offset: int, length: int) -> tuple[int, memoryview] | None:
        """The piece that holds this range, and its start."""
        index = bisect_right(self.starts, offset) - 1
        if index >= 0 and offset + length <= self.starts[index] + len(self.data[index]):
            return self.starts[index], self.data[index]
        return None


class KeptRanges:
    """Whole files and headers, kept from parsing until they are read. The oldest go first."""

    def __init__(self) -> None:
        self._pieces: dict[str, ByteRanges] = {}
        self._lengths: dict[tuple[str, int], int] = {}
        self._total = 0

    def add(self, key: str, start: int, data: memoryview) -> None:
        with _lock:
            self._drop(key, start)
            while self._lengths and (self._total + len(data) > MAX_KEPT or len(self._lengths) >= MAX_KEPT_COUNT):
                self._drop(*next(iter(self._lengths)))
            self._pieces.setdefault(key, ByteRanges()).add(start, data)
            self._lengths[key, start] = len(data)
            self._total += len(data)

    def drop(self, key: str, start: int) -> None:
        with _lock:
            self._drop(key, start)

    def _drop(self, key: str, start: int) -> None:
        if (key, start) in self._lengths:
            self._total -= self._lengths.pop((key, start))
            self._pieces[key].remove(start)
            if not self._pieces[key].starts:
                del self._pieces[key]

    def find(self, key: str, offset: int, length: int) -> tuple[int, memoryview] | None:
        with _lock:
            return self._pieces[key].find(offset, length) if key in self._pieces else None
