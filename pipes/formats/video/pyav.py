"""The PyAV backend.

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
from .sampling import Pick, picked
from .timeline import Timeline


def read(clip: Clip, timeline: Timeline, pick: Pick, display: Display) -> list[Pixels]:
    count = len(timeline.shown)
    if timeline.exact:
        packets = [timeline.shown[index] for index in picked(pick, count)]
        # A false keyframe looks like damage. Decoding from the start tells the two apart.
        with suppress(av.InvalidDataError, SampleError):
            found = _decode_needed(clip, timeline, set(packets), display)
            return [found[timeline.times[packet]] for packet in packets]
    try:
        guess = set(picked(pick, count))
    except SampleError:  # out of range, but the count is not final
        guess = set()
    found, count = _decode_all(clip, None if timeline.whole else count, guess, display)
    indices = picked(pick, count)
    if missing := set(indices) - found.keys():
        found |= _decode_all(clip, max(missing) + 1, missing, display)[0]
    return [found[index] for index in indices]


def count_frames(clip: Clip, timeline: Timeline) -> int:
    if timeline.exact:
        return len(timeline.shown)
    return sum(1 for _ in islice(clip.frames(), None if timeline.whole else len(timeline.shown)))


def _decode_needed(clip: Clip, timeline: Timeline, packets: set[int], display: Display) -> dict[int, Pixels]:
    """The frames of `packets`, by time, from their keyframes on and without frames that nothing needs."""
    wanted = {timeline.times[packet] for packet in packets}
    found: dict[int, Pixels] = {}
    source, skips, done = clip.packets(), _can_skip(clip), 0
    for run in timeline.runs(packets):
        for place, packet in enumerate(islice(source, run.start - done, run.stop - done), run.start):
            if place == run.start:
                clip.reset_decoder()
            if skips:
                clip.context.skip_frame = "DEFAULT" if place in packets else "NONREF"
            frames = clip.decode(packet)
            if place == run[-1]:
                frames += clip.decode(None)
            for frame in frames:
                if frame.pts is not None and frame.pts >= timeline.times[run.start]:
                    checked(frame)
                    if frame.pts in wanted:
                        found[frame.pts] = display.render(frame)
        done = run.stop
    if len(found) < len(wanted):
        raise damaged("a frame is missing")
    return found


def _decode_all(clip: Clip, limit: int | None, indices: set[int], display: Display) -> tuple[dict[int, Pixels], int]:
    """The frames at `indices`, and how many frames there are up to `limit`."""
    found, count = {}, 0
    for frame in islice(clip.frames(), limit):
        if count in indices:
            found[count] = display.render(frame)
        count += 1
    return found, count


def _can_skip(clip: Clip) -> bool:
    """Whether the frames that FFmpeg calls non-reference are truly needed by no other."""
    if clip.codec == "hevc":  # with several temporal layers, a higher one may refer to them
        header = clip.stream.codec_context.extradata or b""
        return len(header) > 21 and header[0] == 1 and header[21] >> 3 & 7 == 1
    return clip.codec in ("h264", "mpeg2video", "mpeg4")
