"""Which byte ranges of an object are at hand, and where."""

import os
import threading
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

Span = tuple[int, int]  # start, end

_MANY = 12  # ranges from which NumPy finds them faster

_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class RangeIndex:
    """Disjoint ranges of an object, each with its position in a cache file. 24 bytes a range."""

    def __init__(self) -> None:
        self._starts, self._ends, self._shifts = array("q"), array("q"), array("q")

    def extend(self, records: Iterable[tuple[int, int, int]]) -> None:
        """Add (start, length, position) records. Sorted, so that loading a whole entry only appends."""
        with _lock:
            for start, length, position in sorted(records):
                index = bisect_right(self._starts, start)
                self._starts.insert(index, start)
                self._ends.insert(index, start + length)
                self._shifts.insert(index, position - start)

    @property
    def end(self) -> int:
        return self._ends[-1] if self._ends else 0

    def positions(self, offsets: Sequence[int], length: int) -> list[int] | None:
        """Where each range lies, if every one is inside a single extent."""
        starts, ends, shifts = self._starts, self._ends, self._shifts
        found = []
        with _lock:
            if len(offsets) >= _MANY and starts:
                return _positions(np.array(offsets), length, starts, ends, shifts)
            for offset in offsets:
                index = bisect_right(starts, offset) - 1
                if index < 0 or offset + length > ends[index]:
                    return None
                found.append(offset + shifts[index])
        return found

    def cut(self, start: int, end: int) -> Iterator[tuple[int, int, int | None]]:
        """The range as consecutive (start, end, position) pieces. A hole has no position."""
        while start < end:
            with _lock:
                index = bisect_right(self._starts, start)
                if index and start < self._ends[index - 1]:
                    stop, position = self._ends[index - 1], start + self._shifts[index - 1]
                else:
                    stop, position = self._starts[index] if index < len(self._starts) else end, None
            yield start, min(stop, end), position
            start = stop

    def holes(self, start: int, end: int) -> list[Span]:
        return [(first, last) for first, last, position in self.cut(start, end) if position is None]


def _positions(offsets: NDArray[np.int64], length: int, *columns: "array[int]") -> list[int] | None:
    """A function of its own, so that the views, which keep the arrays from growing, are gone when it returns."""
    starts, ends, shifts = (np.frombuffer(column, np.int64) for column in columns)
    index = starts.searchsorted(offsets, "right") - 1
    if index.min() < 0 or (ends[index] - offsets).min() < length:
        return None
    found: list[int] = (offsets + shifts[index]).tolist()
    return found
