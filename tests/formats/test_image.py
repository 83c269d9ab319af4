import io
import struct
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, ImageFile, ImageOps, PngImagePlugin

from latentpipes.errors import RecipeError, SampleError, StorageError
from latentpipes.formats.image import from_pillow, image_size, read_image
from latentpipes.formats.pixels import ResizeSpec, resize, to_rgb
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
    assert same(read_image(file, background=None), plain)
    assert same(
        read_image(file, ResizeSpec(((17, 50),), False), background=None), plain.resize((50, 17), Image.BICUBIC)
    )
    crop = ResizeSpec(((16, 16),), True)
    assert torch.equal(read_image(file, crop), resize(read_image(file), crop))
    assert image_size(file) == (30, 44)


def test_a_palette_with_transparency_gives_no_warning():
    image = RGB.convert("P")
    assert same(read_image(saved(image, transparency=bytes(range(200))), background=None), image.convert("RGB"))


@pytest.mark.parametrize(
    "kind, dtype, white",
    [("PNG", "<u2", 65535), ("TIFF", ">u2", 65535), ("PPM", "<i4", 65535), ("TIFF", "<f4", 1)],
)
def test_deep_grey_is_scaled(kind, dtype, white):
    levels = np.arange(256).reshape(16, 16)
    file = saved(Image.fromarray((levels * white / 255).astype(dtype)), kind)
    assert same(read_image(file), np.dstack([levels] * 3))


def test_values_of_unknown_range_raise():
    with pytest.raises(SampleError, match=r"picture: .*outside 0 to 1"):
        read_image(saved(Image.fromarray(np.full((4, 4), 7, np.float32)), "TIFF"))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("number", range(1, 9))
def test_exif_orientation(kind, number):
    file = saved(RGB, kind, exif=orientation(number))
    stored = Image.open(saved(RGB, kind).stream()).convert("RGB")  # old releases of Pillow turn a TIFF twice
    stored.info["exif"] = orientation(number).tobytes()
    plain = ImageOps.exif_transpose(stored)
    assert image_size(file) == (plain.height, plain.width) == ((44, 30) if number > 4 else (30, 44))
    assert same(read_image(file, ResizeSpec(((9, 20),), False)), plain.resize((20, 9), Image.BICUBIC))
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


def verdict(file, fit=None):
    """The pixels, or None for a refusal."""
    try:
        return read_image(file, fit).numpy().tobytes()
    except SampleError as error:
        assert error.file == "picture"


def damaged_files(kind, **options):
    """Files with one byte changed, and cut-off ones."""
    data, rng = saved(RGB, kind, **options).read(), np.random.default_rng(0)
    changed = [data[:at] + rng.bytes(1) + data[at + 1 :] for at in rng.integers(0, len(data), 40)]
    return [MemoryFile("picture", each) for each in [data, *changed, data[:-300], data[: len(data) // 3]]]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_random_damage_gives_an_error_or_pillows_pixels(kind):
    def plain(file):
        try:
            return np.asarray(Image.open(file.stream()).convert("RGB")).transpose(2, 0, 1).tobytes()
        except Exception:
            return None

    files = damaged_files(kind)
    verdicts = [verdict(file) for file in files]
    assert verdicts == [plain(file) for file in files]
    assert verdicts[0] is not None and verdicts[-1] is None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "kind, options",
    [(kind, {}) for kind in ("PNG", "JPEG", "WEBP", "GIF", "TIFF", "BMP", "PPM", "TGA")]
    + [("JPEG", {"progressive": True}), ("TIFF", {"compression": "tiff_lzw"}), ("WEBP", {"lossless": True})]
    + [(kind, {"save_all": True, "append_images": [RGB.rotate(9)]}) for kind in ("PNG", "WEBP", "GIF", "TIFF", "MPO")],
)
def test_load_truncated_images_changes_no_verdict(kind, options, monkeypatch):
    files, crop = damaged_files(kind, **options), ResizeSpec(((16, 16),), True)
    before = [verdict(file, crop) for file in files]
    assert before[0] is not None and before[-1] is None
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda file: verdict(file, crop), files)) == before


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "TIFF"])
def test_the_program_still_loads_truncated_images_while_we_read(kind, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    truncated = damaged_files(kind)[-2]

    def read(index):
        return verdict(truncated) if index % 2 else Image.open(truncated.stream()).convert("RGB").size

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read, range(200))) == [RGB.size, None] * 100
    assert ImageFile.LOAD_TRUNCATED_IMAGES is True


