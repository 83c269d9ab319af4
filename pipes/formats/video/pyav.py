"""Decodes frames with PyAV.

Everything runs on the calling thread. Workers already fill the cores, and a process that has started
FFmpeg's threads is not safe to fork.
"""

from contextlib import suppress
from itertools import islice

import av

from ...errors import SampleError
from ..pixels import Pixels
from .container import Clip, Pause, checked
from .display import Display
from .media import DamageError
from .sampling import FrameSelector, selected_indices
from .timeline import Timeline, may_be_misstamped

_B_FRAME = 3  # FFmpeg's number for the picture type


def read_exact(clip: Clip, timeline: Timeline, pick: FrameSelector, display: Display) -> list[Pixels] | None:
    """Decode only what the frames need, or return None if that fails.

    A packet wrongly marked as a keyframe fails like damage does. Decoding from the start distinguishes them.
    """
    packets = [timeline.shown[index] for index in selected_indices(pick, len(timeline.shown))]
    display.reserve(len(set(packets)))
    with suppress(av.InvalidDataError, SampleError):
        decoded = _decode_needed(clip, timeline, set(packets), display)
        return [decoded[timeline.times[packet]] for packet in packets]
    return None


def read(clip: Clip, timeline: Timeline, pick: FrameSelector, display: Display) -> list[Pixels]:
    if timeline.exact and (frames := read_exact(clip, timeline, pick, display)):
        return frames
    count = len(timeline.shown)
    try:
        guess = set(selected_indices(pick, count))
    except SampleError:  # out of range, but the count is not final
        guess = set()
    decoded, count = _decode_all(clip, None if timeline.whole else count, guess, display)
    indices = selected_indices(pick, count)
    if missing := set(indices) - decoded.keys():
        decoded |= _decode_all(clip, max(missing) + 1, missing, display)[0]
    return [decoded[index] for index in indices]


def count_frames(clip: Clip, timeline: Timeline) -> int:
    if timeline.exact:
        return len(timeline.shown)
    return sum(1 for _ in islice(clip.frames(), None if timeline.whole else len(timeline.shown)))


def _decode_needed(clip: Clip, timeline: Timeline, packets: set[int], display: Display) -> dict[int, Pixels]:
    """Return the frames of `packets` by timestamp. Decode from their keyframes, and skip frames that nothing needs.

    After a seek it leaves the decoder paused instead of flushed, and goes on from such a pause if it can.
    """
    times, is_suspect = timeline.times, may_be_misstamped(clip, timeline.times)
    can_skip = _can_skip(clip) and not is_suspect
    wanted = {times[packet] for packet in packets}
    needed = {index for run in timeline.runs(packets) for index in run}
    decoded: dict[int, Pixels] = {}
    later: list[av.VideoFrame] = []
    last, end, earliest, fed = max(needed), max(wanted), times[min(needed)], None

    def take(frames: list[av.VideoFrame]) -> None:
        for frame in frames:
            if is_suspect and frame.pict_type == _B_FRAME:
                raise DamageError("its timestamps are not in the order of display")
            if frame.pts is not None and earliest <= frame.pts <= end:
                checked(frame)
                if frame.pts in wanted:
                    decoded[frame.pts] = display.render(frame)
            if frame.pts is not None and frame.pts >= end:
                later.append(frame)

    for index, packet in enumerate(islice(clip.packets(), last + 1 if clip.origin is None else len(times))):
        if (pause := clip.pause) and pause.time <= min(wanted) and pause.packet in times:
            clip.pause, fed = None, times.index(pause.packet)
            take(pause.frames)
        if (fed is not None and index <= fed) or (index < last and index not in needed):
            continue
        if fed is not None and len(decoded) == len(wanted) and clip.origin is not None:
            clip.pause = Pause(times[fed], end, later)
            return decoded
        if fed != index - 1:
            take([] if fed is None else clip.decode(None))
            clip.reset_decoder()
            earliest = times[index]
        if can_skip:
            clip.context.skip_frame = "NONREF" if index not in packets and times[index] < end else "DEFAULT"
        take(clip.decode(packet))
        fed = index
    take(clip.decode(None))
    if len(decoded) < len(wanted):
        raise DamageError("a frame is missing")
    return decoded


def _decode_all(clip: Clip, limit: int | None, indices: set[int], display: Display) -> tuple[dict[int, Pixels], int]:
    """Decode up to `limit` frames from the start. Return those at `indices`, and the number decoded."""
    decoded, count = {}, 0
    for frame in islice(clip.frames(), limit):
        if count in indices:
            decoded[count] = display.render(frame)
        count += 1
    return decoded, count


def _can_skip(clip: Clip) -> bool:
    """Return whether it is safe to skip the frames that FFmpeg calls non-reference."""
    if clip.codec == "hevc":  # with several temporal layers, a higher one may refer to them
        header = clip.stream.codec_context.extradata or b""
        return len(header) > 21 and header[0] == 1 and header[21] >> 3 & 7 == 1
    return clip.codec in ("h264", "mpeg2video", "mpeg4")
