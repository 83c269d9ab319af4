"""The decord backend.

decord miscounts some clips, and repeats a frame where it fails to decode one. So PyAV counts the frames
and finds cut-off files first, and what decord would get wrong is refused.
"""

import io
import re
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Any

import numpy as np

from ...errors import SampleError
from ...extras import import_extra
from ...storage.local import LocalFile
from ..pixels import Pixels, fit_array
from .container import Clip
from .display import Display, Turn
from .pyav import count_frames
from .sampling import Pick, picked
from .timeline import Timeline

_UNKNOWN = {"libdav1d": "AV1", "libaom-av1": "AV1", "av1": "AV1", "vvc": "VVC"}  # by FFmpeg's decoder
_IDR, _SPS = 5, 7  # kinds of H.264 unit


def read(clip: Clip, timeline: Timeline, pick: Pick, display: Display) -> list[Pixels]:
    decord = import_extra("decord", "decord", "backend='decord'")
    if clip.codec in _UNKNOWN:
        raise _refusal(f"it has no {_UNKNOWN[clip.codec]} decoder")
    count, first = count_frames(clip, timeline), next(clip.frames())
    turn = Turn.of(first)
    if display.colour_space and display.colour_space.is_hdr:
        raise _refusal("it is HDR", "tone_map=False")
    if display.colour_space or display.profile:
        raise _refusal("its colours are not sRGB", "icc=False")
    if display.needs_background(first):
        raise _refusal("it has an alpha channel", "background=None")
    if turn.mirrors:
        raise _refusal("it is stored mirrored")
    if _changes_shape(clip, timeline, display):
        raise _refusal("its frames change shape on the way")
    fit, shown = display.plan(turn)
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
            found[index] = fit_array(frame, fit, shown)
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
    # H.264 also calls it a keyframe when the picture only mends over the next frames (intra refresh).
    return clip.codec != "h264" or all(_IDR in _units(bytes(packet)) for packet in _keyframes(clip, timeline))


def _changes_shape(clip: Clip, timeline: Timeline, display: Display) -> bool:
    """decord would stretch every frame to the first one's size. A new size starts at a keyframe."""
    for packet in islice(_keyframes(clip, timeline), 1, None):
        if clip.codec == "h264" and timeline.exact and _SPS not in _units(bytes(packet)):
            continue  # only that unit sets a size
        clip.reset_decoder()
        if not all(map(display.fills, clip.decode(packet) + clip.decode(None))):
            return True
    return False


def _keyframes(clip: Clip, timeline: Timeline) -> Iterator[Any]:
    return (packet for packet in islice(clip.packets(), len(timeline.times)) if packet.is_keyframe)


def _units(packet: bytes) -> Iterator[int]:
    place = 0
    while place + 4 < len(packet):  # units of a 4-byte length, then a byte that holds the type
        yield packet[place + 4] & 31
        place += 4 + int.from_bytes(packet[place : place + 4], "big")


def _array(frames: Any) -> Pixels:
    """The program may have set decord's bridge to torch."""
    return np.asarray(frames.asnumpy() if hasattr(frames, "asnumpy") else frames)


def _refusal(reason: str, argument: str | None = None) -> SampleError:
    otherwise = f", or pass {argument} to take the stored colours" if argument else ""
    return SampleError(f"decord cannot read this clip correctly ({reason}). Use the default, backend='av'{otherwise}.")
