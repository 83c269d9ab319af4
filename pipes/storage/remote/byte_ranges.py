"""Holds fetched byte ranges in memory, and merges nearby ranges into one request."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import TypeVar

from ..cache.range_index import Span
from ..threads import fork_safe_lock

K = TypeVar("K")

WASTE = 0.05  # the gaps between merged ranges may add up to this fraction of the requested bytes
MAX_GAP = 1 << 20  # a longer gap takes more time to download than a separate request
MAX_KEPT = 512 << 20
MAX_KEPT_COUNT = 4096

_lock = fork_safe_lock()


def merge(wanted: Mapping[K, Iterable[Span]]) -> dict[K, list[Span]]:
    """Return sorted, disjoint spans that cover each file's. The shortest gaps are bridged, within one budget."""
    runs = {key: _bridge(sorted(spans), set()) for key, spans in wanted.items()}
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
    """Merge each span into the previous one if they touch, or if its start is in `joined`."""
    result: list[Span] = []
    for start, end in spans:
        if result and (start <= result[-1][1] or start in joined):
            result[-1] = result[-1][0], max(result[-1][1], end)
        else:
            result.append((start, end))
    return result


class ByteRanges:
    """The fetched ranges of one object, sorted by their start."""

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
        """Return the start and the bytes of the piece that contains this range, if there is one."""
        index = bisect_right(self.starts, offset) - 1
        if index >= 0 and offset + length <= self.starts[index] + len(self.data[index]):
            return self.starts[index], self.data[index]
        return None


class KeptRanges:
    """A bounded store that keeps whole files and headers between parsing and reading. It evicts the oldest first."""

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
