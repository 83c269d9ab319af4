"""Encoding small clips, for synthetic datasets."""

import os
from collections.abc import Mapping
from fractions import Fraction

import av
import numpy as np
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter
from numpy.typing import NDArray

from ...errors import RecipeError

_BT601, _LIMITED_RANGE = 6, 1  # FFmpeg's numbers; also what readers assume of an untagged clip


def write_clip(
    path: str | os.PathLike[str],
    frames: NDArray[np.uint8],
    *,
    fps: float = 24,
    codec: str = "libx264",
    options: Mapping[str, str] | None = None,
) -> None:
    """Encode RGB [F, H, W, 3] into the container that `path`'s ending names. `options` go to the encoder."""
    if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[3] != 3 or not frames.size:
        raise RecipeError(f"frames must be uint8 [F, H, W, 3], not {frames.dtype} {list(frames.shape)}.")
    _, height, width, _ = frames.shape
    layout = "yuv444p" if height % 2 or width % 2 else "yuv420p"  # 4:2:0 needs even sides
    reformatter, rounding = VideoReformatter(), Interpolation.BICUBIC | Interpolation.ACCURATE_RND
    with av.open(os.fspath(path), "w") as container:
        stream = container.add_stream(codec, Fraction(fps).limit_denominator(1001), dict(options or {}))
        if not isinstance(stream, av.VideoStream):
            raise RecipeError(f"{codec!r} is not a video encoder. Use one such as 'libx264'.")
        codec_context = stream.codec_context
        codec_context.height, codec_context.width, codec_context.pix_fmt = height, width, layout
        codec_context.colorspace, codec_context.color_range = _BT601, _LIMITED_RANGE
        codec_context.thread_count = 1  # the bytes would otherwise depend on the number of cores
        for index, pixels in enumerate(frames):
            frame = reformatter.reformat(
                av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24"),
                format=layout,
                dst_colorspace=Colorspace.ITU601,
                dst_color_range="MPEG",
                interpolation=rounding,
                threads=1,
            )
            frame.pts = index
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
