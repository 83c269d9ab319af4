import numpy as np
import pytest
import torch
from PIL import Image

from latentpipes.errors import RecipeError, SampleError
from latentpipes.formats.pixels import ResizeSpec, resize


def noise(*shape):
    return torch.from_numpy(np.random.default_rng(0).integers(0, 256, shape, np.uint8))


def test_the_nearest_size_by_aspect_ratio_then_area():
    fit = ResizeSpec(((64, 64), (256, 256), (90, 160), (160, 90)), True)
    assert fit.target(720, 1280) == (90, 160)
    assert fit.target(1000, 600) == (160, 90)
    assert fit.target(100, 110) == (64, 64)
    assert fit.target(200, 210) == (256, 256)


def test_stretch_is_pillows_for_any_leading_shape():
    pixels = noise(2, 2, 3, 31, 45)
    got = resize(pixels, ResizeSpec(((20, 50),), False))
    assert got.shape == (2, 2, 3, 20, 50)
    for ours, source in zip(got.flatten(0, 1), pixels.flatten(0, 1), strict=True):
        plain = Image.fromarray(source.permute(1, 2, 0).numpy()).resize((50, 20), Image.BICUBIC)
        assert np.array_equal(ours.permute(1, 2, 0), plain)


def test_crop_is_torchvisions():
    transforms = pytest.importorskip("torchvision.transforms")
    for height, width, side in np.random.default_rng(0).integers(5, 70, (100, 3)).tolist():
        pixels = noise(3, height, width)
        plain = transforms.Resize(side, Image.BICUBIC)(Image.fromarray(pixels.permute(1, 2, 0).numpy()))
        got = resize(pixels, ResizeSpec(((side, side),), True))
        assert np.array_equal(got.permute(1, 2, 0), transforms.CenterCrop(side)(plain))


def test_an_oblong_crop_keeps_the_centre():
    pixels = noise(3, 40, 40)
    assert torch.equal(resize(pixels, ResizeSpec(((20, 40),), True)), pixels[:, 10:30])
    assert torch.equal(resize(pixels, ResizeSpec(((40, 10),), True)), pixels[:, :, 15:25])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_floats_keep_their_dtype_and_agree_with_pillow(dtype):
    pixels, fit = noise(2, 3, 40, 60) // 2 + 64, ResizeSpec(((16, 16),), True)
    got = resize(pixels.to(dtype), fit)
    assert got.dtype == dtype
    assert (got.float() - resize(pixels, fit)).abs().max() <= 1.6


def test_what_cannot_be_resized():
    fit = ResizeSpec(((512, 512),), True)
    with pytest.raises(SampleError, match=r"\[8, 8, 3\]"):
        resize(noise(8, 8, 3), fit)
    with pytest.raises(SampleError, match="int64"):
        resize(noise(3, 8, 8).long(), fit)
    with pytest.raises(SampleError, match="limit"):
        resize(noise(3, 1, 5000), fit)
    with pytest.raises(RecipeError, match="positive"):
        ResizeSpec(((0, 4),), True)
