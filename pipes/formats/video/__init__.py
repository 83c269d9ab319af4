"""Reads frames from video files. Frames are numbered from 0 in display order."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from ...storage import File
from ..image import image_size
from ..pixels import WHITE, ResizeSpec, Rgb
from .animation import is_animated_webp, read_webp, webp_timing
from .sampling import FrameSelector
from .timing import Timing, at_rate


def read_frames(
    file: File,
    pick: FrameSelector,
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
    """Return upright RGB frames, uint8 [F, 3, H, W], resized by `fit` from the size that `video_info` gives.

    `pick` receives the number of frames that start within `max_seconds` of the first one, and returns the indices to
    read. It must be pure, because it is called again if decoding shows that the number was wrong. With `fps`, it
    counts frames at that rate. `on_size` receives the (height, width) at which a player would show the clip.
    """
    # Imported here, so that pipes without video never load FFmpeg.
    from . import decord, pyav
    from .container import open_clip
    from .display import Display
    from .timeline import scan, scanned_timing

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
    """Return the (frames, height, width) that `read_frames` sees."""
    timing, size = video_timing(file, square_pixels=square_pixels)
    return len(timing.starts), *size


def video_timing(file: File, *, square_pixels: bool = True) -> tuple[Timing, tuple[int, int]]:
    """Return the times of the frames, and their (height, width).

    The first frame is decoded, because PyAV reports a clip's rotation only on frames.
    """
    from .container import open_clip
    from .display import Orientation, clip_size
    from .pyav import count_frames
    from .timeline import indexed_timing, scan, scanned_timing

    if is_animated_webp(file):
        return webp_timing(file), image_size(file)
    with open_clip(file) as clip:
        timing = indexed_timing(clip)
        if timing is None:
            timeline = scan(clip, None)
            timing = scanned_timing(clip, timeline, count_frames(clip, timeline))
        return timing, Orientation.of(next(clip.frames())).size(*clip_size(clip, square_pixels))
