"""Frames are what a player shows: in proportion, without stripes, and in the right colours."""

from fractions import Fraction

import av
import numpy as np
import pytest
import torch

from latentpipes.errors import SampleError
from latentpipes.formats.pixels import ResizeSpec, resize
from latentpipes.formats.video import read_frames, video_info
from latentpipes.formats.video.filters import Scaler

from .clips import both_backends, encode, needs_decord, opened, remux, set_rotation

pytestmark = pytest.mark.filterwarnings("error::latentpipes.errors.PipeWarning")
COVER = ResizeSpec(((48, 48),), True)


def discs(path, height, width, pixel_aspect=1, codec="libx264", first=0):
    """Eight frames that a player shows as a white disc on grey, half as wide as the shorter side."""
    y, x = np.mgrid[:height, :width]
    distance = np.hypot((x - width / 2 + 0.5) * float(pixel_aspect), y - height / 2 + 0.5)
    grey = np.where(distance < min(height, width * pixel_aspect) / 4, 255, 60).astype(np.uint8)

    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(pixel_aspect)

    options = {"x264-params": "bframes=2:b-adapt=0:repeat-headers=1"} if codec == "libx264" else None
    return encode(path, [np.dstack([grey] * 3)] * 8, codec, options, times=range(first, first + 8), prepare=prepare)


def assert_discs(frames, diameters):
    white = frames[:, 0] > 157
    sizes = torch.stack([white.any(2).sum(1), white.any(1).sum(1)], 1)
    assert (sizes - torch.tensor(diameters).reshape(-1, 1)).abs().max() <= 2, sizes


def joined(path, *parts):
    packets, readers = [], [av.open(str(part)) for part in parts]
    for reader in readers:
        packets += [packet for packet in reader.demux(video=0) if packet.size]
    return remux(parts[0], path, lambda _: packets)


@both_backends
@pytest.mark.parametrize("turns", [0, 1])
@pytest.mark.parametrize("width, pixel_aspect", [(64, 2), (192, Fraction(2, 3))])
def test_pixels_that_are_not_square(tmp_path, width, pixel_aspect, turns, backend):
    file = opened(set_rotation(discs(tmp_path / "a.mp4", 64, width, pixel_aspect), turns))
    stored, shown = ((side, 64) if turns else (64, side) for side in (width, 128))
    assert video_info(file, square_pixels=False) == (8, *stored) and video_info(file) == (8, *shown)
    assert_discs(read_frames(file, range, fit=COVER, backend=backend), 24)
    frames = read_frames(file, range, backend=backend)
    assert frames.shape[2:] == shown
    assert_discs(frames, 32)
    assert read_frames(file, range, square_pixels=False, backend=backend).shape[2:] == stored
    for square_pixels, size in [(False, stored), (True, shown)]:  # the bucket is the one that `probe` picks
        frames = read_frames(
            file, range, fit=ResizeSpec((stored, shown), True), square_pixels=square_pixels, backend=backend
        )
        assert frames.shape[2:] == size
        assert_discs(frames, 32 * max(size[0] / shown[0], size[1] / shown[1]))


def test_pixels_that_are_nearly_square_are_left_alone(tmp_path):
    file = opened(discs(tmp_path / "a.mp4", 48, 256, Fraction(128, 127)))
    assert read_frames(file, range).shape[2:] == video_info(file, square_pixels=True)[1:] == (48, 256)


@pytest.mark.parametrize("turns", [0, 1])
@pytest.mark.parametrize(
    "codec, second, fitted",
    [
        ("libvpx-vp9", (96, 48, 1), 12),
        ("libx264", (96, 48, 1), 12),
        ("libx264", (96, 192, 1), 24),  # only sharper
        ("libx264", (48, 48, 2), 24),  # the same picture in wider pixels
        ("libx264", (48, 96, Fraction(1, 4)), 12),  # the same size in narrower pixels
    ],
)
def test_a_change_of_shape_on_the_way(tmp_path, codec, second, fitted, turns):
    parts = discs(tmp_path / "a.mp4", 48, 96, 1, codec), discs(tmp_path / "b.mp4", *second, codec, first=8)
    file = opened(set_rotation(joined(tmp_path / "both.mp4", *parts), turns))
    size = (96, 48) if turns else (48, 96)
    assert video_info(file) == (16, *size)
    assert_discs(read_frames(file, range, fit=COVER), 24)
    frames = read_frames(file, range)
    assert frames.shape[2:] == size
    assert_discs(frames, [24] * 8 + [fitted] * 8)
    assert (frames[-1, :, 0, 0].max() == 0) == (fitted < 24)  # bars
    stretch = ResizeSpec(((64, 64),), False)
    assert (read_frames(file, range, fit=stretch).float() - resize(frames, stretch)).abs().mean() < 2
    for index in (6, 7, 8):
        assert torch.equal(read_frames(file, lambda n, i=index: [i])[0], frames[index])


