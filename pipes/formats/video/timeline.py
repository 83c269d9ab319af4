"""Finds, without decoding, how many frames a clip has and which packets each frame needs."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from .container import Clip, damaged
from .timing import Timing

_MAX_REORDER = 32  # packets; twice as far as H.264 and HEVC may move a frame
_TIMED_FORMATS = ("mov", "matroska", "mpegts", "flv", "ivf", "nut")  # these store times of display


@dataclass(frozen=True)
class Timeline:
    """The order and times of a clip's packets."""

    times: list[int]  # of each packet, in the order of decoding
    keys: list[int]  # the packets that decoding can start from
    shown: list[int]  # the packet of each frame, in the order of display
    whole: bool  # `shown` runs to the clip's end
    exact: bool  # Each packet is known to be one frame. Otherwise only decoding can number the frames.

    def runs(self, packets: Iterable[int]) -> list[range]:
        """Return the ranges of packets to decode to get these packets' frames. Each starts at a keyframe."""
        runs: list[range] = []
        for packet in sorted(packets):
            key = bisect_right(self.keys, packet) - 1
            while key and self.times[self.keys[key]] > self.times[packet]:
                key -= 1  # in an open GOP, a frame shown before its keyframe needs the group before
            start = self.keys[key]
            while runs and start < runs[-1].stop:
                start = min(start, runs.pop().start)
            runs.append(range(start, packet + 1))
        return runs


def scan(clip: Clip, max_seconds: float | None, max_packets: int | None = None) -> Timeline:
    """Build a timeline from the packets, because the frame count in a header is often missing or wrong."""
    tick = float(clip.stream.time_base or 1)
    step = max(round(1 / (tick * (clip.rate or 25))), 1)
    span = float("inf") if max_seconds is None else max(max_seconds / tick - 1e-6, 1e-6)
    times: list[int] = []
    keys: list[int] = []
    shown: list[int] = []
    timed, late = clip.format in _TIMED_FORMATS, 0
    for index, packet in enumerate(islice(clip.packets(), max_packets)):
        timed = timed and packet.pts is not None
        time = packet.pts if timed else packet.dts
        if time is None:
            time = times[-1] + step if times else 0
        times.append(time)
        if packet.is_keyframe:
            keys.append(index)
        if not packet.is_discard:  # trimmed by an edit list, and there only for other frames to refer to
            shown.append(index)
            late = late + 1 if time - times[shown[0]] >= span else 0
            if late > _MAX_REORDER:
                break
    if not shown:
        raise damaged("it has no frames")
    shown.sort(key=times.__getitem__)
    start = times[shown[0]]
    within = [index for index in shown if times[index] - start < span]
    exact = timed and keys[:1] == [0] and start >= times[0] and _one_frame_per_packet(clip, times)
    return Timeline(times, keys, within, len(within) == len(shown), exact)


def _one_frame_per_packet(clip: Clip, times: list[int]) -> bool:
    context = clip.stream.codec_context
    return not (
        len(set(times)) < len(times)
        or clip.codec == "vp8"  # has packets that show nothing
        or (context.has_b_frames and times == sorted(times))  # may be stamped in the order of decoding
        or (clip.format == "mpegts" and _interlaced(clip))  # may have one packet per field
    )


def _interlaced(clip: Clip) -> bool:
    if hasattr(clip.context, "field_order"):  # newer PyAV knows without decoding
        return clip.context.field_order > 1
    return bool(next(clip.frames()).interlaced_frame)


def scanned_timing(clip: Clip, timeline: Timeline, count: int) -> Timing:
    """Return the timing of `count` frames from the timestamps of the packets."""
    tick = float(clip.stream.time_base or 1)
    return Timing.of([timeline.times[packet] * tick for packet in timeline.shown], count, clip.rate)


def indexed_timing(clip: Clip) -> Timing | None:
    """Return the timing from an MP4's sample table, or None unless the table is complete and nothing is trimmed."""
    times = clip.track.times() if clip.track else None
    if times is None or len(times) != clip.stream.frames or len(times) <= _MAX_REORDER:
        return None
    return Timing.of(times, len(times), clip.rate) if scan(clip, None, _MAX_REORDER).exact else None
