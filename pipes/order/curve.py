"""Describes how a scheduled mix spreads each source over the epoch.

The epoch is divided into phases, within which each source has a constant rate. Fractions are integers, in units of
1 / `ONE`, so that every machine computes the same positions from them.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

ONE = 1 << 40
GOLDEN = 679_535_556_991  # the golden ratio's part of `ONE`, whose multiples are spread most evenly


@dataclass(frozen=True)
class Curve:
    """The fraction of its quota that each source has given at each fraction of the epoch."""

    times: Sequence[int]  # the edges of the phases, rising from 0 to `ONE`
    given: Sequence[Sequence[int]]  # for each source, a value from 0 to `ONE` at each of `times`

    def at(self, source: int, time: int) -> int:
        """Return the fraction of its quota that `source` has given at `time`."""
        if time >= ONE:
            return ONE
        phase = bisect_right(self.times, time) - 1
        (start, end), (low, high) = self.times[phase : phase + 2], self.given[source][phase : phase + 2]
        return low + (high - low) * (time - start) // (end - start)

    def after(self, time: int) -> "Curve | None":
        """Return the curve of what follows `time`, as if that were a whole epoch."""
        if time >= ONE:
            return None
        first = bisect_right(self.times, time)
        times = _stretched(self.times[first:], time)
        starts = [self.at(source, time) for source in range(len(self.given))]
        pairs = zip(self.given, starts, strict=True)
        return Curve(times, [_stretched(given[first:], start) if start < ONE else times for given, start in pairs])

    def counts(self, source: int, quota: int, bucket: int, lag: int) -> list[int]:
        """Return how many of its `quota` samples in `bucket` a source has given at each of `times`.

        Each bucket rounds at another point, so that small ones do not all fall into the same phase. A source that is
        behind by `lag` gets its next sample earlier.
        """
        rounding = (ONE // 2 + (bucket + source) * GOLDEN) % ONE + min(max(lag, 0), ONE)
        return [min((quota * given + rounding) // ONE, quota) if given else 0 for given in self.given[source]]


def _stretched(values: Sequence[int], start: int) -> list[int]:
    return [0, *((value - start) * ONE // (ONE - start) for value in values)]
