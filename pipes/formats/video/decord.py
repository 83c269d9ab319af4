"""Decodes frames with decord.

decord miscounts some clips, and repeats a frame when it fails to decode one. So PyAV first counts the frames and
detects truncated files, and a clip that decord would read wrongly raises an error.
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
from .display import Display, Orientation
from .pyav import count_frames
from .sampling import FrameSelector, selected_indices
from .timeline import Timeline

_UNSUPPORTED_CODECS = {"libdav1d": "AV1", "libaom-av1": "AV1", "av1": "AV1", "vvc": "VVC"}  # by FFmpeg's decoder
_IDR, _SPS = 5, 7  # H.264 NAL unit types


def read(clip: Clip, timeline: Timeline, pick: FrameSelector, display: Display) -> list[Pixels]:
    decord = import_extra("decord", "decord", "backend='decord'")
    if clip.codec in _UNSUPPORTED_CODECS:
        raise _unsupported(f"it has no {_UNSUPPORTED_CODECS[clip.codec]} decoder")
    count, first = count_frames(clip, timeline), next(clip.frames())
    orientation = Orientation.of(first)
    if display.colour_space and display.colour_space.is_hdr:
        raise _unsupported("it is HDR", "tone_map=False")
    if display.colour_space or display.profile:
        raise _unsupported("its colours are not sRGB", "icc=False")
    if display.needs_background(first):
        raise _unsupported("it has an alpha channel", "background=None")
    if orientation.mirrors:
        raise _unsupported("it is stored mirrored")
    if _changes_shape(clip, timeline, display):
        raise _unsupported("its frames change shape mid-clip")
    fit, shown = display.plan(orientation)
    indices, can_seek = selected_indices(pick, count), _can_seek(clip, timeline)
    shape = (*orientation.size(clip.height, clip.width), 3)
    source = clip.file.path if isinstance(clip.file, LocalFile) else io.BytesIO(clip.file.read())
    frames_by_index: dict[int, Pixels] = {}
    failures = decord.DECORDError, decord.DECORDLimitReachedError, RuntimeError, AssertionError, StopIteration
    reader = None
    try:
        # Any tolerance above 0 is a share of the frames; this one allows no repeat at all.
        reader = decord.VideoReader(source, num_threads=1, fault_tol=1e-6)
        if len(reader) < count or (timeline.whole and len(reader) > count):
            raise _unsupported(f"it counts {len(reader)} frames, and there are {count}")
        next_index = 0
        for index in sorted(set(indices)):
            if can_seek:
                frame = _to_numpy(reader.get_batch([index]))[0]
            else:
                for _ in range(next_index, index):
                    reader.next()
                frame, next_index = _to_numpy(reader.next()), index + 1
            if frame.shape != shape:
                raise _unsupported(f"it gives frames shaped {frame.shape}, not {shape}")
            frames_by_index[index] = fit_array(frame, fit, shown)
    except failures as error:
        detail = re.sub(r"\[[\d:]{8}\] \S+:\d+: ", "", str(error)).strip().partition("\n")[0]
        error.__traceback__ = None  # its frames hold the reader
        raise _unsupported(detail or "it ends early") from None
    finally:
        del reader  # Stop its thread now. A child forked while it runs would wait for it forever.
    return [frames_by_index[index] for index in indices]


def _can_seek(clip: Clip, timeline: Timeline) -> bool:
    """Return whether decord seeks exactly, which needs a clip that starts at time 0 and has only closed GOPs."""
    times, keys = timeline.times, timeline.keys
    if not timeline.exact or times[0] != 0:
        return False
    if any(min(times[key:end]) < times[key] for key, end in pairwise([*keys, len(times)])):
        return False
    # H.264 also marks the start of an intra refresh as a keyframe, though the picture is complete only frames later.
    return clip.codec != "h264" or all(_IDR in _nal_types(bytes(packet)) for packet in _keyframes(clip, timeline))


def _changes_shape(clip: Clip, timeline: Timeline, display: Display) -> bool:
    """Return whether the frame shape changes at a keyframe. decord would stretch such frames to the first size."""
    for packet in islice(_keyframes(clip, timeline), 1, None):
        if clip.codec == "h264" and timeline.exact and _SPS not in _nal_types(bytes(packet)):
            continue  # only that unit sets a size
        clip.reset_decoder()
        if not all(map(display.has_clip_aspect, clip.decode(packet) + clip.decode(None))):
            return True
    return False


def _keyframes(clip: Clip, timeline: Timeline) -> Iterator[Any]:
    return (packet for packet in islice(clip.packets(), len(timeline.times)) if packet.is_keyframe)


def _nal_types(packet: bytes) -> Iterator[int]:
    """Yield the type of each NAL unit in an H.264 packet."""
    offset = 0
    while offset + 4 < len(packet):  # Each unit has a 4-byte length, then a byte that holds its type.
        yield packet[offset + 4] & 31
        offset += 4 + int.from_bytes(packet[offset : offset + 4], "big")


def _to_numpy(frames: Any) -> Pixels:
    """Convert decord's output to NumPy. It is a torch tensor if the program has set decord's bridge to torch."""
    return np.asarray(frames.asnumpy() if hasattr(frames, "asnumpy") else frames)


def _unsupported(reason: str, argument: str | None = None) -> SampleError:
    otherwise = f", or pass {argument} to take the stored colours" if argument else ""
    return SampleError(f"decord cannot read this clip correctly ({reason}). Use the default, backend='av'{otherwise}.")
