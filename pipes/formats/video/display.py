"""Converts a decoded frame to what a player shows: upright, with square pixels, and in sRGB."""

import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from operator import is_
from typing import NamedTuple, cast

import av
import numpy as np
from PIL import Image

from ...errors import SampleError
from ..colour import ColourSpace
from ..image import in_srgb, opened_image
from ..pixels import Pixels, ResizeSpec, Rgb, check_size, on_background
from .container import Clip
from .filters import Filters, Scaler

FrameSize = tuple[int, int]  # (height, width)

_DROP_NEWER_SIDE_DATA = [f"sidedata=mode=delete:type={kind}" for kind in range(15, 48)]  # 15: a colour profile
_ASPECT_TOLERANCE = 0.01  # Encoders compensate for an even width with ratios such as 1280:1281, which count as square.

# FFmpeg's numbers for colour matrices.
_RGB, _BT709, _UNTAGGED, _YCGCO, _BT2020 = 0, 1, 2, 8, 9
_SWSCALE_MATRICES = (_RGB, _BT709, _UNTAGGED, 4, 5, 6, 7, _BT2020)
_FROM_PRIMARIES = (12, 13)
_WIDE_GAMUT = {10: "BT.2020 with constant luminance", 11: "SMPTE 2085", 14: "ICtCp"}
_FULL_RANGE = 2

_IMAGE_FORMATS = ("apng", "png_pipe", "jpeg_pipe", "webp_pipe", "tiff_pipe")  # these may hold an ICC profile


class Orientation(NamedTuple):
    """Says how to make a stored frame upright: swap its axes, then step through each by 1 or -1."""

    swap: bool = False
    down: int = 1
    across: int = 1

    @classmethod
    def of(cls, frame: av.VideoFrame) -> "Orientation":
        # Before release 19, PyAV frees a PNG's colour profile twice once it has listed it, and some releases
        # fail on newer kinds of side data, such as a phone's Dolby Vision.
        side_data = None
        with suppress(ValueError):
            side_data = frame.side_data if frame.format.name.startswith("yuv") else None
        if side_data is None:
            side_data = Filters().apply(frame, *_DROP_NEWER_SIDE_DATA).side_data
        entries = (side_data[index] for index in range(len(side_data)))  # names work only in some releases
        matrix = next((entry for entry in entries if getattr(entry.type, "name", "") == "DISPLAYMATRIX"), None)
        if matrix is None:
            return cls()
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))  # x' = ax + cy, y' = bx + dy
        swap = abs(b) > abs(a)
        down, across = (b, c) if swap else (d, a)
        return cls(swap, -1 if down < 0 else 1, -1 if across < 0 else 1)

    @property
    def mirrors(self) -> bool:
        return self.swap == (self.down == self.across)

    def size(self, height: int, width: int) -> FrameSize:
        return (width, height) if self.swap else (height, width)

    def apply(self, pixels: Pixels) -> Pixels:
        return (pixels.swapaxes(0, 1) if self.swap else pixels)[:: self.down, :: self.across]


def clip_size(clip: Clip, square_pixels: bool) -> FrameSize:
    """Return the clip's (height, width) before any rotation."""
    return _squared(clip.height, clip.width, clip.pixel_aspect if square_pixels else 1)


def _squared(height: int, width: int, pixel_aspect: float) -> FrameSize:
    is_plausible = 0.1 <= pixel_aspect <= 10  # Other values are damage.
    if not is_plausible or math.isclose(pixel_aspect, 1, rel_tol=_ASPECT_TOLERANCE):
        return height, width
    return height, max(round(width * pixel_aspect), 1)


