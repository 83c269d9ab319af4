"""Finds, without decoding, how many frames a clip has and which packets each frame needs."""

from bisect import bisect_right
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from .container import Clip
from .media import TIMED_FORMATS, DamageError, Packet
from .timing import Timing

_MAX_REORDER = 32  # packets; twice as far as H.264 and HEVC may move a frame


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
    step = max(round(1 / (clip.tick * (clip.rate or 25))), 1)
    span = float("inf") if max_seconds is None else max(max_seconds / clip.tick - 1e-6, 1e-6)
    times: list[int] = []
    keys: list[int] = []
    shown: list[int] = []
    timed, late = clip.format in TIMED_FORMATS, 0
    for index, packet in enumerate(islice(clip.packets(), max_packets)):
        timed = timed and packet.pts is not None
        time = packet.pts if timed else packet.dts
        if time is None:
            time = times[-1] + step if times else 0
        times.append(time)
        if packet.is_keyframe:
            keys.append(index)
        # A packet that an edit list has trimmed is there only for other frames to refer to.
        if not packet.is_discard and (clip.origin is None or _is_shown_after_seek(clip, packet, time)):
            shown.append(index)
            late = late + 1 if time - times[shown[0]] >= span else 0
            if late > _MAX_REORDER:
                break
    if not shown:
        raise DamageError("it has no frames")
    shown.sort(key=times.__getitem__)
    start = times[shown[0]]
    within = [index for index in shown if times[index] - start < span]
    exact = timed and keys[:1] == [0] and start >= times[0] and _one_frame_per_packet(clip, times)
    return Timeline(times, keys, within, len(within) == len(shown), exact)


def _is_shown_after_seek(clip: Clip, packet: Packet, time: int) -> bool:
    """Return False for a frame of an open GOP that comes before its keyframe, and for a hidden frame of VP8."""
    return time >= (clip.origin or 0) and (clip.codec != "vp8" or bool(memoryview(packet)[0] & 0x10))


def first_time(clip: Clip) -> int:
    """Return the timestamp of the first frame that a player shows, which is time zero for picture and sound."""
    if clip.zero is None:
        timeline = scan(clip, 0)
        first = timeline.times[timeline.shown[0]]
        if clip.format not in TIMED_FORMATS:
            first = clip.stream.start_time or 0
        elif (
            timeline.keys[:1] != [0] or first < timeline.times[0]
        ):  # its first packets may refer to frames that were cut off
            first = next(clip.frames()).pts or 0
        clip.zero = first
    return clip.zero


def scan_window(clip: Clip, start: float, seconds: float | None) -> tuple[Timeline, float] | None:
    """Seek to `start`, and return the timeline from there with the time of its first frame, which is no later.

    Return None if only a pass from the start of the file can find the frames.
    """
    if clip.format not in TIMED_FORMATS:
        return None
    zero = first_time(clip)
    if not clip.seek(zero + int(start / clip.tick + 1e-6)):
        return None
    with suppress(DamageError):  # an edit list may hide all packets from here on
        timeline = scan(clip, seconds and start + seconds - ((clip.origin or 0) - zero) * clip.tick)
        first = (timeline.times[timeline.shown[0]] - zero) * clip.tick
        if timeline.exact and first <= start + 1e-6:
            return timeline, first
    return None


def _one_frame_per_packet(clip: Clip, times: list[int]) -> bool:
    return not (
        len(set(times)) < len(times)
        or (clip.codec == "vp8" and clip.origin is None)  # has packets that show nothing
        or (may_be_misstamped(clip, times) and clip.origin is None)  # after a seek, decoding checks this
        or (clip.format == "mpegts" and _interlaced(clip))  # may have one packet per field
    )


def may_be_misstamped(clip: Clip, times: list[int]) -> bool:
    """Return whether the packets may be stamped in the order of decoding, as they are if any is a B-frame."""
    return bool(clip.stream.codec_context.has_b_frames) and times == sorted(times)


def _interlaced(clip: Clip) -> bool:
    if hasattr(clip.context, "field_order"):  # newer PyAV knows without decoding
        return clip.context.field_order > 1
    return bool(next(clip.frames()).interlaced_frame)


def scanned_timing(clip: Clip, timeline: Timeline, count: int) -> Timing:
    """Return the timing of `count` frames from the timestamps of the packets."""
    return Timing.of([timeline.times[packet] * clip.tick for packet in timeline.shown], count, clip.rate)


def indexed_timing(clip: Clip) -> Timing | None:
    """Return the timing from an MP4's sample table, or None unless the table is complete and nothing is trimmed."""
    times = clip.media.track.times() if clip.media.track else None
    if times is None or len(times) != clip.stream.frames or len(times) <= _MAX_REORDER:
        return None
    return Timing.of(times, len(times), clip.rate) if scan(clip, None, _MAX_REORDER).exact else None
