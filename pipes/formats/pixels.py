"""Resizes and crops pixels, for both images and video frames."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageColor

from ..errors import RecipeError, SampleError

MAX_PIXELS = 178_956_970  # Pillow's default limit

Pixels = NDArray[np.uint8]  # [H, W, 3]
Rgb = tuple[int, int, int]

WHITE = 255, 255, 255

_MAX_STEP = 128  # a larger common divisor of sizes, as of 512 x 512 alone, is not one that a model needs


def to_rgb(color: str | Sequence[int] | None) -> Rgb | None:
    """Parse a colour: a name such as "white", "#rrggbb", or three levels."""
    if color is None:
        return None
    with suppress(ValueError):
        red, green, blue = levels = ImageColor.getrgb(color) if isinstance(color, str) else color
        if all(isinstance(level, int) and 0 <= level <= 255 for level in levels):
            return red, green, blue
    raise RecipeError(f"{color!r} is not a colour. Give a name such as 'white', '#rrggbb', or three levels, 0 to 255.")


def on_background(image: Image.Image, alpha: Image.Image, background: Rgb) -> Image.Image:
    result = Image.new("RGB", image.size, background)
    result.paste(image.convert("RGB"), mask=alpha)
    return result


def check_size(height: int, width: int, what: str) -> None:
    """Raise if an image is empty or too large. `what` names it in the message."""
    if min(height, width) < 1:
        raise SampleError(f"{what} has no pixels ({height} high, {width} wide). Write it again.")
    if height * width > MAX_PIXELS:
        raise SampleError(
            f"{what} is {height:,} high and {width:,} wide, above the limit of {MAX_PIXELS:,} pixels. "
            "Store a smaller one, or leave the sample out."
        )


@dataclass(frozen=True)
class ResizeSpec:
    """Says how to resize to the nearest of `sizes`, each (height, width): by scaling and cropping, or by stretching."""

    sizes: tuple[tuple[int, int], ...]
    crop: bool
    place: tuple[float, float] | None = None  # the crop's relative (top, left) in [0, 1), or None to centre it
    like: tuple[int, int] | None = None  # the (height, width) of a picture whose plan to follow, as its mask does

    def __post_init__(self) -> None:
        if not self.sizes or any(len(size) != 2 or min(size) < 1 for size in self.sizes):
            raise RecipeError(f"sizes must be one or more positive (height, width) pairs, not {self.sizes}.")

    def target(self, height: int, width: int) -> tuple[int, int]:
        """Return the size nearest in aspect ratio. Ties go to the nearest area, then to the first listed."""
        if len(self.sizes) == 1:
            return self.sizes[0]

        def ratio(a: int, b: int) -> float:
            return max(a, b) / min(a, b)  # one division of integers, so equal ratios tie exactly

        return min(
            self.sizes,
            key=lambda size: (
                ratio(size[0] * width, size[1] * height),
                ratio(math.prod(size), height * width),
            ),
        )

    def target_within(self, height: int, width: int) -> tuple[int, int]:
        """Return `target`, with each side that would need upscaling cut to a multiple of the sizes' step, or to 0."""
        step = math.gcd(*(side for size in self.sizes for side in size))
        step = step if step <= _MAX_STEP else math.gcd(step, 64)
        rows, columns = self.target(height, width)
        return min(rows, height // step * step), min(columns, width // step * step)

    def plan(self, height: int, width: int) -> tuple[tuple[int, int], slice, slice]:
        """Return the size to scale to, and the rows and columns to keep, rounded as torchvision rounds them."""
        check_size(height, width, "the picture")
        height, width = self.like or (height, width)
        rows, columns = self.target(height, width)
        scaled = rows, columns
        if self.crop:
            scaled = max(rows, columns * height // width), max(columns, rows * width // height)
            check_size(*scaled, "the picture, scaled to cover the crop,")
        extra_rows, extra_columns = scaled[0] - rows, scaled[1] - columns
        top, left = round(extra_rows / 2), round(extra_columns / 2)
        if self.place is not None:
            top, left = int(self.place[0] * (extra_rows + 1)), int(self.place[1] * (extra_columns + 1))
        return scaled, slice(top, top + rows), slice(left, left + columns)


def fit_pillow(image: Image.Image, fit: ResizeSpec | None, shown: tuple[int, int] | None = None) -> Image.Image:
    """Resize and crop an image. `shown` is its displayed (height, width), if its pixels are not square."""
    if fit is None:
        return image
    (height, width), rows, columns = fit.plan(*shown or (image.height, image.width))
    if image.size != (width, height):
        image = image.resize((width, height), Image.Resampling.BICUBIC)
    box = (columns.start, rows.start, columns.stop, rows.stop)
    return image if box == (0, 0, width, height) else image.crop(box)


def fit_array(pixels: Pixels, fit: ResizeSpec | None, shown: tuple[int, int] | None = None) -> Pixels:
    size = pixels.shape[:2]
    if fit is None or fit.target(*size) == size == (shown or fit.like or size):
        return pixels
    return np.asarray(fit_pillow(Image.fromarray(pixels), fit, shown))


def resize(pixels: torch.Tensor, fit: ResizeSpec) -> torch.Tensor:
    """Resize [..., C, H, W] with antialiased bicubic: Pillow's, bit for bit, for uint8, and torch's for floats.

    Floats can overshoot the input's range a little at a sharp edge, except in a mask, which is the only or fourth
    channel. That is resized by itself, so the colours under it are kept.
    """
    if pixels.ndim < 3 or pixels.shape[-3] not in (1, 3, 4):
        raise SampleError(
            f"resizing needs pixels shaped [..., 3, H, W], or with 1 or 4 channels, not {list(pixels.shape)}. "
            "Put the channels there.",
            kind="shape",
        )
    if pixels.dtype != torch.uint8 and not pixels.is_floating_point():
        raise SampleError(f"resizing needs uint8 or floats, not {pixels.dtype}. Cast first.", kind="dtype")
    *leading, channels, height, width = pixels.shape
    scaled, rows, columns = fit.plan(height, width)
    target = fit.target(height, width)
    if target == scaled == (height, width):
        return pixels
    if channels == 4:
        return torch.cat([resize(part, fit) for part in pixels.split(3, -3)], -3)
    flat = pixels.reshape(-1, channels, height, width)
    if pixels.dtype == torch.uint8:
        resized = np.empty((len(flat), *target, channels), np.uint8)
        for index, picture in enumerate(flat.permute(0, 2, 3, 1)):
            # Pillow takes several times as long to gather pixels that are not contiguous.
            array = picture.contiguous().squeeze(2).numpy(force=True)
            resized[index] = fit_array(array, fit).reshape(*target, channels)
        result = torch.from_numpy(resized).permute(0, 3, 1, 2)
    else:
        promoted = flat.to(torch.promote_types(flat.dtype, torch.float32))  # no 16-bit kernel on the CPU
        result = torch.nn.functional.interpolate(promoted, scaled, mode="bicubic", antialias=True)
        result = result[..., rows, columns]
        result = result.clamp(*promoted.aminmax()) if channels == 1 else result
    return result.to(pixels).reshape(*leading, channels, *target)
