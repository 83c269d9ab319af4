"""When a clip's frames are shown, and which of them another frame rate would show."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .sampling import Pick, picked

_ROUNDING = 0.001  # seconds; Matroska and FLV store times no finer


@dataclass(frozen=True)
class Timing:
    starts: NDArray[np.float64]  # seconds after the first frame, rising
    step: float  # how long a usual frame lasts, and so the last one

    @classmethod
    def of(cls, times: Sequence[float] | NDArray[np.float64], count: int, rate: float | None) -> "Timing":
        """For `count` frames, from the stored `times`. The header's `rate` stands in if they fit it, or are useless."""
        starts = np.sort(times) - np.min(times)
        steps, stated = np.diff(starts), 1 / (rate or 25)
        if not len(steps) or not steps.all() or np.abs(starts - np.arange(len(starts)) * stated).max() < stated / 4:
            step = stated * (len(starts) / count if steps.all() else 1)
            return cls(np.arange(count) * step, step)
        step = float(np.median(steps))
        if len(starts) == count:
            return cls(starts, step)
        step = (float(starts[-1]) + step) / count  # packets are not frames one for one, so only the span is known
        return cls(np.arange(count) * step, step)

    @property
    def seconds(self) -> float:
        return round(float(self.starts[-1]) + self.step, 6)

    @property
    def fps(self) -> float:
        """The mean."""
        return round(len(self.starts) / (float(self.starts[-1]) + self.step), 6)

    def before(self, seconds: float | None) -> "Timing":
        """Of the frames that start before then."""
        return self if seconds is None else Timing(self.starts[self.starts < max(seconds - 1e-9, 1e-9)], self.step)

    def count_at(self, fps: float | None) -> int:
        return len(self.starts) if fps is None else max(math.ceil((self.seconds - self._ahead(fps)) * fps), 1)

    def frames_at(self, fps: float, indices: Sequence[int]) -> list[int]:
        """The stored frame that is on screen at each `index / fps`, or the next one if that is nearer in time."""
        return [int(n) - 1 for n in np.searchsorted(self.starts, np.array(indices) / fps + self._ahead(fps), "right")]

    def _ahead(self, fps: float) -> float:
        """Just under half a frame, so that the rounding of stored times never decides a tie."""
        half = min(self.step, 1 / fps) / 2
        return half - min(_ROUNDING, half / 2)


def at_rate(pick: Pick, fps: float | None, timing: Callable[[int], Timing]) -> Pick:
    """Lets `pick` count and name frames as if the clip ran at `fps`. `timing` gets the number of stored frames."""
    if fps is None:
        return pick

    def stored(count: int) -> list[int]:
        own = timing(count)
        return own.frames_at(fps, picked(pick, own.count_at(fps)))

    return stored
