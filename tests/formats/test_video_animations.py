"""Animated GIF, WebP and PNG are clips."""

import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile

from latentpipes.errors import SampleError
from latentpipes.formats.image import image_size, read_image
from latentpipes.formats.pixels import ResizeSpec, resize
from latentpipes.formats.video import read_frames, video_info
from latentpipes.storage import MemoryFile

from .test_image import SRGB

pytestmark = pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG"])

# A square that moves, so that writers store only what changes.
FRAMES = np.full((6, 24, 40, 3), (20, 90, 160), np.uint8)
for number, picture in enumerate(FRAMES):
    picture[8:16, 5 * number : 5 * number + 8] = (250, 40 * number, 0)
EXPECTED = torch.from_numpy(FRAMES).permute(0, 3, 1, 2)


def animation(kind, frames=FRAMES, duration=100, **options):
    first, *rest = map(Image.fromarray, frames)
    first.save(
        data := io.BytesIO(), kind, save_all=True, append_images=rest, duration=duration, lossless=True, **options
    )
    return MemoryFile("animation", data.getvalue())


def test_frames_and_sizes(kind):
    file = animation(kind)
    assert video_info(file) == (6, 24, 40) and image_size(file) == (24, 40)
    assert torch.equal(read_frames(file, range), EXPECTED)
    assert torch.equal(read_frames(file, lambda n: [-1, 2, 2, 0]), EXPECTED[[5, 2, 2, 0]])
    assert torch.equal(read_image(file), EXPECTED[0])
    fit = ResizeSpec(((12, 12),), True)
    assert (read_frames(file, range, fit=fit).float() - resize(EXPECTED, fit)).abs().mean() < 2
    with pytest.raises(SampleError, match="animation: frame 6"):
        read_frames(file, lambda n: [6])


def test_a_colour_profile_does_no_harm(kind):
    file = animation(kind, icc_profile=SRGB)
    assert video_info(file) == (6, 24, 40)
    assert torch.equal(read_frames(file, range), EXPECTED)


def test_a_still_is_one_frame(kind):
    file = animation(kind, FRAMES[:1])
    assert video_info(file) == (1, 24, 40)
    assert torch.equal(read_frames(file, range), EXPECTED[:1])


@pytest.mark.parametrize("seconds, count", [(0.01, 1), (0.2, 2), (0.6, 3), (0.75, 4), (9, 6)])
def test_max_seconds(kind, seconds, count):
    file = animation(kind, duration=[100, 100, 500, 100, 100, 100])
    assert torch.equal(read_frames(file, range, max_seconds=seconds), EXPECTED[:count])


def test_background(kind):
    square = (FRAMES[..., :1] == 250).astype(np.uint8)
    file = animation(kind, np.concatenate([FRAMES, 255 * square], 3), **{"disposal": 2} if kind == "GIF" else {})
    assert torch.equal(read_frames(file, range, background=(20, 90, 160)), EXPECTED)


def test_a_cut_off_animation_raises(kind, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    data = animation(kind).read()
    for size in (len(data) // 2, len(data) * 3 // 4, len(data) - 16):
        for read in (video_info, lambda file: read_frames(file, lambda n: [0])):
            with pytest.raises(SampleError, match=r"animation: .*cut off"):
                read(MemoryFile("animation", data[:size]))
