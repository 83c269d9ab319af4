"""Indexes which byte ranges of an object are cached, and where."""

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ..threads import fork_safe_lock

Span = tuple[int, int]  # start, end

_MANY = 12  # from this many ranges on, NumPy finds them faster

_lock = fork_safe_lock()


class RangeIndex:
    """An index of an object's disjoint ranges and their positions in a cache file. It takes 24 bytes a range."""

    def __init__(self) -> None:
        self._starts, self._ends, self._shifts = array("q"), array("q"), array("q")

    def extend(self, records: Iterable[tuple[int, int, int]]) -> None:
        """Add (start, length, position) records. They are sorted first, so that loading a whole entry only appends."""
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
        """Return the position of each range, or None unless every range is inside a single record."""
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
        """Split a range into consecutive (start, end, position) pieces. The position of a hole is None."""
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
    """Find many positions at once. The NumPy views keep the arrays from growing, so they must end with this call."""
    starts, ends, shifts = (np.frombuffer(column, np.int64) for column in columns)
    index = starts.searchsorted(offsets, "right") - 1
    if index.min() < 0 or (ends[index] - offsets).min() < length:
        return None
    found: list[int] = (offsets + shifts[index]).tolist()
    return found
