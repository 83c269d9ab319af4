"""Aspect buckets, buckets without upscaling, and masks that follow their image."""

import numpy as np
import pytest
import torch
from PIL import Image

import latentpipes as lp
from tests.stages.tools import whole


def as_tensor(image):
    return torch.from_numpy(np.array(image)).reshape(image.height, image.width, -1).permute(2, 0, 1)


def noise(height, width, channels):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, channels), np.uint8))


@pytest.mark.parametrize(("resolution", "step"), [(1024, 64), (512, 32), (1000, 64), (96, 16), (64, 64)])
def test_aspect_buckets_are_the_sizes_with_a_side_that_cannot_grow(resolution, step):
    sides = [side for side in range(step, 2 * resolution + 1, step) if 2 * side >= resolution]
    fitting = {(h, w) for h in sides for w in sides if h * w <= resolution**2}
    expected = {(h, w) for h, w in fitting if not {(h + step, w), (h, w + step)} <= fitting}
    square = (resolution // step * step,) * 2
    assert lp.aspect_buckets(resolution, step=step) == sorted({*expected, square})
    sparse = {(h, w) for h, w in fitting if (min(h, w), max(h, w) + step) not in fitting}
    assert lp.aspect_buckets(resolution, step, sparse=True) == sorted({*sparse, square})


def test_limits_of_aspect_buckets():
    assert {(832, 1216), (640, 1536), (1152, 896)} < set(lp.aspect_buckets(1024))
    sizes = lp.aspect_buckets(512, min_side=256, max_side=640)
    assert (256, 640) in sizes and (min(map(min, sizes)), max(map(max, sizes))) == (256, 640)
    for arguments in ({"step": 0}, {"step": 1024}, {"max_side": 256}):
        with pytest.raises(lp.RecipeError, match=next(iter(arguments))):
            lp.aspect_buckets(512, **arguments)


def test_without_upscaling_small_images_get_smaller_buckets(tmp_path):
    buckets = {(300, 200): (80, 48), (64, 64): (64, 64), (45, 70): (40, 64), (20, 900): (16, 128), (63, 66): (56, 64)}
    for number, size in enumerate(buckets):
        Image.new("L", size[::-1]).save(tmp_path / f"{number}.png")
    files = lp.list_files(tmp_path)
    for size in (lp.aspect_buckets(64, 8), {"resolution": 64, "step": 8}):
        assert list(map(tuple, files.probe("path", size=size, upscale=False).table["shape"].to_pylist())) == [
            *buckets.values()
        ]
    Image.new("L", (100, 7)).save(tmp_path / "thin.png")
    with pytest.raises(lp.SampleError, match=r"thin\.png.*too small"):
        len(lp.list_files(tmp_path).probe("path", size=lp.aspect_buckets(64, 8), upscale=False))
    Image.new("L", (500, 700)).save(tmp_path / "large.png")
    assert lp.list_files(tmp_path, "large.png").probe("path", size=512, upscale=False)[0]["shape"] == [512, 448]


@pytest.mark.parametrize("mode", ["RGBA", "RGB", "LA", "L", "1", "P"])
def test_channels_are_pillows(tmp_path, mode):
    exif = Image.Exif()
    exif[0x0112] = 6
    noise(12, 20, 4).convert(mode).save(tmp_path / "a.png", exif=exif)
    upright, files = Image.open(tmp_path / "a.png").rotate(-90, expand=True), lp.list_files(tmp_path)
    rgba = upright.convert("RGBA")
    for channels, expected in {"RGBA": rgba, "A": rgba.getchannel("A"), "L": rgba.convert("L")}.items():
        pipe = files.load_image("path", channels=channels, background=None if channels == "L" else "white")
        assert torch.equal(pipe[0]["path"], as_tensor(expected))
        bands = torch.cat([as_tensor(band.resize((6, 10), Image.BICUBIC)) for band in expected.split()])
        assert torch.equal(pipe.resize("path", (10, 6))[0]["path"], bands)
        small = files.load_image("path", channels=channels, background=None, size=(10, 6))
        assert torch.equal(small[0]["path"], bands)
        assert lp.check(small, quick=True, num_workers=0).ok


def test_a_mask_is_zero_where_it_is_clear(tmp_path):
    for name, level in {"white": 255, "black": 0}.items():
        Image.fromarray(np.array([[[level, 255], [level, 0]]], np.uint8)).save(tmp_path / f"{name}.png")
    assert lp.list_files(tmp_path, "white.png").load_image("path", channels="L")[0]["path"].tolist() == [[[255, 0]]]
    with pytest.raises(lp.SampleError, match=r"black\.png.*channels='A'"):
        lp.list_files(tmp_path, "black.png").load_image("path", channels="L")[0]


def image_and_mask(root, mask_size=(90, 40), **mask_arguments):
    image = noise(40, 90, 3).convert("L")
    image.save(root / "image.png")
    image.resize(mask_size, Image.NEAREST).save(root / "mask.png")
    rows = {"n": range(16), "image": ["image.png"] * 16, "mask": ["mask.png"] * 16}
    pipe = lp.from_table(rows, paths=["image", "mask"], root=root)
    return pipe.load_image("image").load_image("mask", channels="L", **mask_arguments)


@pytest.mark.parametrize("fields", [["image", "mask"], ["mask", "image"]])
def test_a_mask_shares_the_crop_and_flip_and_keeps_its_range(tmp_path, fields):
    framing = {"size": 24, "crop": "random", "flip": 0.5, "report": "did"}
    batch = whole(image_and_mask(tmp_path).resize(fields, to_range=(-1, 1), **framing))
    assert len(set(batch["did"]["offset"][:, 1].tolist())) > 5 and 0 < batch["did"]["flipped"].sum() < 16
    torch.testing.assert_close(batch["mask"], batch["image"][:, :1] / 2 + 0.5)
    named = whole(image_and_mask(tmp_path).resize(fields, to_range={"mask": (-1, 1)}, **framing))
    assert named["image"].dtype == torch.uint8 and torch.equal(named["mask"], batch["image"][:, :1])
    floats = whole(image_and_mask(tmp_path, to_range=(0, 1)).resize(fields, to_range=(-1, 1), **framing))
    torch.testing.assert_close(floats["mask"], batch["mask"], atol=0.02, rtol=0)


def test_masks_of_other_sizes(tmp_path):
    batch = whole(image_and_mask(tmp_path, (180, 80)).resize(["image", "mask"], 10, crop="random"))
    assert (batch["mask"].int() - batch["image"][:, :1]).abs().max() <= 3
    with pytest.raises(lp.SampleError, match=r"'mask' is 90 high and 40 wide.*40 high and 90 wide"):
        image_and_mask(tmp_path, (40, 90)).resize(["image", "mask"], 24)[0]
    with pytest.raises(lp.RecipeError, match="'maks'"):
        image_and_mask(tmp_path).resize(["image", "mask"], 24, to_range={"maks": (0, 1)})[0]


def test_alpha_and_sharp_float_masks_stay_between_0_and_1(tmp_path):
    pixels = np.zeros((8, 8, 4), np.uint8)
    pixels[:, 4:] = 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    files = lp.list_files(tmp_path)
    rgba = whole(files.load_image("path", channels="RGBA", to_range=(-1, 1)))["path"][0]
    assert rgba[:, 0, 0].tolist() == [-1, -1, -1, 0] and rgba[:, 0, -1].tolist() == [1] * 4
    mask = files.load_image("path", channels="A", to_range=(0, 1)).resize("path", 20)[0]["path"]
    assert (mask.min(), mask.max()) == (0, 1)


def test_images_of_unequal_shapes_point_to_size(tmp_path):
    for side in (4, 6):
        Image.new("RGB", (side, side)).save(tmp_path / f"{side}.png")
    with pytest.raises(lp.PipeError, match="size="):
        whole(lp.list_files(tmp_path).load_image("path"))
