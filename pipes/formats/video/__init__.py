"""Frames from video files. A frame's number is its place in the order of display, from 0."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from ...errors import RecipeError
from ...messages import suggest
from ...storage import File
from ..image import image_size
from ..pixels import WHITE, ResizeSpec, Rgb
from .animation import is_animated_webp, read_webp, webp_timing
from .sampling import METHODS, Pick, frame_indices
from .timing import Timing, at_rate

__all__ = ["BACKENDS", "METHODS", "frame_indices", "read_frames", "video_info", "video_timing"]

BACKENDS = ("av", "decord")


def read_frames(
    file: File,
    pick: Pick,
    *,
    fit: ResizeSpec | None = None,
    max_seconds: float | None = None,
    backend: str = "av",
    square_pixels: bool = True,
    icc: bool = True,
    tone_map: bool = True,
    background: Rgb | None = WHITE,
    fps: float | None = None,
    on_size: Callable[[tuple[int, int]], object] = lambda size: None,
) -> torch.Tensor:
    """Upright RGB, uint8 [F, 3, H, W], of the size that `fit` picks for what `video_info` gives.

    `pick` gets the number of frames that start within `max_seconds` of the first one, and returns the
    indices to read. It must be pure: it is called again if decoding shows that the number was wrong. With `fps`, both
    count frames at that rate. `on_size` gets the (height, width) that a player shows the clip at.
    """
    # Imported here, so that pipes without video never load FFmpeg.
    from . import decord, pyav
    from .container import open_clip
    from .display import Display
    from .timeline import scan, scanned_timing

    if backend not in BACKENDS:
        raise RecipeError(f"{backend!r} is not a video backend. {suggest(backend, BACKENDS)}")
    if max_seconds is not None and not max_seconds > 0:
        raise RecipeError(f"max_seconds must be above 0, not {max_seconds}.")
    if is_animated_webp(file):
        timing = webp_timing(file).before(max_seconds)
        on_size(image_size(file))
        return read_webp(file, at_rate(pick, fps, lambda _: timing), len(timing.starts), fit, icc, background)
    read = pyav.read if backend == "av" else decord.read
    with open_clip(file, alpha=background is not None) as clip:
        timeline = scan(clip, max_seconds)
        display = Display(clip, fit, square_pixels=square_pixels, icc=icc, tone_map=tone_map, background=background)
        frames = read(clip, timeline, at_rate(pick, fps, partial(scanned_timing, clip, timeline)), display)
    on_size(display.upright)
    pixels = np.stack(frames, out=np.empty((len(frames), *frames[0].shape), np.uint8))
    return torch.from_numpy(pixels).permute(0, 3, 1, 2)


def video_info(file: File, *, square_pixels: bool = True) -> tuple[int, int, int]:
    """(frames, height, width) as `read_frames` sees them."""
    timing, size = video_timing(file, square_pixels=square_pixels)
    return len(timing.starts), *size


def video_timing(file: File, *, square_pixels: bool = True) -> tuple[Timing, tuple[int, int]]:
    """The times of the frames, and their (height, width).

    The first frame is decoded, because PyAV tells a clip's rotation nowhere else.
    """
    from .container import open_clip
    from .display import Turn, clip_size
    from .pyav import count_frames
    from .timeline import indexed_timing, scan, scanned_timing

    if is_animated_webp(file):
        return webp_timing(file), image_size(file)
    with open_clip(file) as clip:
        timing = indexed_timing(clip)
        if timing is None:
            timeline = scan(clip, None)
            timing = scanned_timing(clip, timeline, count_frames(clip, timeline))
        return timing, Turn.of(next(clip.frames())).size(*clip_size(clip, square_pixels))
