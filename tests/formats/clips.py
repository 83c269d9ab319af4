"""Clips whose frames show their own number, written and read with PyAV alone."""

import importlib.util
import struct
from fractions import Fraction

import av
import numpy as np
import pytest

from latentpipes.storage import Storage

HEIGHT, WIDTH = 64, 128
needs_decord = pytest.mark.skipif(not importlib.util.find_spec("decord"), reason="decord is not installed")
both_backends = pytest.mark.parametrize("backend", ["av", pytest.param("decord", marks=needs_decord)])

X264 = "keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0"
X265 = "keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0:log-level=none:pools=none:frame-threads=1"


def opened(path):
    return Storage().open(str(path))


def numbered(count):
    """Eight stripes of bits, above a texture that moves, so that frames really depend on one another."""
    texture = np.random.default_rng(0).integers(60, 200, (8, 32, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    frames = np.empty((count, HEIGHT, WIDTH, 3), np.uint8)
    for index, frame in enumerate(frames):
        frame[:32] = (30 + 190 * (index >> np.arange(8) & 1)).repeat(16)[:, None]
        frame[32:] = np.roll(texture, index, axis=1)
    return frames


def numbers(frames):
    """Of frames [F, 3, H, W]."""
    height, width = frames.shape[2:]
    bits = np.asarray(frames)[:, 1, height // 4, width // 16 :: width // 8] > 128
    return (bits << np.arange(8)).sum(1).tolist()


def encode(
    path,
    frames=None,
    codec="libx264",
    options=None,
    *,
    times=None,
    layout="yuv420p",
    muxer=None,
    prepare=None,
):
    """`frames` are RGB arrays or ready frames, and `times` are in 24ths of a second."""
    frames = numbered(40) if frames is None else frames
    if options is None:
        options = {"x264-params": X264} if codec == "libx264" else {"g": "12"}
    with av.open(str(path), "w", container_options=muxer or {}) as container:
        stream = container.add_stream(codec, 24, options=dict(options))
        ready = [f if isinstance(f, av.VideoFrame) else av.VideoFrame.from_ndarray(f, "rgb24") for f in frames]
        stream.codec_context.height, stream.codec_context.width, stream.codec_context.pix_fmt = (
            ready[0].height,
            ready[0].width,
            layout,
        )
        stream.codec_context.thread_count = 1
        if prepare:
            prepare(stream)
        for index, frame in enumerate(ready):
            frame.pts, frame.time_base = times[index] if times else index, Fraction(1, 24)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def set_rotation(path, turns, mirrored=False):
    """Make an MP4 ask for quarter turns to the left, and then a flip. Older PyAV cannot write that."""
    cos, sin = [(1, 0), (0, 1), (-1, 0), (0, -1)][turns]
    flip = -1 if mirrored else 1
    data = bytearray(path.read_bytes())
    matrix = [value << 16 for value in (cos * flip, -sin, 0, sin * flip, cos)]
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, *matrix)
    path.write_bytes(data)
    return path


def remux(source, path, change):
    """Copy the packets that `change` returns for the list of all of them."""
    with av.open(str(source)) as reader, av.open(str(path), "w") as writer:
        add = getattr(writer, "add_stream_from_template", writer.add_stream)  # by PyAV's release
        stream = add(template=reader.streams.video[0])
        if stream.codec_context.is_encoder:  # PyAV 14.0 opens one, which would write a header of its own
            stream.codec_context.flags = 0
        for packet in change([packet for packet in reader.demux(video=0) if packet.size]):
            packet.stream = stream
            writer.mux(packet)
    return path
