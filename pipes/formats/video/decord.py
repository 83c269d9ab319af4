"""The decord backend.

decord miscounts some clips, and repeats a frame where it fails to decode one. So PyAV counts the frames
and finds cut-off files first, and what decord would get wrong is refused.
"""

import io
import re
from itertools import islice, pairwise
from typing import Any

import numpy as np

from ...errors import SampleError
from ...extras import import_extra
from ...storage.local import LocalFile
from ..pixels import Fit, Pixels, fit_array
from .container import Clip
from .pyav import count_frames, first_turn
from .sampling import Pick, picked
from .timeline import Timeline


def read(clip: Clip, timeline: Timeline, pick: Pick, fit: Fit | None) -> list[Pixels]:
    decord = import_extra("decord", "decord", "backend='decord'")
    if clip.codec in ("av1", "vvc"):
        raise _refusal(f"it has no {clip.codec.upper()} decoder")
    count, turn = count_frames(clip, timeline), first_turn(clip)
    if turn.mirrors:
        raise _refusal("it is stored mirrored")
    indices, seeks = picked(pick, count), _can_seek(clip, timeline)
    shape = (*turn.size(clip.height, clip.width), 3)
    source = clip.file.path if isinstance(clip.file, LocalFile) else io.BytesIO(clip.file.read())
    found: dict[int, Pixels] = {}
    failures = decord.DECORDError, decord.DECORDLimitReachedError, RuntimeError, AssertionError, StopIteration
    reader = None
    try:
        # Any tolerance above 0 is a share of the frames; this one allows no repeat at all.
        reader = decord.VideoReader(source, num_threads=1, fault_tol=1e-6)
        if len(reader) < count or (timeline.whole and len(reader) > count):
            raise _refusal(f"it counts {len(reader)} frames, and there are {count}")
        place = 0
        for index in sorted(set(indices)):
            if seeks:
                frame = _array(reader.get_batch([index]))[0]
            else:
                for _ in range(place, index):
                    reader.next()
                frame, place = _array(reader.next()), index + 1
            if frame.shape != shape:
                raise _refusal(f"it gives frames shaped {frame.shape}, not {shape}")
            found[index] = fit_array(frame, fit)
    except failures as error:
        detail = re.sub(r"\[[\d:]{8}\] \S+:\d+: ", "", str(error)).strip().partition("\n")[0]
        error.__traceback__ = None  # its frames hold the reader
        raise _refusal(detail or "it ends early") from None
    finally:
        del reader  # ends its thread now: a child forked while it lives would wait for that thread for ever
    return [found[index] for index in indices]


def _can_seek(clip: Clip, timeline: Timeline) -> bool:
    """decord lands on the right frame only if the clip starts at time 0 and each GOP stands alone."""
    times, keys = timeline.times, timeline.keys
    if not timeline.exact or times[0] != 0:
        return False
    if any(min(times[key:end]) < times[key] for key, end in pairwise([*keys, len(times)])):
        return False
    packets = islice(clip.packets(), len(times))
    return clip.codec != "h264" or all(_is_idr(bytes(packet)) for packet in packets if packet.is_keyframe)


def _is_idr(packet: bytes) -> bool:
    """H.264 also calls it a keyframe when the picture only mends over the next frames (intra refresh)."""
    place = 0
    while place + 4 < len(packet):  # units of a 4-byte length, then a byte that holds the type
        if packet[place + 4] & 31 == 5:
            return True
        place += 4 + int.from_bytes(packet[place : place + 4], "big")
    return False


def _array(frames: Any) -> Pixels:
    """The program may have set decord's bridge to torch."""
    return np.asarray(frames.asnumpy() if hasattr(frames, "asnumpy") else frames)


def _refusal(reason: str) -> SampleError:
    return SampleError(f"decord cannot read this clip correctly ({reason}). Use the default, backend='av'.")
