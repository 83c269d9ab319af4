"""The PyAV backend.

Everything runs on the calling thread. Workers already fill the cores, and a process that has started
FFmpeg's threads is not safe to fork.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import av
from av.video.codeccontext import VideoCodecContext
from av.video.reformatter import Interpolation, VideoReformatter

from ...errors import SampleError
from ..pixels import MAX_PIXELS, Fit, Pixels
from .container import Clip, damaged
from .sampling import Pick, picked
from .timeline import Timeline

# Without the last two, swscale halves the colour's resolution again and rounds towards dark.
_SCALING = Interpolation.BICUBIC | Interpolation.FULL_CHR_H_INT | Interpolation.ACCURATE_RND


class Turn(NamedTuple):
    """How to set a stored frame upright: swap its axes, then step through them by 1 or -1."""

    swap: bool = False
    down: int = 1
    across: int = 1

    @classmethod
    def of(cls, frame: av.VideoFrame) -> "Turn":
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return cls()
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))  # x' = ax + cy, y' = bx + dy
        swap = abs(b) > abs(a)
        down, across = (b, c) if swap else (d, a)
        return cls(swap, -1 if down < 0 else 1, -1 if across < 0 else 1)

    @property
    def mirrors(self) -> bool:
        return self.swap == (self.down == self.across)

    def size(self, height: int, width: int) -> tuple[int, int]:
        return (width, height) if self.swap else (height, width)

    def apply(self, pixels: Pixels) -> Pixels:
        return (pixels.swapaxes(0, 1) if self.swap else pixels)[:: self.down, :: self.across]


class _Converter:
    """Scales in the stored colour space, so that only the pixels of the result are converted to RGB."""

    def __init__(self, clip: Clip, fit: Fit | None) -> None:
        self._clip, self._fit = clip, fit
        self._reformatter = VideoReformatter()
        self._turn: Turn | None = None

    def __call__(self, frame: av.VideoFrame) -> Pixels:
        turn = self._turn = self._turn or Turn.of(frame)
        size = turn.size(self._clip.height, self._clip.width)
        size, rows, columns = self._fit.plan(*size) if self._fit else (size, slice(None), slice(None))
        height, width = turn.size(*size)
        rgb = self._reformatter.reformat(frame, width, height, "rgb24", interpolation=_SCALING, threads=1)
        return turn.apply(rgb.to_ndarray().astype("uint8", copy=False))[rows, columns]


def read(clip: Clip, timeline: Timeline, pick: Pick, fit: Fit | None) -> list[Pixels]:
    convert = _Converter(clip, fit)
    count = len(timeline.shown)
    if timeline.exact:
        packets = [timeline.shown[index] for index in picked(pick, count)]
        # A false keyframe looks like damage. Decoding from the start tells the two apart.
        with suppress(av.InvalidDataError, SampleError):
            found = _decode_needed(clip, timeline, set(packets), convert)
            return [found[timeline.times[packet]] for packet in packets]
    try:
        guess = set(picked(pick, count))
    except SampleError:  # out of range, but the count is not final
        guess = set()
    found, count = _decode_all(clip, None if timeline.whole else count, guess, convert)
    indices = picked(pick, count)
    if missing := set(indices) - found.keys():
        found |= _decode_all(clip, max(missing) + 1, missing, convert)[0]
    return [found[index] for index in indices]


def count_frames(clip: Clip, timeline: Timeline) -> int:
    if timeline.exact:
        return len(timeline.shown)
    return sum(1 for _ in islice(_frames(clip), None if timeline.whole else len(timeline.shown)))


def first_turn(clip: Clip) -> Turn:
    return Turn.of(next(_frames(clip)))


def _decode_needed(clip: Clip, timeline: Timeline, packets: set[int], convert: _Converter) -> dict[int, Pixels]:
    """The frames of `packets`, by time, from their keyframes on and without frames that nothing needs."""
    wanted = {timeline.times[packet] for packet in packets}
    found: dict[int, Pixels] = {}
    source, skips, done = clip.packets(), _can_skip(clip), 0
    for run in timeline.runs(packets):
        for place, packet in enumerate(islice(source, run.start - done, run.stop - done), run.start):
            if place == run.start:
                decoder = _decoder(clip)
            if skips:
                decoder.skip_frame = "DEFAULT" if place in packets else "NONREF"
            frames = decoder.decode(packet)
            if place == run[-1]:
                frames += decoder.decode(None)  # what it holds back for reordering
            for frame in frames:
                if frame.pts is not None and frame.pts >= timeline.times[run.start]:
                    _check(frame)
                    if frame.pts in wanted:
                        found[frame.pts] = convert(frame)
        done = run.stop
    if len(found) < len(wanted):
        raise damaged("a frame is missing")
    return found


def _decode_all(clip: Clip, limit: int | None, indices: set[int], convert: _Converter) -> tuple[dict[int, Pixels], int]:
    """The frames at `indices`, and how many frames there are up to `limit`."""
    found, count = {}, 0
    for frame in islice(_frames(clip), limit):
        if count in indices:
            found[count] = convert(frame)
        count += 1
    return found, count


def _frames(clip: Clip) -> Iterator[av.VideoFrame]:
    """Every frame, and at least one."""
    decoder, empty = None, True
    for packet in clip.packets():
        decoder = decoder or _decoder(clip)
        for frame in decoder.decode(packet):
            empty = False
            yield _check(frame)
    rest = decoder.decode(None) if decoder else []
    if empty and not rest:
        raise damaged("no frame can be decoded")
    yield from map(_check, rest)


def _decoder(clip: Clip) -> VideoCodecContext:
    """The stream's decoder, reset. Ask once a pass has begun, since that may open the file again."""
    decoder = clip.stream.codec_context
    if decoder.is_open:
        decoder.flush_buffers()
        decoder.skip_frame = "DEFAULT"
    else:
        decoder.thread_count = 1
        decoder.options = {"max_pixels": str(MAX_PIXELS)}
        if clip.codec == "hevc":  # passes over a bad slice without marking the frame, unless told not to
            decoder.options["err_detect"] = "explode"
    return decoder


def _can_skip(clip: Clip) -> bool:
    """Whether the frames that FFmpeg calls non-reference are truly needed by no other."""
    if clip.codec == "hevc":  # with several temporal layers, a higher one may refer to them
        header = clip.stream.codec_context.extradata or b""
        return len(header) > 21 and header[0] == 1 and header[21] >> 3 & 7 == 1
    return clip.codec in ("h264", "mpeg2video", "mpeg4")


def _check(frame: av.VideoFrame) -> av.VideoFrame:
    if frame.is_corrupt:
        raise damaged("a frame has errors")
    return frame