def test_a_lowered_pillow_limit_applies_only_beyond_png_and_jpeg(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    for kind in ("PNG", "JPEG"):
        assert read_image(saved(RGB, kind)).shape == (3, 30, 44)
    with pytest.raises(SampleError, match=r"picture: .*MAX_IMAGE_PIXELS"):
        read_image(saved(RGB, "TIFF"))


@pytest.mark.parametrize("action", ["error", "ignore"])
def test_orientation_before_a_damaged_tag_counts(action):
    exif = orientation(6)
    exif[0x0131] = "an editor with a long name"
    file = saved(RGB, "JPEG", exif=exif.tobytes()[:-20])
    with warnings.catch_warnings():
        warnings.simplefilter(action)
        assert image_size(file) == read_image(file).shape[1:] == (44, 30)


def test_a_format_that_the_program_adds_is_read(monkeypatch):
    def open_wrapped(stream, name):
        return Image.open(io.BytesIO(stream.read()[4:]))

    Image.init()
    monkeypatch.setattr(Image, "ID", [*Image.ID, "WRAPPED"])
    monkeypatch.setitem(Image.OPEN, "WRAPPED", (open_wrapped, lambda head: head.startswith(b"WRAP")))
    assert same(read_image(MemoryFile("picture", b"WRAP" + saved(RGB).read())), RGB)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "junk", [b"no header in here", b"II*\0", b"MM\0*\0\0\0\x08\0\x09\x01\x12", b"II*\0\xff\xff\0\0"]
)
def test_junk_exif_is_no_orientation(kind, junk):
    file = saved(RGB, kind, exif=b"Exif\0\0" + junk)
    assert torch.equal(read_image(file), read_image(saved(RGB, kind)))
    assert image_size(file) == (30, 44)


@pytest.mark.parametrize(
    "segment", [b"\xe0JFIF\0", b"\xeeAdobe", b"\xedPhotoshop 3.0\x008BIM\x04\x04", b"\xe2MPF\0junk"]
)
def test_a_jpegs_short_metadata_is_skipped(segment):
    data = saved(RGB, "JPEG").read()
    odd = data[:2] + b"\xff" + segment[:1] + struct.pack(">H", len(segment) + 1) + segment[1:] + data[2:]
    assert torch.equal(read_image(MemoryFile("picture", odd)), read_image(MemoryFile("picture", data)))


LONG = zlib.compress(b" " * (2 << 20))
ODD_CHUNKS = {
    "long text": chunk(b"zTXt", b"workflow\0\0" + LONG),
    "long international text": chunk(b"iTXt", b"workflow\0\1\0\0\0" + LONG),
    "much text": b"".join(chunk(b"zTXt", b"%d\0\0" % number + LONG) for number in range(40)),
    "long profile": chunk(b"iCCP", b"printer\0\0" + LONG),
    "text named like a setting": chunk(b"tEXt", b"interlace\0yes"),
    "text edited in place": chunk(b"tEXt", b"author\0me")[:-4] + bytes(4),
    "orientation with a wrong checksum": chunk(b"eXIf", orientation(6).tobytes()[6:])[:-4] + bytes(4),
    "junk in hex": chunk(b"tEXt", b"Raw profile type exif\0\n\n\nnot hex"),
    "short resolution": chunk(b"pHYs", b"\0"),
    "short gamma": chunk(b"gAMA", b""),
}


@pytest.mark.parametrize("place", [33, -12])  # before and after the pixels
@pytest.mark.parametrize("name", ODD_CHUNKS)
def test_a_pngs_odd_metadata_is_skipped(name, place):
    data = saved(RGB).read()
    file = MemoryFile("picture", data[:place] + ODD_CHUNKS[name] + data[place:])
    assert same(read_image(file), RGB)
    assert image_size(file) == (30, 44)


