"""Bringing pictures to a size: the geometry that images and video share, and the resampling."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ImageColor

from ..errors import RecipeError, SampleError
from .pillow import Image

MAX_PIXELS = 178_956_970  # where Pillow stops by default

Pixels = NDArray[np.uint8]  # [H, W, 3]
Rgb = tuple[int, int, int]

WHITE = 255, 255, 255


def to_rgb(color: str | Sequence[int] | None) -> Rgb | None:
    """From a name such as "white", from "#rrggbb", or from three levels."""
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
    if min(height, width) < 1:
        raise SampleError(f"{what} has no pixels ({height} high, {width} wide). Write it again.")
    if height * width > MAX_PIXELS:
        raise SampleError(
            f"{what} is {height:,} high and {width:,} wide, above the limit of {MAX_PIXELS:,} pixels. "
            "Store a smaller one, or leave the sample out."
        )


@dataclass(frozen=True)
class ResizeSpec:
    """One of `sizes`, each (height, width): by covering it and cropping, or by stretching."""

    sizes: tuple[tuple[int, int], ...]
    crop: bool
    place: tuple[float, float] | None = None  # of the crop, down and across, each in [0, 1); None: the centre

    def __post_init__(self) -> None:
        if not self.sizes or any(len(size) != 2 or min(size) < 1 for size in self.sizes):
            raise RecipeError(f"sizes must be one or more positive (height, width) pairs, not {self.sizes}.")

    def target(self, height: int, width: int) -> tuple[int, int]:
        """The size nearest in aspect ratio, then in area, then the first listed."""
        if len(self.sizes) == 1:
            return self.sizes[0]

        def apart(a: int, b: int) -> float:
            return max(a, b) / min(a, b)  # one division of integers, so equal ratios tie exactly

        return min(
            self.sizes,
            key=lambda size: (
                apart(size[0] * width, size[1] * height),
                apart(math.prod(size), height * width),
            ),
        )

    def plan(self, height: int, width: int) -> tuple[tuple[int, int], slice, slice]:
        """The size to scale to, and the rows and columns to keep, rounded as torchvision rounds them."""
        check_size(height, width, "the picture")
        rows, columns = tall, wide = self.target(height, width)
        if self.crop:
            tall, wide = max(rows, columns * height // width), max(columns, rows * width // height)
            check_size(tall, wide, "the picture, scaled to cover the crop,")
        top, left = round((tall - rows) / 2), round((wide - columns) / 2)
        if self.place is not None:
            top, left = int(self.place[0] * (tall - rows + 1)), int(self.place[1] * (wide - columns + 1))
        return (tall, wide), slice(top, top + rows), slice(left, left + columns)


def fit_pillow(image: Image.Image, fit: ResizeSpec | None, shown: tuple[int, int] | None = None) -> Image.Image:
    """`shown` is the (height, width) that the picture stands for, if its pixels are not square."""
    if fit is None:
        return image
    (height, width), rows, columns = fit.plan(*shown or (image.height, image.width))
    if image.size != (width, height):
        image = image.resize((width, height), Image.Resampling.BICUBIC)
    box = (columns.start, rows.start, columns.stop, rows.stop)
    return image if box == (0, 0, width, height) else image.crop(box)


def fit_array(pixels: Pixels, fit: ResizeSpec | None, shown: tuple[int, int] | None = None) -> Pixels:
    size = pixels.shape[:2]
    if fit is None or fit.target(*size) == size == (shown or size):
        return pixels
    return np.asarray(fit_pillow(Image.fromarray(pixels), fit, shown))


def resize(pixels: torch.Tensor, fit: ResizeSpec) -> torch.Tensor:
    """Antialiased bicubic for [..., 3, H, W]: Pillow's, bit for bit, on uint8, and torch's on floats.

    Floats are not clamped, so a sharp edge can overshoot the input's range a little.
    """
    if pixels.ndim < 3 or pixels.shape[-3] != 3:
        raise SampleError(
            f"resizing needs pixels shaped [..., 3, H, W], not {list(pixels.shape)}. Put the channels there.",
            kind="shape",
        )
    if pixels.dtype != torch.uint8 and not pixels.is_floating_point():
        raise SampleError(f"resizing needs uint8 or floats, not {pixels.dtype}. Cast first.", kind="dtype")
    *leading, _, height, width = pixels.shape
    scaled, rows, columns = fit.plan(height, width)
    target = fit.target(height, width)
    if target == (height, width):
        return pixels
    flat = pixels.reshape(-1, 3, height, width)
    if pixels.dtype == torch.uint8:
        fitted = np.empty((len(flat), *target, 3), np.uint8)
        for place, picture in enumerate(flat.permute(0, 2, 3, 1)):
            # Pillow takes several times as long to gather pixels that are not contiguous.
            fitted[place] = fit_array(picture.contiguous().numpy(force=True), fit)
        result = torch.from_numpy(fitted).permute(0, 3, 1, 2)
    else:
        wide = flat.to(torch.promote_types(flat.dtype, torch.float32))  # no 16-bit kernel on the CPU
        result = torch.nn.functional.interpolate(wide, scaled, mode="bicubic", antialias=True)
        result = result[..., rows, columns]
    return result.to(pixels).reshape(*leading, 3, *target)
