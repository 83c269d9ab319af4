"""Decodes still images to upright tensors, uint8 [C, H, W]."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import torch
from PIL import ExifTags, Image, ImageChops, UnidentifiedImageError

from ..errors import PipeError, SampleError
from ..storage import File
from .colour import ColourSpace
from .pillow import load_pixels, open_image
from .pixels import WHITE, ResizeSpec, Rgb, check_size, fit_pillow, on_background

Channels = Literal["RGB", "RGBA", "L", "A"]

HEIC_BRANDS = (b"heic", b"heix", b"mif1")  # bytes 8 to 12 of a photo that a phone saved as HEIF

_READ_AT_ONCE = 32 << 20  # a larger file is streamed, so that its header is checked before the rest is read
_PNG_TAIL = 1 << 16
_PNG_ORIENTATION_MARKS = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")
_HEIF_COLOUR_BOX = re.compile(rb"colrnclx\0(.)\0(.)", re.DOTALL)  # AVIF has it too; Pillow does not report it
_HEIF_HEAD = 1 << 14
_NO_DECODER = ("MPEG", "HDF5", "BUFR", "GRIB")  # Pillow recognises these, and has no decoder for them

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_image(
    file: File,
    fit: ResizeSpec | None = None,
    *,
    icc: bool = True,
    tone_map: bool = True,
    background: Rgb | None = WHITE,
    channels: Channels = "RGB",
) -> torch.Tensor:
    """Decode an image file. The other arguments are those of `from_pillow`."""
    with opened_image(file, whole=file.size <= _READ_AT_ONCE) as image:
        if image.format in ("AVIF", "HEIF") and not image.info.get("icc_profile"):
            box = _HEIF_COLOUR_BOX.search(file.read(0, min(file.size, _HEIF_HEAD)))
            image.info["code_points"] = box and tuple(box[1] + box[2])
        return from_pillow(image, fit, icc=icc, tone_map=tone_map, background=background, channels=channels)


def from_pillow(
    image: Image.Image,
    fit: ResizeSpec | None = None,
    *,
    icc: bool = True,
    tone_map: bool = True,
    background: Rgb | None = WHITE,
    channels: Channels = "RGB",
) -> torch.Tensor:
    """Return the image as a viewer shows it, in a tensor that shares no memory with `image`.

    Without a `background`, alpha is dropped, as `convert("RGB")` drops it.
    """
    check_size(image.height, image.width, "the image")
    load_pixels(image)
    transpose = None if image.format == "TIFF" else _UPRIGHT.get(_orientation(image))  # Pillow rotates TIFFs itself
    alpha = _alpha(image) if background or "A" in channels else None
    layers = []  # each image with the bands to take from it
    if channels == "L":
        layers.append((_mask(image, alpha), "L"))
    elif channels != "A":
        code_points = image.info.get("code_points")
        if space := code_points and ColourSpace.to_convert(*code_points, icc=icc, tone_map=tone_map):
            colours = Image.fromarray(space.to_srgb(np.asarray(_eight_bit(image).convert("RGB"))))
        else:
            colours = in_srgb(image, image.info.get("icc_profile") if icc else None)
        if background and alpha and channels == "RGB":
            colours = on_background(colours, alpha, background)
        # A grey image keeps one channel until the end, which gives the same bits for a third of the work.
        layers.append((colours, "RGB" if colours.mode == "RGB" else "LLL"))
    if "A" in channels:
        layers.append((alpha or Image.new("L", image.size, 255), "L"))
    layers = [(fit_pillow(x if transpose is None else x.transpose(transpose), fit), bands) for x, bands in layers]
    # Copy one plane at a time: `np.array(image)` makes more copies and would still need a transpose.
    planes = np.empty((len(channels), *layers[0][0].size[::-1]), np.uint8)
    for plane, (layer, band) in zip(planes, [(x, band) for x, bands in layers for band in bands], strict=True):
        plane.reshape(-1)[:] = np.frombuffer(layer.tobytes("raw", band), np.uint8)
    return torch.from_numpy(planes)


def _mask(image: Image.Image, alpha: Image.Image | None) -> Image.Image:
    """Return the stored grey levels, with 0 where `alpha` is clear."""
    levels = _eight_bit(image).convert("L")
    if alpha is None or alpha.getextrema() == (255, 255):
        return levels
    levels = ImageChops.multiply(levels, alpha)
    if alpha.getbbox() and not levels.getbbox():
        raise SampleError(
            "the mask is black on a clear ground, so all of its grey levels are 0. Read it with channels='A', or save "
            "it as white on black."
        )
    return levels


def image_size(file: File) -> tuple[int, int]:
    """Return the upright (height, width) from the header."""
    with opened_image(file, whole=False) as image:
        width, height = image.size
        if tags := getattr(image, "tag_v2", None):  # a TIFF, whose size only some releases of Pillow give upright
            width, height = tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]
        if image.format == "PNG" and "exif" not in image.info and _may_end_with_orientation(file):
            load_pixels(image)  # Pillow reaches the chunks after the pixels only by decoding.
        return (width, height) if _orientation(image) in (5, 6, 7, 8) else (height, width)


def _orientation(image: Image.Image) -> Any:
    """Return the EXIF orientation. Damaged EXIF counts as no orientation, as in a viewer."""
    try:
        # If the program turns warnings into errors, Pillow stops at a damaged tag and keeps the ones before it.
        with suppress(Warning):
            Image.Image.getexif(image)
        return Image.Image.getexif(image).get(ExifTags.Base.Orientation)  # PNG and JPEG override this method
    except (PipeError, MemoryError):
        raise
    except Exception:
        return None


def _may_end_with_orientation(file: File) -> bool:
    tail = file.read(max(file.size - _PNG_TAIL, 0))
    return any(mark in tail for mark in _PNG_ORIENTATION_MARKS)


def _eight_bit(image: Image.Image) -> Image.Image:
    """Return the image in mode RGB or L."""
    if image.mode in ("RGB", "L"):
        return image
    if image.mode[0] in "IF":  # Pillow's conversion clips these at 255
        values, white = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise SampleError(
                f"the image has values from {values.min()} to {values.max()}, outside 0 to {white}, so "
                "black and white are unknown. Save it with 8 or 16 bits a channel."
            )
        return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")  # the same colours, without Pillow's warning
    return image.convert("RGB")


def _alpha(image: Image.Image) -> Image.Image | None:
    """Return the alpha channel, or None if the image cannot have transparent pixels."""
    transparent_value = image.info.get("transparency")
    if image.mode[0] == "I":
        return None if transparent_value is None else Image.fromarray(np.asarray(image) != transparent_value)
    if transparent_value is None and image.mode not in ("RGBA", "RGBa", "LA", "PA", "P"):
        return None
    return image.convert("RGBA").getchannel("A")


def in_srgb(image: Image.Image, profile: object) -> Image.Image:
    """Return the image in mode RGB or L, converted from the ICC `profile` to sRGB."""
    if not isinstance(profile, bytes) or not profile:
        return _eight_bit(image)
    source = image if image.mode in ("CMYK", "LAB") else _eight_bit(image)
    is_grey = Image.getmodebase(image.mode) == "L"  # grey pixels come with either kind of profile
    mode = ("L" if profile[16:20] == b"GRAY" else "RGB") if is_grey else source.mode
    if (transform := _icc_transform(profile, mode)) is None:
        return _eight_bit(source)
    result = Image.new("RGB", image.size)
    transform.apply(source if source.mode == mode else source.convert(mode), result)
    return result


@lru_cache(64)  # a dataset has few profiles, and building a transform can take longer than decoding
def _icc_transform(profile: bytes, mode: str) -> Any:
    """Return the transform to sRGB, or None if the profile is a variant of sRGB, damaged or unsuitable."""
    from PIL import ImageCms

    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except (ImageCms.PyCMSError, OSError):
        return None
    if mode not in ("RGB", "L"):
        return transform
    colours = np.mgrid[0:256:15, 0:256:15, 0:256:15].reshape(3, -1, 1).T.astype(np.uint8)  # [1, N, 3]
    before = Image.fromarray(colours).convert(mode)
    after = Image.new("RGB", before.size)
    transform.apply(before, after)
    return transform if np.abs(np.asarray(after, int) - np.asarray(before.convert("RGB"))).max() > 1 else None


@contextmanager
def opened_image(file: File, *, whole: bool) -> Iterator[Image.Image]:
    """Open an image, and convert Pillow's errors inside the block to a `SampleError` that names the file."""
    try:
        with open_image(io.BytesIO(file.read()) if whole else file.stream()) as image:
            if image.format in _NO_DECODER:
                raise UnidentifiedImageError
            check_size(image.height, image.width, "the image")
            yield image
    except SampleError as error:
        error.file = error.file or file.path
        raise
    except (PipeError, MemoryError, ImportError):
        raise
    except Image.DecompressionBombError as error:
        raise file.bad(
            "the image is above the limit on pixels. Store a smaller one, leave the sample out, or raise "
            f"`PIL.Image.MAX_IMAGE_PIXELS` if your program lowered it. ({error})"
        ) from None
    except UnidentifiedImageError:
        file.check_content("an image")
        if file.read(0, min(file.size, 12))[8:] in HEIC_BRANDS:
            raise file.bad(
                "Pillow needs a plugin to read HEIC. Install pillow-heif and call "
                "`pillow_heif.register_heif_opener()` at the top of your program, or save the photo as JPEG."
            ) from None
        raise file.bad("this is not an image that Pillow can read. Save it as PNG or JPEG.") from None
    except Exception as error:  # Pillow's plugins raise nearly every built-in type on damaged input
        raise file.bad(f"the image is cut off or damaged ({error}). Copy or write it again.") from error