def test_orientation_in_a_long_text_chunk(monkeypatch):
    monkeypatch.setattr(PngImagePlugin, "MAX_TEXT_CHUNK", 10)
    info = PngImagePlugin.PngInfo()
    info.add_itxt("XML:com.adobe.xmp", " " * (2 << 20) + 'tiff:Orientation="6"', zip=True)
    file = saved(RGB, pnginfo=info)
    assert same(read_image(file), np.rot90(RGB, -1))
    assert image_size(file) == (44, 30)


@pytest.mark.parametrize(
    "mode, kind, options",
    [
        ("RGBA", "PNG", {}),
        ("LA", "PNG", {}),
        ("RGBA", "WEBP", {}),
        ("RGBA", "TIFF", {}),
        ("P", "PNG", {"transparency": bytes(range(200))}),
        ("P", "GIF", {"transparency": 20}),
        ("L", "PNG", {"transparency": RGB.convert("L").getpixel((0, 0))}),
        ("RGB", "PNG", {"transparency": RGB.getpixel((0, 0))}),
        ("RGB", "JPEG", {}),
    ],
)
def test_background(mode, kind, options):
    file = saved((PICTURE if "A" in mode else RGB).convert(mode), kind, **options)
    rgba = np.asarray(Image.open(file.stream()).convert("RGBA")) / 1
    alpha = rgba[..., 3:] / 255
    assert alpha.min() < 1 or kind == "JPEG"
    got = read_image(file, background=(255, 0, 100))
    assert np.abs(got.permute(1, 2, 0).numpy() - (rgba[..., :3] * alpha + (1 - alpha) * (255, 0, 100))).max() < 1
    crop = ResizeSpec(((16, 16),), True)
    assert torch.equal(read_image(file, crop, background=(255, 0, 100)), resize(got, crop))


def test_background_behind_deep_grey():
    data = saved(Image.fromarray(np.array([[0, 1000, 65535]], np.uint16))).read()
    file = MemoryFile("picture", data[:33] + chunk(b"tRNS", struct.pack(">H", 1000)) + data[33:])
    assert same(read_image(file, background=(9, 8, 7)), [[[0, 0, 0], [9, 8, 7], [255, 255, 255]]])


def test_colour_names():
    assert to_rgb("white") == to_rgb("#fff") == to_rgb([255] * 3) == (255, 255, 255)
    for wrong in ("whit", "#ffffff80", (1, 2), (0, 0, 256), (0.5, 0.5, 0.5)):
        with pytest.raises(RecipeError, match="not a colour"):
            to_rgb(wrong)


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
SWAPPED = SRGB.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")  # its red is blue


@pytest.mark.parametrize("mode, kind", [("RGB", "JPEG"), ("RGBA", "PNG"), ("P", "PNG"), ("L", "PNG"), ("RGB", "WEBP")])
def test_icc(mode, kind):
    image = (PICTURE if "A" in mode else RGB).convert(mode)
    file, untagged = saved(image, kind, icc_profile=SWAPPED), saved(image, kind)
    plain = read_image(untagged)
    assert torch.equal(read_image(file, icc=False), plain) and torch.equal(read_image(untagged, icc=False), plain)
    assert (read_image(file).int() - plain.flip(0)).abs().max() <= 1
    expected = read_image(untagged, background=(0, 0, 255)).flip(0)  # a background is sRGB already
    assert (read_image(file, icc=True, background=(255, 0, 0)).int() - expected).abs().max() <= 1


def test_icc_for_grey():
    linear = b"curv" + bytes(8)
    header = SRGB[4:16] + b"GRAY" + SRGB[20:128]
    profile = struct.pack(">I124sI4sII", 144 + len(linear), header, 1, b"kTRC", 144, len(linear)) + linear
    file = saved(Image.new("L", (2, 2), 128), icc_profile=profile)
    assert read_image(file, icc=True).unique().tolist() == [round(255 * (1.055 * (128 / 255) ** (1 / 2.4) - 0.055))]


@pytest.mark.parametrize("mode, profile", [("RGB", b"junk" * 40), ("CMYK", SRGB)])
def test_a_profile_that_cannot_be_used_is_ignored_as_in_a_viewer(mode, profile):
    file = saved(RGB.convert(mode), "JPEG", icc_profile=profile)
    assert torch.equal(read_image(file), read_image(file, icc=False))
