"""Still images, through Pillow: always upright RGB, uint8 [3, H, W]."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError

from ..errors import PipeError, SampleError
from ..storage import File
from .pixels import Fit, check_size, fit_pillow

_READ_AT_ONCE = 32 << 20  # a larger file is streamed, so that its header is judged before the rest is read
_PNG_TAIL = 1 << 16
_PNG_ORIENTATION_MARKS = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_image(file: File, fit: Fit | None = None) -> torch.Tensor:
    with _opened(file, whole=file.size <= _READ_AT_ONCE) as image:
        return from_pillow(image, fit)


def from_pillow(image: Image.Image, fit: Fit | None = None) -> torch.Tensor:
    """Alpha is dropped, as `convert("RGB")` drops it. The result shares no memory with `image`."""
    check_size(image.height, image.width, "the image")
    image.load()  # first, because Pillow turns a TIFF itself while loading, and then removes the tag
    turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    image = _eight_bit(image)
    if turn is not None:
        image = image.transpose(turn)
    image = fit_pillow(image, fit)
    # A plane at a time: `np.array(image)` copies more often, and leaves a transposition to do. Grey has stayed
    # one channel until here, which gives the same bits for a third of the work.
    planes = np.empty((3, image.height, image.width), np.uint8)
    for plane, band in zip(planes, "RGB" if image.mode == "RGB" else "LLL", strict=True):
        plane.reshape(-1)[:] = np.frombuffer(image.tobytes("raw", band), np.uint8)
    return torch.from_numpy(planes)


def image_size(file: File) -> tuple[int, int]:
    """The upright (height, width), from the header."""
    with _opened(file, whole=False) as image:
        height, width = image.height, image.width
        if image.format == "TIFF":  # reported upright already
            return height, width
        # A PNG may keep its orientation after the pixels, and Pillow decodes them all to look there.
        early = image.format == "PNG" and not _may_end_with_orientation(file)
        exif = Image.Image.getexif(image) if early else image.getexif()
        return (width, height) if exif.get(ExifTags.Base.Orientation) in (5, 6, 7, 8) else (height, width)


def _may_end_with_orientation(file: File) -> bool:
    tail = file.read(max(file.size - _PNG_TAIL, 0))
    return any(mark in tail for mark in _PNG_ORIENTATION_MARKS)


def _eight_bit(image: Image.Image) -> Image.Image:
    """The picture in mode RGB or L."""
    if image.mode in ("RGB", "L"):
        return image
    if image.mode[0] in "IF":  # Pillow's own conversion clips these at 255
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


@contextmanager
def _opened(file: File, *, whole: bool) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(file.read()) if whole else file.stream()) as image:
            check_size(image.height, image.width, "the image")
            yield image
    except SampleError as error:
        error.file = error.file or file.path
        raise
    except (PipeError, MemoryError, ImportError):
        raise
    except Image.DecompressionBombError as error:
        raise file.bad(
            f"the image is above the limit on pixels. Store a smaller one, or leave the sample out. ({error})"
        ) from None
    except UnidentifiedImageError:
        file.check_content("an image")
        raise file.bad("this is not an image that Pillow can read. Save it as PNG or JPEG.") from None
    except Exception as error:  # Pillow's plugins raise nearly every built-in type on damaged input
        raise file.bad(f"the image is cut off or damaged ({error}). Copy or write it again.") from error
