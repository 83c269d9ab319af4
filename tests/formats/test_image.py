import io
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from latentpipes.errors import SampleError, StorageError
from latentpipes.formats.image import from_pillow, image_size, read_image
from latentpipes.formats.pixels import Fit, resize
from latentpipes.storage import MemoryFile

pytestmark = pytest.mark.filterwarnings("error")

PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 44, 4), np.uint8))
RGB = PICTURE.convert("RGB")


def saved(image, kind="PNG", **options):
    data = io.BytesIO()
    image.save(data, kind, **options)
    return MemoryFile("picture", data.getvalue())


def same(pixels, image):
    return pixels.dtype == torch.uint8 and np.array_equal(pixels.permute(1, 2, 0), image)


def chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def orientation(number):
    exif = Image.Exif()
    exif[0x0112] = number
    return exif


@pytest.mark.parametrize(
    "mode, kind",
    [(mode, "PNG") for mode in ("1", "L", "LA", "P", "RGB", "RGBA")]
    + [("CMYK", "JPEG"), ("RGB", "JPEG"), ("L", "JPEG"), ("CMYK", "TIFF"), ("RGBA", "WEBP"), ("P", "GIF")],
)
def test_modes_equal_pillow(mode, kind):
    file = saved((PICTURE if "A" in mode else RGB).convert(mode), kind)
    plain = Image.open(file.stream()).convert("RGB")
    assert same(read_image(file), plain)
    assert same(read_image(file, Fit(((17, 50),), False)), plain.resize((50, 17), Image.BICUBIC))
    crop = Fit(((16, 16),), True)
    assert torch.equal(read_image(file, crop), resize(read_image(file), crop))
    assert image_size(file) == (30, 44)


def test_a_palette_with_transparency_gives_no_warning():
    image = RGB.convert("P")
    assert same(read_image(saved(image, transparency=bytes(range(200)))), image.convert("RGB"))


@pytest.mark.parametrize(
    "kind, dtype, white",
    [("PNG", "<u2", 65535), ("TIFF", ">u2", 65535), ("PPM", "<i4", 65535), ("TIFF", "<f4", 1)],
)
def test_deep_grey_is_scaled(kind, dtype, white):
    levels = np.arange(256).reshape(16, 16)
    file = saved(Image.fromarray((levels * white / 255).astype(dtype)), kind)
    assert same(read_image(file), np.dstack([levels] * 3))


def test_values_of_unknown_range_are_refused():
    with pytest.raises(SampleError, match=r"picture: .*outside 0 to 1"):
        read_image(saved(Image.fromarray(np.full((4, 4), 7, np.float32)), "TIFF"))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("number", range(1, 9))
def test_exif_orientation(kind, number):
    file = saved(RGB, kind, exif=orientation(number))
    plain = ImageOps.exif_transpose(Image.open(file.stream()))
    assert image_size(file) == (plain.height, plain.width) == ((44, 30) if number > 4 else (30, 44))
    assert same(read_image(file, Fit(((9, 20),), False)), plain.resize((20, 9), Image.BICUBIC))
    image = Image.open(file.stream())
    assert same(from_pillow(image), plain) and same(from_pillow(image), plain)


def test_orientation_after_a_pngs_pixels():
    data = saved(RGB).read()
    file = MemoryFile("picture", data[:-12] + chunk(b"eXIf", orientation(6).tobytes()[6:]) + data[-12:])
    assert same(read_image(file), np.rot90(RGB, -1))
    assert image_size(file) == (44, 30)


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_a_cut_off_image_has_a_size_and_no_pixels(kind):
    file = MemoryFile("picture", saved(RGB, kind).read()[:-300])
    assert image_size(file) == (30, 44)
    with pytest.raises(SampleError, match=r"picture: .*cut off"):
        read_image(file)


@pytest.mark.parametrize("pillows_limit", [Image.MAX_IMAGE_PIXELS, None])
@pytest.mark.parametrize("read", [read_image, image_size])
def test_the_pixel_limit(read, pillows_limit, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillows_limit)
    data = saved(RGB).read()
    header = chunk(b"IHDR", struct.pack(">II", 60000, 60000) + data[24:29])
    with pytest.raises(SampleError, match=r"picture: .*above the limit"):
        read(MemoryFile("picture", data[:8] + header + data[33:]))


@pytest.mark.parametrize("read", [read_image, image_size])
def test_impostors_and_failing_storage(read):
    for data, cause in [(b"", "empty"), (b"<html>", "web page"), (b"hello", "not an image")]:
        with pytest.raises(SampleError, match=f"picture: .*{cause}"):
            read(MemoryFile("picture", data))

    class Down(MemoryFile):
        def read_into(self, offset, target):
            raise StorageError("the server is down")

    with pytest.raises(StorageError):
        read(Down("picture", saved(RGB).read()))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_random_damage_gives_an_error_or_pixels(kind):
    data, rng = np.frombuffer(saved(RGB, kind).read(), np.uint8), np.random.default_rng(0)
    for _ in range(60):
        spoilt = data.copy()
        spoilt[rng.integers(0, 200)] = rng.integers(0, 256)
        try:
            assert len(read_image(MemoryFile("picture", spoilt.tobytes()))) == 3
        except SampleError as error:
            assert error.file == "picture"
