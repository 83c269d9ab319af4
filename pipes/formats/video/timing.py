"""Computes when a clip's frames are shown, and which of them another frame rate would show."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...errors import SampleError
from .sampling import FrameSelector, selected_indices

_ROUNDING = 0.001  # seconds; Matroska and FLV store times no finer


class Span(NamedTuple):
    """A part of a clip or a sound, in seconds. None means from the start, or up to the end."""

    start: float | None = None
    seconds: float | None = None


@dataclass(frozen=True)
class Timing:
    starts: NDArray[np.float64]  # seconds after the first frame, rising
    step: float  # the usual duration of a frame, which is also assumed for the last one
    skipped: int = 0  # in a window, the stored frames that come before it
    length: float | None = None  # the seconds of a window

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
        return round(float(self.starts[-1]) + self.step, 6) if self.length is None else self.length

    @property
    def certain_seconds(self) -> float:
        """Return a length that does not depend on which part of the clip the usual frame duration is taken from."""
        return float(self.starts[-1] + np.diff(self.starts).min(initial=self.step))

    @property
    def fps(self) -> float:
        """Return the mean frame rate."""
        return round(len(self.starts) / (float(self.starts[-1]) + self.step), 6)

    def before(self, seconds: float | None) -> "Timing":
        """Return the timing of the frames that start before `seconds`."""
        return self if seconds is None else Timing(self.starts[self.starts < max(seconds - 1e-9, 1e-9)], self.step)

    def window(self, span: Span, fps: float | None, first: float = 0, is_whole: bool = True) -> "Timing":
        """Return the timing of the frames in `span`, counted from its start. The first of ours is shown at `first`.

        A frame belongs to the window that has most of it, so rounded times of cuts add no frame of another scene.
        """
        start, lookahead = (span.start or 0) - first, self._lookahead(fps or 1 / self.step)
        rest = self.seconds - start if is_whole else math.inf
        if rest <= lookahead:
            cause = f"frames from {span.start:g} s on are asked for, and the clip ends at {first + self.seconds:g} s."
            raise SampleError(f"{cause} Correct the start, which is in seconds, or leave the sample out.", kind="index")
        length = min(rest, span.seconds or math.inf)
        skipped = max(int(np.searchsorted(self.starts, start + lookahead, "right")) - 1, 0)
        end = max(int(np.searchsorted(self.starts, start + length - lookahead)), skipped + 1)
        return Timing(self.starts[skipped:end] - start, self.step, skipped, length)

    def count_at(self, fps: float | None) -> int:
        return len(self.starts) if fps is None else max(math.ceil((self.seconds - self._lookahead(fps)) * fps), 1)

    def frames_at(self, fps: float | None, indices: Sequence[int]) -> list[int]:
        """Return the stored frame that is on screen at each `index / fps`, or the next one if that starts nearer."""
        if fps is not None:
            following = np.searchsorted(self.starts, np.array(indices) / fps + self._lookahead(fps), "right")
            indices = (following - 1).clip(0).tolist()
        return [self.skipped + index for index in indices]

    def _lookahead(self, fps: float) -> float:
        """Return just under half a frame, so that the rounding of stored times never decides a tie."""
        half = min(self.step, 1 / fps) / 2
        return half - min(_ROUNDING, half / 2)


def at_rate(pick: FrameSelector, fps: float | None, timing: Callable[[int], Timing]) -> FrameSelector:
    """Convert `pick`, which sees the clip at `fps`, to stored frames. `timing` receives the number of those."""

    def stored(count: int) -> list[int]:
        stored_timing = timing(count)
        return stored_timing.frames_at(fps, selected_indices(pick, stored_timing.count_at(fps)))

    return stored