class Display:
    """Renders a clip's frames, all at one size.

    It scales in the stored colour space, so that only the pixels of the result are converted to RGB.
    """

    def __init__(
        self,
        clip: Clip,
        fit: ResizeSpec | None,
        *,
        square_pixels: bool,
        icc: bool,
        tone_map: bool,
        background: Rgb | None,
    ) -> None:
        self._clip, self._fit, self._background, self._icc = clip, fit, background, icc
        self.colour_space = ColourSpace.to_convert(clip.primaries, clip.transfer, icc=icc, tone_map=tone_map)
        self.profile = None
        if icc and clip.format in _IMAGE_FORMATS:
            with opened_image(clip.file, whole=False) as image:
                self.profile = image.info.get("icc_profile")
        self._size, self._shown = clip_size(clip, square_pixels), clip_size(clip, True)
        self._scaler, self._flattener = Scaler(), Scaler()
        self._layout: tuple[Orientation, ResizeSpec, FrameSize] | None = None
        self.upright = self._shown  # final once `plan` has run
        self._planar = self._reserved = np.empty(0, np.uint8)  # new memory for each frame would cost page faults
        self._count, self._rendered = 0, list[Pixels]()

    def plan(self, orientation: Orientation) -> tuple[ResizeSpec, FrameSize]:
        """Return how to resize every frame, and the upright size at which a player shows the clip."""
        size = orientation.size(*self._size)
        check_size(*size, "the video")
        fit = replace(self._fit, sizes=(self._fit.target(*size),)) if self._fit else ResizeSpec((size,), False)
        self.upright = orientation.size(*self._shown)
        return fit, self.upright

    def has_clip_aspect(self, frame: av.VideoFrame) -> bool:
        """Return whether the frame has the aspect ratio that the clip starts with."""
        return self._deviating_size(frame) is None

    def reserve(self, count: int) -> None:
        """Put the next `count` frames side by side, so that `stacked` need not copy them again."""
        self._count, self._rendered = count, []

    def render(self, frame: av.VideoFrame) -> Pixels:
        pixels, place = self._shown_pixels(frame), len(self._rendered)
        if place >= self._count:
            return pixels.copy("K")
        if not place:
            self._reserved = np.empty((self._count, 3, *pixels.shape[:2]), np.uint8)
        self._rendered.append(self._reserved[place].transpose(1, 2, 0))
        self._rendered[place][:] = pixels
        return self._rendered[place]

    def stacked(self, frames: Sequence[Pixels]) -> Pixels:
        """Return frames as [F, 3, H, W]."""
        if len(frames) == len(self._rendered) == self._count and all(map(is_, frames, self._rendered)):
            return self._reserved
        out = np.empty((len(frames), 3, *frames[0].shape[:2]), np.uint8)
        return np.stack([frame.transpose(2, 0, 1) for frame in frames], out=out)

    def _shown_pixels(self, frame: av.VideoFrame) -> Pixels:
        """Return a frame's pixels, which the next call may overwrite."""
        if self._layout is None:
            orientation = Orientation.of(frame)
            self._layout = orientation, *self.plan(orientation)
        orientation, fit, shown = self._layout
        frame_size = self._deviating_size(frame)
        frame_size = frame_size and orientation.size(*frame_size)
        size, rows, columns = fit.plan(*frame_size or shown)
        if frame_size is None or fit.crop:
            return orientation.apply(self._rgb(frame, *orientation.size(*size)))[rows, columns]
        # Letterbox a frame of another aspect ratio, as a player does.
        zoom = min(shown[0] / frame_size[0], shown[1] / frame_size[1])
        height, width = (max(round(size[axis] * frame_size[axis] * zoom / shown[axis]), 1) for axis in (0, 1))
        top, left = (size[0] - height) // 2, (size[1] - width) // 2
        window = np.full((*size, 3), self._background if self.needs_background(frame) else 0, np.uint8)
        pixels = self._rgb(frame, *orientation.size(height, width))
        window[top : top + height, left : left + width] = orientation.apply(pixels)
        return window

    def _deviating_size(self, frame: av.VideoFrame) -> FrameSize | None:
        """Return the frame's displayed size if its aspect ratio differs from the clip's, or else None."""
        height, width = _squared(frame.height, frame.width, self._clip.pixel_aspect_of(frame))
        if math.isclose(width / height, self._shown[1] / self._shown[0], rel_tol=_ASPECT_TOLERANCE):
            return None
        return height, width

    def needs_background(self, frame: av.VideoFrame) -> bool:
        layout = frame.format
        return bool(self._background) and (layout.has_palette or any(part.is_alpha for part in layout.components))

    def _rgb(self, frame: av.VideoFrame, height: int, width: int) -> Pixels:
        if self._icc and frame.colorspace in _WIDE_GAMUT:
            raise SampleError(
                f"the clip's colours are stored as {_WIDE_GAMUT[frame.colorspace]}, which cannot be converted. Encode "
                "it again, or pass icc=False to read it as plain BT.2020, which shifts saturated colours."
            )
        if not (self._background and self.needs_background(frame)):
            return self._in_srgb(self._scaler, frame, height, width)
        # Blend before scaling, or the colours under transparent pixels would bleed into the edges.
        image = Image.fromarray(self._scaled(self._flattener, frame, frame.height, frame.width, "rgba"))
        alpha = image.getchannel("A")
        if self.colour_space or self.profile:
            image = Image.fromarray(self._in_srgb(self._flattener, frame, frame.height, frame.width))
        frame = av.VideoFrame.from_ndarray(np.asarray(on_background(image, alpha, self._background)), "rgb24")
        return self._scaled(self._scaler, frame, height, width, "rgb24")

    def _in_srgb(self, scaler: Scaler, frame: av.VideoFrame, height: int, width: int) -> Pixels:
        if self.colour_space:  # 8 bits of an HDR signal would show bands
            return self.colour_space.to_srgb(self._scaled(scaler, frame, height, width, "rgb48le"))
        pixels = self._scaled(scaler, frame, height, width, "rgb24")
        return np.asarray(in_srgb(Image.fromarray(pixels), self.profile)) if self.profile else pixels

    def _scaled(self, scaler: Scaler, frame: av.VideoFrame, height: int, width: int, layout: str) -> Pixels:
        ycgco = frame.colorspace == _YCGCO and not frame.format.is_rgb and len(frame.format.components) > 2
        # swscale writes planes five times faster. Its values are the same unless it interpolates between two rows.
        by_planes = layout == "rgb24" and "420p" in frame.format.name and frame.height >= 32
        with _with_supported_matrix(frame, self._clip):
            result = scaler.scale(frame, height, width, "yuva444p" if ycgco else "gbrp" if by_planes else layout)
        if ycgco:
            return _from_ycgco(result)[..., : 4 if layout == "rgba" else 3]
        if by_planes:
            green, blue, red = _planes(result)
            if self._planar.shape != (3, height, width):
                self._planar = np.empty((3, height, width), np.uint8)
            return np.stack([red, green, blue], out=self._planar).transpose(1, 2, 0)
        return cast(Pixels, result.to_ndarray())


