"""Computes when a clip's frames are shown, and which of them another frame rate would show."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .sampling import FrameSelector, selected_indices

_ROUNDING = 0.001  # seconds; Matroska and FLV store times no finer


@dataclass(frozen=True)
class Timing:
    starts: NDArray[np.float64]  # seconds after the first frame, rising
    step: float  # the usual duration of a frame, which is also assumed for the last one

    @classmethod
    def of(cls, times: Sequence[float] | NDArray[np.float64], count: int, rate: float | None) -> "Timing":
        """Build the timing of `count` frames. The header's `rate` replaces `times` that match it or are unusable."""
        starts = np.sort(times) - np.min(times)
        steps, header_step = np.diff(starts), 1 / (rate or 25)
        deviation = np.abs(starts - np.arange(len(starts)) * header_step).max()
        if not len(steps) or not steps.all() or deviation < header_step / 4:
            step = header_step * (len(starts) / count if steps.all() else 1)
            return cls(np.arange(count) * step, step)
        step = float(np.median(steps))
        if len(starts) == count:
            return cls(starts, step)
        step = (float(starts[-1]) + step) / count  # Packets and frames differ in number, so only the span is known.
        return cls(np.arange(count) * step, step)

    @property
    def seconds(self) -> float:
        return round(float(self.starts[-1]) + self.step, 6)

    @property
    def fps(self) -> float:
        """Return the mean frame rate."""
        return round(len(self.starts) / (float(self.starts[-1]) + self.step), 6)

    def before(self, seconds: float | None) -> "Timing":
        """Return the timing of the frames that start before `seconds`."""
        return self if seconds is None else Timing(self.starts[self.starts < max(seconds - 1e-9, 1e-9)], self.step)

    def count_at(self, fps: float | None) -> int:
        return len(self.starts) if fps is None else max(math.ceil((self.seconds - self._lookahead(fps)) * fps), 1)

    def frames_at(self, fps: float, indices: Sequence[int]) -> list[int]:
        """Return the stored frame that is on screen at each `index / fps`, or the next one if that starts nearer."""
        times = np.array(indices) / fps + self._lookahead(fps)
        return [int(following) - 1 for following in np.searchsorted(self.starts, times, "right")]

    def _lookahead(self, fps: float) -> float:
        """Return just under half a frame, so that the rounding of stored times never decides a tie."""
        half = min(self.step, 1 / fps) / 2
        return half - min(_ROUNDING, half / 2)


def at_rate(pick: FrameSelector, fps: float | None, timing: Callable[[int], Timing]) -> FrameSelector:
    """Wrap `pick` so that it sees the clip as if it ran at `fps`. `timing` receives the number of stored frames."""
    if fps is None:
        return pick

    def stored(count: int) -> list[int]:
        stored_timing = timing(count)
        return stored_timing.frames_at(fps, selected_indices(pick, stored_timing.count_at(fps)))

    return stored
