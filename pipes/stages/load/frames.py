"""The `decode_frames` stage decodes frames of a clip."""

import copy
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, ClassVar, Literal

import torch

from ...core.arguments import as_list, conform
from ...core.optional import is_optional, skips_absent_files
from ...core.rng import Rng
from ...core.rows import Rows
from ...core.stage import Declaration, Fields
from ...errors import RecipeError, SampleError
from ...formats.pixels import to_rgb
from ...formats.video import read_frames, video_timing
from ...formats.video.sampling import METHODS, frame_indices, run_of_frames, selected_indices
from ...formats.video.timing import Span, Timing
from ...messages import suggest
from ...storage import File
from ...tensors.lazy import Tensorlike
from .framing import Crop, Framed, Framing, FramingReport, Range, ReportFields, ResizeMode, SizeOrColumns, counts_in
from .pixels import blank_pixels
from .spans import Seconds, SpanStage, values_in

_TIME_ITEMS = "start", "duration"


@dataclass
class _Request:
    """The frames that one sample asks for. Its first field decides the `indices` and `times` for the others."""

    framing: Framing
    span: Span
    count: int
    fps: float | None
    indices: Sequence[int] | None
    rng: Rng
    times: tuple[float, float] | None = None  # the start and duration of the frames


@dataclass(frozen=True)
class DecodeFrames(Framed, SpanStage):
    """Decode frames of a clip or an animated image as a player shows them, as uint8 [F, 3, H, W].

        pipe.decode_frames("path", 81, to="video", fps=16, method="clip", size=(480, 832))
        pipe.decode_frames(["path", "depth"], "length", to=["video", "control"], start="start", fps=16)

    Args:
        field: the field with the clip's path, or several that get the same frames, crop and flip
        num_frames: F, as a number or a column
        to: the field for the frames of each; by default `field`
        start, end, duration: the part of the clip to take frames from, in seconds after its first frame. Each is a
            number, a time such as "00:01:30.5", or a column of those. With one of them, only that part is read.
        size, mode, crop, flip, to_range, report: as for `resize`, and they cost less here. The report also has
            `frames`, the count without repeats. A mapping may ask for the frames' `start` and `duration` too.
        background, icc, tone_map: as for `load_image`
        method: of n frames, "uniform" takes linspace(0, n - 1) rounded down, "random" a sorted choice, "stride" every
            (n // F)-th, and "clip" consecutive ones from a random start
        indices: the frames' numbers, or a column of such lists, instead of a method. They count from `start`.
        max_seconds: take frames from at most this many seconds
        backend: "av" or "decord"
        square_pixels: give a clip whose pixels are not square the width that a player shows it at. False
            counts stored pixels.
        fps: take consecutive frames at this rate, which may be a column
        stride: like `fps`, but take every n-th frame
        short: for a clip with too few frames, "repeat" to fill up with repeats, "error" to make it a bad sample, or
            "keep" to give those that it has. The default is "error" for consecutive frames (`fps`, `stride`, and the
            methods "clip" and "stride"), where the last frame would freeze, and "repeat" otherwise.
    """

    field: Fields
    num_frames: int | str = 8
    _: KW_ONLY
    to: Fields | None = None
    size: SizeOrColumns | None = None
    mode: ResizeMode = "cover"
    crop: Crop = "center"
    flip: float | str = 0.0
    to_range: Range | Mapping[str, Range | None] | None = None
    report: ReportFields = None
    background: str | Sequence[int] | None = "white"
    icc: bool = True
    tone_map: bool = True
    method: str = "uniform"
    indices: Sequence[int] | str | None = None
    max_seconds: float | None = None
    backend: Literal["av", "decord"] = "av"
    square_pixels: bool = True
    fps: float | str | None = None
    stride: int | None = None
    short: Literal["repeat", "error", "keep"] | None = None
    start: Seconds = None
    end: Seconds = None
    duration: Seconds = None

    report_items: ClassVar[Sequence[str]] = *Framed.report_items, "frames", *_TIME_ITEMS

    def __post_init__(self) -> None:
        Framed.__post_init__(self)
        SpanStage.__post_init__(self)
        to_rgb(self.background)
        for name, kind in (("num_frames", int), ("fps", float)):
            with suppress(RecipeError):  # "8" is a number, not a column
                object.__setattr__(self, name, conform(getattr(self, name), kind, name))
        self.require(self.field and len(self._outputs()) == len(as_list(self.field)), "give one `to` for each field")
        for name in self.to_range if isinstance(self.to_range, Mapping) else ():
            self.require(name in self._outputs(), f"to_range names {name!r}, which is not among {self._outputs()}")
        self.require(self.start != "random", "for a random start, pass method='clip'")
        self.require(self.method in METHODS, f"there is no such method. {suggest(self.method, METHODS)[:-1]}")
        has_frames = isinstance(self.num_frames, str) or self.num_frames > 0
        self.require(has_frames and self.indices != [], "ask for at least one frame")
        self.require(self.max_seconds is None or self.max_seconds > 0, "max_seconds must be above 0")
        rates = [rate for rate in (self.fps, self.stride) if rate is not None]
        is_positive = all(isinstance(rate, str) or 0 < rate < math.inf for rate in rates)
        self.require(len(rates) < 2 and is_positive, "give either fps or stride, above 0")
        supports_rate = METHODS[self.method] in ("uniform", "clip")
        self.require(supports_rate or not rates, "fps and stride go with the default method, or with 'clip'")
        self.require(self.indices is None or self.stride is None, "give either indices or stride")
        if self.indices is not None:
            self.require(METHODS[self.method] == "uniform", "give either indices or a method")
            counts = DecodeFrames.num_frames, isinstance(self.indices, str) or len(self.indices)
            self.require(self.num_frames in counts, "num_frames is not the number of indices; leave it out")

    def _outputs(self) -> list[str]:
        return as_list(self.to or self.field)

    def declare(self) -> Declaration:
        columns = [name for name in (self.num_frames, self.fps, self.indices) if isinstance(name, str)]
        reads = [*as_list(self.field), *self.framing_columns(), *columns, *self.span_columns()]
        return Declaration(reads, [*self._outputs(), *self.report_fields()], loads=True)

    def noise_key(self) -> Sequence[str]:
        return [self.stage_name(), *self._outputs()]

    def is_random(self) -> bool:
        return super().is_random() or (self.indices is None and METHODS[self.method] in ("random", "clip"))

    def draws_start(self) -> bool:
        return self.method == "clip"

    @skips_absent_files
    def run(self, rows: Rows) -> None:
        def each(value: Any, hint: Any, wanted: str) -> list[Any]:
            return values_in(rows, value, hint, wanted) if isinstance(value, str) else [value] * len(rows)

        counts = counts_in(rows, self.num_frames) if isinstance(self.num_frames, str) else [self.num_frames] * len(rows)
        rates, indices = each(self.fps, float, "a rate above 0"), each(self.indices, list[int], "a list of frames")
        requests = list(map(_Request, self.framings(rows), self.spans(rows), counts, rates, indices, rows.rngs()))
        sources = {name: rows[name] for name in as_list(self.field)}
        for number, (name, to) in enumerate(zip(as_list(self.field), self._outputs(), strict=True)):
            jobs = list(zip(sources[name], requests, strict=True))
            values, reports = zip(*rows.storage.each(partial(self._load, rows, name), jobs), strict=True)
            rows[to] = [None if value is None else self.scale_to_range(to, [value])[0] for value in values]
            if number == 0:
                self.write_report(rows, reports)

    def _load(self, rows: Rows, name: str, job: tuple[Any, _Request]) -> tuple[Tensorlike | None, FramingReport]:
        source, request = job
        if source is None and is_optional(rows.table, name):
            return None, {}
        blank = rows.check is not None and rows.check.headers_only
        file = rows.open(name, source, whole=not blank and request.span.start is None)
        pixels, report = self._decode(file, request, blank)
        if request.framing.flipped and isinstance(pixels, torch.Tensor):
            pixels = pixels.flip(-1)
        if not isinstance(self.report, str):
            report |= zip(_TIME_ITEMS, request.times or (), strict=True)
        return pixels, report | request.framing.describe(report["original_size"], pixels) if self.report else {}

    def _decode(self, file: File, request: _Request, blank: bool) -> tuple[Tensorlike, FramingReport]:
        """Return the pixels and the report's items. With `blank`, read only the header and give blank pixels."""
        report: FramingReport = {}
        fps, fit, start = request.fps, request.framing.fit, request.span.start
        seconds = min(filter(None, (request.span.seconds, self.max_seconds, self._needed(request))), default=None)
        timings: list[Timing] = []
        indices: list[int] = []

        def pick(available: int) -> Sequence[int]:
            chosen, report["frames"] = self._indices(file, available, request)
            indices[:] = selected_indices(lambda _: chosen, available)
            return indices

        pixels: Tensorlike
        if blank:
            timing, report["original_size"] = video_timing(file, square_pixels=self.square_pixels)
            timings.append(timing.before(seconds) if start is None else timing.window(Span(start, seconds), fps))
            pixels = blank_pixels([len(pick(timings[-1].count_at(fps)))], report["original_size"], fit)
        else:
            pixels = read_frames(
                file,
                pick,
                fit=fit,
                start=start,
                max_seconds=seconds,
                backend=self.backend,
                square_pixels=self.square_pixels,
                icc=self.icc,
                tone_map=self.tone_map,
                background=to_rgb(self.background),
                fps=fps,
                on_size=lambda size: report.update(original_size=size),
                on_timing=timings.append,
            )
        if request.span.seconds and self.short in (None, "error") and (seconds or 0) > timings[-1].seconds + 1:
            cause = f"its part from {start:g} s lasts {timings[-1].seconds:g} s, and {seconds:g} s are asked for."
            advice = "Correct the times, which are in seconds, or pass short='keep' to take what there is."
            raise SampleError(f"{cause} {advice}", file=file.path, kind="index")
        self._record(file, request, timings[-1], indices)
        return pixels, report

    def _needed(self, request: _Request) -> float | None:
        """Return the seconds that a window needs, if they are known before the clip is read."""
        if request.span.start is None or not request.fps or self.draws_start() or min(request.indices or [0]) < 0:
            return None
        return (max(request.indices) + 1 if request.indices else request.count) / request.fps

    def _record(self, file: File, request: _Request, timing: Timing, indices: Sequence[int]) -> None:
        """Note the frames that the first field took, and raise if those of another field show another time."""
        step = 1 / request.fps if request.fps else timing.step
        first, last = (float(x * step if request.fps else timing.starts[x]) for x in (min(indices), max(indices)))
        times = max((request.span.start or 0) + first, 0), last - first + step * (self.stride or 1)
        if request.times and max(abs(ours - theirs) for ours, theirs in zip(times, request.times, strict=True)) > step:
            raise SampleError(
                f"its frames span {times[1]:g} s from {times[0]:g} s, and the same frames of {self.field[0]!r} span "
                f"{request.times[1]:g} s from {request.times[0]:g} s. Give fps, so that both are read at one rate.",
                file=file.path,
                kind="shape",
            )
        request.indices, request.times = indices, request.times or times

    def _indices(self, file: File, available: int, request: _Request) -> tuple[Sequence[int], int]:
        """Return the indices of the frames to decode, and how many of them are not repeats that fill up the clip."""
        if request.indices:
            return request.indices, len(request.indices)
        wanted, fps = request.count, request.fps
        found = min(wanted, math.ceil(available / (self.stride or 1)))
        consecutive = fps or self.stride or METHODS[self.method] in ("clip", "stride")
        if found < wanted and (self.short == "error" or (self.short is None and consecutive)):
            rate = f" at {fps:g} fps" if fps else f" at a stride of {self.stride}" if self.stride else ""
            part = "" if request.span.start is None else f" in the part from {request.span.start:g} s"
            cause = f"the clip has {found} frames{rate}{part}, and {wanted} are needed."
            advice = "Filter such clips out after probe, or pass short='repeat' or short='keep'."
            raise SampleError(f"{cause} {advice}", file=file.path, kind="shape")
        count = found if self.short == "keep" else wanted
        draw = copy.copy(request.rng).integers  # a copy, as this may run twice
        if fps is None and self.stride is None:
            return frame_indices(self.method, available, count, draw), found
        return run_of_frames(available, count, self.stride or 1, draw if self.method == "clip" else None), found
