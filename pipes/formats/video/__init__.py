"""Reads frames from video files. Frames are numbered from 0 in display order."""

from collections.abc import Callable

import numpy as np
import torch

from ...errors import SampleError
from ...storage import File
from ..image import image_size
from ..pixels import WHITE, ResizeSpec, Rgb
from .animation import is_animated_webp, read_webp, webp_timing
from .sampling import FrameSelector
from .timing import Span, Timing, at_rate

_MAX_STEP_BACK = 2  # seconds by which a frame may be stored ahead of an earlier one


def read_frames(
    file: File,
    pick: FrameSelector,
    *,
    fit: ResizeSpec | None = None,
    start: float | None = None,
    max_seconds: float | None = None,
    backend: str = "av",
    square_pixels: bool = True,
    icc: bool = True,
    tone_map: bool = True,
    background: Rgb | None = WHITE,
    fps: float | None = None,
    on_size: Callable[[tuple[int, int]], object] = lambda size: None,
    on_timing: Callable[[Timing], object] = lambda timing: None,
) -> torch.Tensor:
    """Return upright RGB frames, uint8 [F, 3, H, W], resized by `fit` from the size that `video_info` gives.

    `pick` receives the number of frames within `max_seconds` of `start`, and returns the indices to read. It must be
    pure, because it is called again if decoding shows that the number was wrong. With `fps`, it counts frames at that
    rate. `on_timing` receives their times just before, and `on_size` the (height, width) that a player would show.
    """
    # Imported here, so that pipes without video never load FFmpeg.
    from . import decord, pyav
    from .container import open_clip
    from .display import Display
    from .timeline import Timeline, scan, scan_window, scanned_timing

    def selector(timing_of: Callable[[int], Timing], first: float = 0, is_whole: bool = True) -> FrameSelector:
        def timing_in_span(count: int) -> Timing:
            timing = timing_of(count)
            on_timing(timing := timing if start is None else timing.window(span, fps, first, is_whole))
            return timing

        return at_rate(pick, fps, timing_in_span)

    def scanned(timeline: Timeline, first: float = 0) -> FrameSelector:
        return selector(lambda count: scanned_timing(clip, timeline, count), first, timeline.whole)

    span = Span(start, max_seconds)
    if is_animated_webp(file):
        timing = webp_timing(file).before(max_seconds if start is None else None)
        on_size(image_size(file))
        return read_webp(file, selector(lambda _: timing), len(timing.starts), fit, icc, background)
    read = pyav.read if backend == "av" else decord.read
    seeks, frames = start is not None and backend == "av", None
    with open_clip(file, alpha=background is not None, keep=seeks) as clip:
        display = Display(clip, fit, square_pixels=square_pixels, icc=icc, tone_map=tone_map, background=background)
        if seeks and (found := scan_window(clip, start or 0, max_seconds)):
            frames = pyav.read_exact(clip, found[0], scanned(*found), display)
        if frames is None:
            clip.rewind()
            timeline = scan(clip, max_seconds and max_seconds + (start or 0))
            frames = read(clip, timeline, scanned(timeline), display)
    on_size(display.upright)
    return torch.from_numpy(display.stacked(frames))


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


def playing_timing(file: File) -> Timing:
    """Return the times of the frames as a read from a `start` sees them. It decodes nothing if it can avoid that."""
    from .container import open_clip
    from .timeline import indexed_timing, scan, scan_window, scanned_timing

    if not is_animated_webp(file):
        with open_clip(file) as clip:
            if timing := indexed_timing(clip):
                return timing
            if clip.format == "mpegts" and np.diff(scan(clip, None).times).min(initial=0) * clip.tick < -_MAX_STEP_BACK:
                raise SampleError(
                    "its timestamps start again, as they do in files that were joined, so a time does not name one "
                    "frame. Copy it into an MP4 with `ffmpeg -i FILE -c copy FILE.mp4`."
                )
            if found := scan_window(clip, 0, None):
                return scanned_timing(clip, found[0], len(found[0].shown))
    return video_timing(file)[0]
