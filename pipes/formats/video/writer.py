"""Encodes small clips for synthetic datasets."""

import gc
import os
from collections.abc import Mapping
from fractions import Fraction

import av
import numpy as np
from av.container import OutputContainer
from numpy.typing import NDArray

from .filters import Filters

_BT601, _LIMITED_RANGE = 6, 1  # FFmpeg's numbers; also what readers assume of an untagged clip


def write_clip(
    path: str | os.PathLike[str],
    frames: NDArray[np.uint8],
    *,
    fps: float = 24,
    codec: str = "libx264",
    options: Mapping[str, str] | None = None,
    sound: NDArray[np.float32] | None = None,
) -> None:
    """Encode RGB [F, H, W, 3] in the container that `path`'s extension names. `options` go to the encoder.

    `sound` is mono [1, N] and lasts as long as the frames.
    """
    _, height, width, _ = frames.shape
    layout = "yuv444p" if height % 2 or width % 2 else "yuv420p"  # 4:2:0 needs even sides
    filters, scale = Filters(), "scale=flags=bicubic+accurate_rnd:out_color_matrix=smpte170m:out_range=tv:threads=1"
    rate = Fraction(fps).limit_denominator(1001)
    with av.open(os.fspath(path), "w") as container:
        stream = container.add_stream(codec, rate, options=dict(options or {}))
        assert isinstance(stream, av.VideoStream)
        codec_context = stream.codec_context
        codec_context.height, codec_context.width, codec_context.pix_fmt = height, width, layout
        codec_context.colorspace, codec_context.color_range = _BT601, _LIMITED_RANGE
        codec_context.thread_count = 1  # the bytes would otherwise depend on the number of cores
        if sound is not None:
            _add_sound(container, sound, round(sound.shape[1] * fps / len(frames)))
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame = filters.apply(frame, scale, f"format={layout}")
            frame.pts, frame.time_base = index, 1 / rate
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    del container, stream
    if sound is not None and int(av.__version__.split(".")[0]) < 18:
        gc.collect()  # Older PyAV leaves the encoder's threads to the collector, and a forked worker would hang.


def _add_sound(container: OutputContainer, sound: NDArray[np.float32], rate: int) -> None:
    stream = container.add_stream("aac", rate)
    stream.codec_context.layout = "mono"
    frame = av.AudioFrame.from_ndarray(sound, "fltp", "mono")
    frame.sample_rate, frame.pts = rate, 0
    container.mux(stream.encode(frame) + stream.encode(None))