@contextmanager
def _with_supported_matrix(frame: av.VideoFrame, clip: Clip) -> Iterator[None]:
    """Temporarily tag the frame with the nearest colour matrix that swscale supports."""
    matrix = frame.colorspace
    if matrix in _FROM_PRIMARIES:
        frame.colorspace = {1: _BT709, 9: _BT2020}.get(clip.context.color_primaries, _UNTAGGED)
    elif matrix not in _SWSCALE_MATRICES or (matrix == _RGB and not frame.format.is_rgb):
        frame.colorspace = _BT2020 if matrix in _WIDE_GAMUT else _UNTAGGED
    try:
        yield
    finally:
        frame.colorspace = matrix


def _planes(frame: av.VideoFrame) -> list[Pixels]:
    """Return views of a frame's full-size planes of bytes."""
    rows = [np.frombuffer(cast(bytes, plane), np.uint8).reshape(-1, plane.line_size) for plane in frame.planes]
    return [plane[:, : frame.width] for plane in rows]


def _from_ycgco(frame: av.VideoFrame) -> Pixels:
    """Convert four full-size YCgCo and alpha planes to RGBA. swscale has no similar matrix."""
    y, green, orange, alpha = (plane.astype(np.float32) for plane in _planes(frame))
    green, orange = green - 128, orange - 128
    if frame.color_range != _FULL_RANGE:
        y, green, orange = (y - 16) * (255 / 219), green * (255 / 224), orange * (255 / 224)
    rgba = np.dstack([y - green + orange, y + green, y - green - orange, alpha])
    return cast(Pixels, rgba.round().clip(0, 255).astype(np.uint8))
