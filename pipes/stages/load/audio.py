"""The `decode_audio` stage decodes the sound of a clip or an audio file."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from ...core.arguments import conform
from ...core.optional import skips_absent_files
from ...core.rng import Rng
from ...core.rows import Rows
from ...core.stage import Declaration, RowsStage
from ...errors import RecipeError, SampleError
from ...formats.video.timing import Span
from ...storage import File
from .frames import DecodeFrames
from .spans import Seconds, SpanStage, values_in

_SLACK = 0.1  # seconds; the sound of an ordinary clip ends up to a few packets before its picture
_SILENCE = 1e-4  # -80 dB, which is above the dither of 16 bits
_MAX_SAMPLES = 1 << 30
_REPORT_ITEMS = "has_audio", "start"


class _Decoded(NamedTuple):
    samples: torch.Tensor
    mask: torch.Tensor
    has_audio: bool
    start: float


@dataclass(frozen=True)
class DecodeAudio(SpanStage):
    """Decode the sound of a clip or an audio file, in sync with its picture, as float32 [channels, samples].

        pipe.decode_audio("path", to="audio", start="start", duration="duration", rate=16000)
        pipe.decode_audio("path", to="audio", start="random", duration=10, rate=44100, channels=2)

    Args:
        field: the field with the file's path or bytes
        rate: the samples in a second of the result, or a column of those, such as `sample_rate` from `probe`
        to: the field for the sound; by default `field`
        start, end, duration: as for `decode_frames`. With a duration or an end, there are exactly
            round(duration * rate) samples. `start="random"` draws a part of that duration from the whole sound.
        channels: 1 takes the mean of left and right, and 2 doubles a mono track or mixes surround sound down. None
            keeps the file's channels.
        missing: for a file or a part without sound, "error" to make it a bad sample, or "silence" to give zeros
        short: for sound that ends over 0.1 s too early, "error" to make it a bad sample, "pad" to fill up with zeros,
            "repeat" to loop it, or "keep" to give what there is
        mask: a field that is true where the file had a sample. With `short="pad"` it is `<to>_mask` by default.
        report: a field that says whether there was sound. With `missing="silence"` it is `has_<to>` by default.
            A mapping such as `{"began": "start", "heard": "has_audio"}` can also give the start that was drawn.

    Time zero is the first video frame or, without video, the first sample after the encoder's delay. Gaps and a late
    start are silence, as in a player. Full scale is 1, and lossy codecs can exceed it.
    """

    field: str
    rate: int | str
    _: KW_ONLY
    to: str | None = None
    start: Seconds = None
    end: Seconds = None
    duration: Seconds = None
    channels: int | None = 1
    missing: Literal["error", "silence"] = "error"
    short: Literal["error", "pad", "repeat", "keep"] = "error"
    mask: str | None = None
    report: str | Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        with suppress(RecipeError):  # "16000" is a number, not a column
            object.__setattr__(self, "rate", conform(self.rate, int, "rate"))
        self.require(isinstance(self.rate, str) or 100 <= self.rate <= 1 << 20, "rate is in hertz, such as 16000")
        self.require(self.channels is None or 0 < self.channels <= 64, "channels must be between 1 and 64")
        self.require(not self.draws_start() or self.duration is not None, "a random start needs a duration")
        has_shape = self.channels and (self.duration is not None or self.end is not None)
        self.require(self.missing == "error" or has_shape, "silence needs channels, and a duration or an end")
        self.require(set(self._reports().values()) <= set(_REPORT_ITEMS), f"it can report only {_REPORT_ITEMS}")

    def _reports(self) -> dict[str, str]:
        reports = {self.report: "has_audio"} if isinstance(self.report, str) else dict(self.report or {})
        needs_flag = self.missing == "silence" and "has_audio" not in reports.values()
        return reports | ({f"has_{self.to or 'audio'}": "has_audio"} if needs_flag else {})

    def _masks(self) -> list[str]:
        return [self.mask or f"{self.to or self.field}_mask"] if self.mask or self.short == "pad" else []

    def declare(self) -> Declaration:
        reads = [self.field, *self.span_columns(), *([self.rate] if isinstance(self.rate, str) else [])]
        return Declaration(reads, [self.to or self.field, *self._masks(), *self._reports()], loads=True)

    def noise_key(self) -> Sequence[str]:
        return [self.stage_name(), self.to or self.field]

    def is_random(self) -> bool:
        return self.draws_start()

    def draws_start(self) -> bool:
        return self.start == "random"

    def check_beside(self, stages: Sequence[RowsStage]) -> None:
        pictures = [stage for stage in stages if isinstance(stage, DecodeFrames) and stage.shares_file(self)]
        if pictures and not any(stage.starts() & self.starts() for stage in pictures):
            is_deliberate = all(stage.start is not None and not stage.draws_start() for stage in (self, *pictures))
            self.require(
                is_deliberate,
                f"it would start at another time than {pictures[0].describe()}. Give both the same start. If one of "
                "them draws its start, put it first with report={'began': 'start'}, and give the other start='began'",
            )

    @skips_absent_files
    def run(self, rows: Rows) -> None:
        rates = values_in(rows, self.rate, int, "a rate") if isinstance(self.rate, str) else [self.rate] * len(rows)
        jobs = list(zip(rows[self.field], self.spans(rows), rates, rows.rngs(), strict=True))
        results = rows.storage.each(partial(self._load, rows), jobs)
        rows[self.to or self.field] = [result.samples for result in results]
        for name, item in (dict.fromkeys(self._masks(), "mask") | self._reports()).items():
            rows[name] = [getattr(result, item) for result in results]

    def _load(self, rows: Rows, job: tuple[Any, Span, int, Rng]) -> _Decoded:
        source, span, rate, rng = job
        file = rows.open(self.field, source, whole=span.start is None)
        try:
            result = self._decode(file, span, rate, rng)
            if rows.check is not None and result.has_audio:
                _examine(file, result)
        except SampleError as error:
            error.file = error.file or file.path
            raise
        return result

    def _decode(self, file: File, span: Span, rate: int, rng: Rng) -> _Decoded:
        from ...formats.audio import open_sound  # here, so that pipes without sound never load FFmpeg

        first, wanted = round((span.start or 0) * rate), span.seconds and max(round(span.seconds * rate), 1)
        with open_sound(file) as sound:
            if sound and self.draws_start() and (info := sound.info()):
                first = rng.integers(max(math.floor(info.seconds * rate) - int(wanted or 0), 0) + 1)
            end = (first + wanted) / rate if wanted else math.inf
            pieces, goes_on = sound.read(first / rate, end, rate, self.channels) if sound else ([], False)
        pieces = [piece for piece in pieces if piece.end > first and piece.first < first + (wanted or math.inf)]
        if not pieces and self.missing == "error" and (sound is None or not wanted or self.short != "pad"):
            where = f" in the part from {first / rate:g} s" if sound else ""
            advice = "Filter such files out by `has_audio` after probe, or pass missing='silence'."
            raise SampleError(f"it has no sound{where}. {advice}", kind="audio")
        found = max((piece.end - first for piece in pieces), default=0)
        length = int(wanted or found)
        is_short = bool(pieces) and not goes_on and length - found > min(_SLACK * rate, length / 4)
        if is_short and self.short == "error":
            cause = f"its sound ends at {(first + found) / rate:.2f} s, and is needed up to {end:.2f} s."
            raise SampleError(f"{cause} Filter such files out after probe, or pass short='pad'.", kind="audio")
        if length > _MAX_SAMPLES:
            raise SampleError(f"{length / rate:g} s of sound are too many at once. Give a shorter duration.")
        channels = self.channels or (len(pieces[0].samples) if pieces else 1)
        samples, mask = np.zeros((channels, length), np.float32), np.zeros(length, bool)
        for piece in pieces:
            place = slice(max(piece.first - first, 0), min(piece.end - first, length))
            samples[:, place] = piece.samples[:, first - piece.first + place.start : first - piece.first + place.stop]
            mask[place] = True
        if is_short and self.short != "pad":
            order = np.arange(length) % found if self.short == "repeat" else np.arange(found)
            samples, mask = samples[:, order], mask[order]
        return _Decoded(torch.from_numpy(samples), torch.from_numpy(mask), bool(pieces), first / rate)


def _examine(file: File, result: _Decoded) -> None:
    """Raise for what `check` reports about sound that a loader would deliver."""
    from ...formats.audio import audio_info, picture_seconds

    info, picture = file.parsed(audio_info), file.parsed(picture_seconds)
    if info and picture and abs(info.seconds - picture) > max(0.5, picture / 10):
        cause = f"its sound lasts {info.seconds:.1f} s, and its picture {picture:.1f} s."
        raise SampleError(f"{cause} Check that they belong together, or leave the clip out.", kind="audio")
    if result.samples.abs().max() < _SILENCE:
        cause = f"its sound from {result.start:g} s on is silent."
        raise SampleError(f"{cause} Leave the sample out, unless the model should learn silence from it.", kind="audio")
