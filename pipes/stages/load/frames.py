"""The `decode_frames` stage decodes frames of a clip."""

import copy
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar, Literal

from ...core.arguments import conform
from ...core.rng import Rng
from ...core.rows import Rows
from ...core.stage import Declaration
from ...errors import RecipeError, SampleError
from ...formats.pixels import ResizeSpec, to_rgb
from ...formats.video import read_frames, video_timing
from ...formats.video.sampling import METHODS, frame_indices, run_of_frames
from ...messages import suggest
from ...storage import File
from ...tensors.lazy import Tensorlike
from .framing import Framed, FramingReport, counts_in
from .pixels import DecodeStage, blank_pixels


@dataclass(frozen=True)
class DecodeFrames(DecodeStage):
    """Decode frames of a clip or an animated image as a player shows them, as uint8 [F, 3, H, W].

        pipe.decode_frames("path", 81, to="video", fps=16, method="clip", size=(480, 832))

    Args:
        field: the field with the clip's path
        num_frames: F, as a number or a column
        to: the field for the frames; by default `field`
        size, mode, crop, flip, to_range, report: as for `resize`, and they cost less here. The report also has
            `frames`, the count without repeats.
        background, icc, tone_map: as for `load_image`
        method: of n frames, "uniform" takes linspace(0, n - 1) rounded down, "random" a sorted choice, "stride" every
            (n // F)-th, and "clip" consecutive ones from a random start
        indices: the frames' numbers, instead of a method
        max_seconds: take frames from only this many seconds at the start of the clip
        backend: "av" or "decord"
        square_pixels: give a clip whose pixels are not square the width that a player shows it at. False
            counts stored pixels.
        fps: take frames at this rate, from the clip's start, or for "clip" from a random one
        stride: like `fps`, but take every n-th frame
        short: for a clip with too few frames, "repeat" to fill up with repeats, "error" to make it a bad sample, or
            "keep" to give those that it has. The default is "error" for consecutive frames (`fps`, `stride`, and the
            methods "clip" and "stride"), where the last frame would freeze, and "repeat" otherwise.
    """

    num_frames: int | str = 8
    _: KW_ONLY
    method: str = "uniform"
    indices: Sequence[int] | None = None
    max_seconds: float | None = None
    backend: Literal["av", "decord"] = "av"
    square_pixels: bool = True
    fps: float | None = None
    stride: int | None = None
    short: Literal["repeat", "error", "keep"] | None = None

    report_items: ClassVar[Sequence[str]] = *Framed.report_items, "frames"

    def __post_init__(self) -> None:
        super().__post_init__()
        with suppress(RecipeError):  # "8" is a number, not a column
            object.__setattr__(self, "num_frames", conform(self.num_frames, int, "num_frames"))
        self.require(self.method in METHODS, f"there is no such method. {suggest(self.method, METHODS)[:-1]}")
        has_frames = isinstance(self.num_frames, str) or self.num_frames > 0
        self.require(has_frames and self.indices != [], "ask for at least one frame")
        self.require(self.max_seconds is None or self.max_seconds > 0, "max_seconds must be above 0")
        rates = [rate for rate in (self.fps, self.stride) if rate is not None]
        self.require(len(rates) < 2 and all(0 < x < math.inf for x in rates), "give either fps or stride, above 0")
        supports_rate = METHODS[self.method] in ("uniform", "clip")
        self.require(supports_rate or not rates, "fps and stride go with the default method, or with 'clip'")
        self.require(self.indices is None or self.stride is None, "give either indices or stride")
        if self.indices is not None:
            self.require(METHODS[self.method] == "uniform", "give either indices or a method")
            counts = DecodeFrames.num_frames, len(self.indices)
            self.require(self.num_frames in counts, "num_frames is not the number of indices; leave it out")

    def declare(self) -> Declaration:
        declared, counts = super().declare(), [self.num_frames] if isinstance(self.num_frames, str) else []
        return replace(declared, reads=[*(declared.reads or ()), *counts])

    def is_random(self) -> bool:
        return super().is_random() or (self.indices is None and METHODS[self.method] in ("random", "clip"))

    def decode_args(self, rows: Rows) -> Sequence[tuple[int, Rng]]:
        counts = counts_in(rows, self.num_frames) if isinstance(self.num_frames, str) else [self.num_frames] * len(rows)
        return list(zip(counts, rows.rngs(), strict=True))

    def decode(
        self, file: File, fit: ResizeSpec | None, args: tuple[int, Rng], blank: bool
    ) -> tuple[Tensorlike, FramingReport]:
        report: FramingReport = {}

        def pick(available: int) -> Sequence[int]:
            indices, report["frames"] = self._indices(file, available, *args)
            return indices

        if blank:
            timing, size = video_timing(file, square_pixels=self.square_pixels)
            count = len(pick(timing.before(self.max_seconds).count_at(self.fps)))
            return blank_pixels([count], size, fit), report | {"original_size": size}
        pixels = read_frames(
            file,
            pick,
            fit=fit,
            max_seconds=self.max_seconds,
            backend=self.backend,
            square_pixels=self.square_pixels,
            icc=self.icc,
            tone_map=self.tone_map,
            background=to_rgb(self.background),
            fps=self.fps,
            on_size=lambda size: report.update(original_size=size),
        )
        return pixels, report

    def _indices(self, file: File, available: int, wanted: int, rng: Rng) -> tuple[Sequence[int], int]:
        """Return the indices of the frames to decode, and how many of them are not repeats that fill up the clip."""
        if self.indices:
            return self.indices, len(self.indices)
        found = min(wanted, math.ceil(available / (self.stride or 1)))
        consecutive = self.fps or self.stride or METHODS[self.method] in ("clip", "stride")
        if found < wanted and (self.short == "error" or (self.short is None and consecutive)):
            rate = f" at {self.fps:g} fps" if self.fps else f" at a stride of {self.stride}" if self.stride else ""
            cause = f"the clip has {found} frames{rate}, and {wanted} are needed."
            advice = "Filter such clips out after probe, or pass short='repeat' or short='keep'."
            raise SampleError(f"{cause} {advice}", file=file.path, kind="shape")
        count = found if self.short == "keep" else wanted
        draw = copy.copy(rng).integers  # a copy, as this may run twice
        if self.fps is None and self.stride is None:
            return frame_indices(self.method, available, count, draw), found
        return run_of_frames(available, count, self.stride or 1, draw if self.method == "clip" else None), found
