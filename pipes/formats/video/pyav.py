"""Decodes frames with PyAV.

Everything runs on the calling thread. Workers already fill the cores, and a process that has started
FFmpeg's threads is not safe to fork.
"""

from contextlib import suppress
from itertools import islice

import av

from ...errors import SampleError
from ..pixels import Pixels
from .container import Clip, checked, damaged
from .display import Display
from .sampling import FrameSelector, selected_indices
from .timeline import Timeline


def read(clip: Clip, timeline: Timeline, pick: FrameSelector, display: Display) -> list[Pixels]:
    count = len(timeline.shown)
    if timeline.exact:
        packets = [timeline.shown[index] for index in selected_indices(pick, count)]
        # A packet wrongly marked as a keyframe fails like damage does. Decoding from the start distinguishes them.
        with suppress(av.InvalidDataError, SampleError):
            decoded = _decode_needed(clip, timeline, set(packets), display)
            return [decoded[timeline.times[packet]] for packet in packets]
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
    """Return the frames of `packets` by timestamp. Decode from their keyframes, and skip frames that nothing needs."""
    wanted = {timeline.times[packet] for packet in packets}
    decoded: dict[int, Pixels] = {}
    source, can_skip, done = clip.packets(), _can_skip(clip), 0
    for run in timeline.runs(packets):
        for index, packet in enumerate(islice(source, run.start - done, run.stop - done), run.start):
            if index == run.start:
                clip.reset_decoder()
            if can_skip:
                clip.context.skip_frame = "DEFAULT" if index in packets else "NONREF"
            frames = clip.decode(packet)
            if index == run[-1]:
                frames += clip.decode(None)
            for frame in frames:
                if frame.pts is not None and frame.pts >= timeline.times[run.start]:
                    checked(frame)
                    if frame.pts in wanted:
                        decoded[frame.pts] = display.render(frame)
        done = run.stop
    if len(decoded) < len(wanted):
        raise damaged("a frame is missing")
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