@needs_decord
@pytest.mark.parametrize("codec", ["libx264", "libvpx-vp9"])
def test_decord_refuses_a_change_of_shape(tmp_path, codec):
    parts = discs(tmp_path / "a.mp4", 48, 96, 1, codec), discs(tmp_path / "b.mp4", 96, 48, 1, codec, first=8)
    with pytest.raises(SampleError, match=r"change shape.*backend='av'"):
        read_frames(opened(joined(tmp_path / "both.mp4", *parts)), range, backend="decord")


@both_backends
@pytest.mark.parametrize("size", [(32, 32), (50, 128), (33, 47)])
def test_the_fields_of_an_interlaced_clip_blend(tmp_path, size, backend):
    frames = np.full((2, 128, 128, 3), 40, np.uint8)
    frames[:, ::2, 32:96] = 220  # something that moved between the fields
    path = encode(tmp_path / "a.mp4", frames, options={"x264-params": "tff=1:crf=5"})
    with av.open(str(path)) as container:
        assert next(container.decode(video=0)).interlaced_frame
    whole = read_frames(opened(path), range, backend=backend).permute(0, 2, 3, 1).numpy()
    assert np.abs(whole - frames.astype(int)).mean() < 3
    small = read_frames(opened(path), range, fit=ResizeSpec((size,), False), backend=backend)
    assert (small[:, :, 2:-2, size[1] // 2].int() - 130).abs().max() < 8


def flat_clip(path, values, **tags):
    frame = av.VideoFrame(64, 64, "yuv420p")
    for plane, value in zip(frame.planes, values, strict=True):
        np.frombuffer(plane, np.uint8)[:] = round(value)

    def prepare(stream):
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)

    return opened(encode(path, [frame], options={"qp": "0"}, prepare=prepare))


@pytest.mark.parametrize("full", [False, True])
def test_ycgco(tmp_path, full):
    red, green, blue = colour = (200, 40, 90)
    y, chroma = (red + 2 * green + blue) / 4, np.array([(2 * green - red - blue) / 4, (red - blue) / 2])
    values = [y, *chroma + 128] if full else [16 + y * 219 / 255, *chroma * 224 / 255 + 128]
    file = flat_clip(tmp_path / "a.mp4", values, colorspace=8, color_range=1 + full)
    for fit in (None, COVER):
        assert np.abs(read_frames(file, range, fit=fit)[0, :, 9, 9].numpy() - np.array(colour)).max() <= 2


@pytest.mark.parametrize(
    "tags, nearest",
    [
        *[({"colorspace": matrix}, 9) for matrix in (10, 11, 14)],
        ({"colorspace": 3}, 2),
        ({"colorspace": 12, "color_primaries": 1}, 1),
        ({"colorspace": 13, "color_primaries": 9}, 9),
        ({"colorspace": 1, "color_primaries": 3, "color_trc": 9}, 1),
    ],
)
def test_a_rare_colour_tag_is_read_as_the_nearest_common_one(tmp_path, tags, nearest):
    rare = flat_clip(tmp_path / "a.mp4", (100, 90, 180), **tags)
    common = flat_clip(tmp_path / "b.mp4", (100, 90, 180), colorspace=nearest)
    assert torch.equal(read_frames(rare, range, icc=False), read_frames(common, range))
    if tags["colorspace"] in (10, 11, 14):
        with pytest.raises(SampleError, match=r"a\.mp4.*icc=False"):
            read_frames(rare, range)


@pytest.mark.parametrize(
    "name, codec, layout",
    [("a.mov", "png", "rgba"), ("a.mov", "prores_ks", "yuva444p10le"), ("a.webm", "libvpx-vp9", "yuva420p")],
)
def test_background(tmp_path, name, codec, layout):
    pixels = np.full((64, 96, 4), 100, np.uint8)
    pixels[..., 3] = np.repeat([0, 128, 255], 32)
    frames = [av.VideoFrame.from_ndarray(pixels, "rgba") for _ in range(3)]
    file = opened(encode(tmp_path / name, frames, codec, {}, layout=layout))
    assert (read_frames(file, range, background=None).int() - 100).abs().max() <= 3
    for fit, columns in [(None, [16, 48, 80]), (ResizeSpec(((32, 48),), True), [8, 24, 40])]:
        got = read_frames(file, lambda n: [2], fit=fit, background=(200, 0, 50))[0, :, 16, columns].T
        assert (got - torch.tensor([[200, 0, 50], [150, 50, 75], [100, 100, 100]])).abs().max() <= 3
    assert read_frames(file, range)[:, :, 16, 16].unique().tolist() == [255]


@pytest.mark.parametrize("layout", ["yuv420p", "yuv420p10le"])
@pytest.mark.parametrize("size", [(64, 128), (32, 128), (37, 51), (200, 90)])
def test_the_fast_conversion_gives_the_values_of_ffmpegs_packed_one(layout, size, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (2, 64, 128, 3), np.uint8)
    path = encode(tmp_path / "a.mkv", noise, "ffv1", {}, layout=layout)
    with av.open(str(path)) as container:
        wanted = np.stack([Scaler().scale(x, *size, "rgb24").to_ndarray() for x in container.decode(video=0)])
    assert np.array_equal(read_frames(opened(path), range, fit=ResizeSpec((size,), False)).permute(0, 2, 3, 1), wanted)
