"""Stages that decode, resize and flip images, as uint8 with the channels before the height."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch

from ...core.arguments import as_list
from ...core.optional import skips_absent_files
from ...core.rows import Rows, channel_dim
from ...core.stage import Declaration, Fields, RowsStage
from ...errors import SampleError
from ...formats.image import Channels, image_size, read_image
from ...formats.pixels import ResizeSpec, resize, to_rgb
from ...tensors.computed import Constant
from ...tensors.lazy import Tensorlike
from .framing import (
    Crop,
    Framed,
    Framing,
    FramingReport,
    Range,
    ReportFields,
    ResizeMode,
    SizeOrColumns,
    as_flip,
    flips_in,
)


@dataclass(frozen=True)
class Resize(Framed):
    """Scale, crop and mirror pixels [..., C, H, W], by antialiased bicubic (Pillow's, for uint8).

        pipe.resize(["image", "mask"], 512, crop="random", flip=0.5, to_range=(-1, 1))

    Args:
        fields: the fields that get the same crop and flip, with 3, 4 or 1 channels. Beside a field with colours, one
            with a single channel is a mask, which must have that field's proportions.
        size: a side, (height, width), or a list of those pairs, of which the nearest in aspect ratio is taken. It may
            also name two columns, or one that ends with a height and a width, as the shape from `probe` does.
        mode: "cover" keeps the aspect ratio and crops the excess; "stretch" scales each side separately
        crop: the position of the crop, "center" or "random"
        flip: the probability of swapping left and right, or a column of true and false, as `variants` makes
        to_range: the values of black and white, such as (-1, 1), to turn uint8 into float32. Masks and alpha channels
            then go from 0 to 1. A mapping gives each field that it names a range of its own.
        report: a field for a dict of what was done to the first field: `original_size` and `size` as (height, width),
            the crop's `offset` as (top, left) in the scaled and mirrored picture, and `flipped`. A mapping such as
            `{"crop_top_lefts": "offset"}` makes a field of each item instead.
    """

    fields: Fields
    size: SizeOrColumns
    mode: ResizeMode = "cover"
    _: KW_ONLY
    crop: Crop = "center"
    flip: float | str = 0.0
    to_range: Range | Mapping[str, Range | None] | None = None
    report: ReportFields = None

    def declare(self) -> Declaration:
        fields = as_list(self.fields)
        return Declaration([*fields, *self.framing_columns()], [*fields, *self.report_fields()], needs_values=True)

    def noise_key(self) -> Sequence[str]:
        return [self.stage_name(), *as_list(self.fields)]

    def run(self, rows: Rows) -> None:
        framings, reports = self.framings(rows), list[FramingReport]()
        columns = {name: rows.tensors(name) for name in rows.require_names(as_list(self.fields))}
        for name in self.to_range if isinstance(self.to_range, Mapping) else ():
            self.require(name in columns, f"to_range names {name!r}, which is not among the fields")
        pictures = next((values for values in columns.values() if tuple(values[0].shape[-3:-2]) != (1,)), None)
        for name, column in columns.items():
            values, is_mask = [], pictures is not None and tuple(column[0].shape[-3:-2]) == (1,)
            for framing, given, picture in zip(framings, rows.loaded(column), pictures or column, strict=True):
                fit: Any = framing.fit
                pixels = resize(given, _fit_like(fit, picture, given, name) if is_mask else fit)  # type: ignore[arg-type]
                values.append(pixels.flip(-1) if framing.flipped else pixels)
                if self.report and len(reports) < len(rows):
                    reports.append(framing.describe(given.shape[-2:], pixels))
            rows[name] = self.scale_to_range(name, values, is_mask)
        self.write_report(rows, reports)


def _fit_like(fit: ResizeSpec, picture: Tensorlike, mask: Tensorlike, name: str) -> ResizeSpec:
    """Return how to resize a mask so that it covers what it covered of `picture`. It may be stored at another scale."""
    (height, width), (mask_height, mask_width) = picture.shape[-2:], mask.shape[-2:]
    rounding = max(height, width, mask_height, mask_width)  # either may have been rounded by a pixel
    if fit.crop and abs(height * mask_width - width * mask_height) > max(rounding, 0.02 * height * mask_width):
        raise SampleError(
            f"{name!r} is {mask_height} high and {mask_width} wide, but its picture is {height} high and {width} wide, "
            "so one crop cannot fit both. Save the mask in the picture's proportions and orientation.",
            kind="shape",
        )
    return replace(fit, sizes=(fit.target(height, width),), like=(height, width))


@dataclass(frozen=True)
class Flip(RowsStage):
    """Mirror any tensors together, at random.

        pipe.flip(["image", "mask"], report="flipped")

    Args:
        fields: the fields to mirror
        p: the probability, or a column of true and false
        dim: the dimension to mirror
        report: a field that says whether they were mirrored

    To have a crop's offset follow the flip, use the argument `flip` of the stage that crops.
    """

    fields: Fields
    p: float | str = 0.5
    _: KW_ONLY
    dim: int = -1
    report: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "p", as_flip(self, "p", self.p))

    def is_random(self) -> bool:
        return not isinstance(self.p, str) and 0 < self.p < 1

    def declare(self) -> Declaration:
        fields, columns = as_list(self.fields), [self.p] if isinstance(self.p, str) else []
        return Declaration([*fields, *columns], [*fields, *as_list(self.report)])

    def noise_key(self) -> Sequence[str]:
        return [self.stage_name(), *as_list(self.fields)]

    def check_steps(self, rows: Rows) -> Iterator[RowsStage]:
        yield self if isinstance(self.p, str) else replace(self, p=0)

    def run(self, rows: Rows) -> None:
        hits, names = flips_in(rows, self.p), rows.require_names(as_list(self.fields))
        for name in names:
            values = rows.tensors(name)
            dims = [channel_dim(value.shape, self.dim) for value in values]
            loaded: Iterator[Any] = iter(rows.loaded([value for value, hit in zip(values, hits, strict=True) if hit]))
            rows[name] = [
                next(loaded).flip(dim) if hit else value for value, dim, hit in zip(values, dims, hits, strict=True)
            ]
        if self.report:
            rows[self.report] = hits


@dataclass(frozen=True)
class LoadImage(Framed):
    """Decode an image as a viewer shows it, as uint8 [3, H, W], and bring it to a size.

        pipe.load_image("path", to="image", size=512, crop="random", to_range=(-1, 1))
        pipe.load_image("mask", channels="L")

    Args:
        field: the field with the image's path or bytes
        to: the field for the pixels; by default `field`
        size, mode, crop, flip, to_range, report: as for `resize`
        background: the colour to lay a transparent image over: a name, "#rrggbb" or three levels. None drops the alpha
            channel, which shows the colours that are stored under clear pixels.
        icc: convert to sRGB from the file's ICC profile, or from the wide gamut that it is tagged with
        tone_map: convert HDR (HLG or PQ) to SDR. False gives the stored signal, which looks washed out.
        channels: "RGB"; "RGBA" for the stored colours and the alpha channel, which is opaque if the file has none; "A"
            for that alone; or "L" for a mask's stored grey levels, which are 0 where it is clear unless `background`
            is None. To crop and flip a mask with its image, load both without a size, and give both to one `resize`.
    """

    field: str
    _: KW_ONLY
    to: str | None = None
    size: SizeOrColumns | None = None
    mode: ResizeMode = "cover"
    crop: Crop = "center"
    flip: float | str = 0.0
    to_range: tuple[float, float] | None = None
    report: ReportFields = None
    background: str | Sequence[int] | None = "white"
    icc: bool = True
    tone_map: bool = True
    channels: Channels = "RGB"

    def __post_init__(self) -> None:
        super().__post_init__()
        to_rgb(self.background)

    def declare(self) -> Declaration:
        return Declaration(
            [self.field, *self.framing_columns()], [self.to or self.field, *self.report_fields()], loads=True
        )

    def noise_key(self) -> Sequence[str]:
        return [self.stage_name(), self.to or self.field]

    @skips_absent_files
    def run(self, rows: Rows) -> None:
        blank = rows.check is not None and rows.check.headers_only
        colours: dict[str, Any] = {"icc": self.icc, "tone_map": self.tone_map, "background": to_rgb(self.background)}

        def load_one(sample: tuple[Any, Framing]) -> tuple[Tensorlike, FramingReport]:
            source, framing = sample
            file = rows.open(self.field, source, whole=not blank)
            pixels: Tensorlike
            if blank:
                pixels = blank_pixels((), image_size(file), framing.fit, len(self.channels))
            else:
                pixels = read_image(file, framing.fit, channels=self.channels, **colours)
                pixels = pixels.flip(-1) if framing.flipped else pixels
            return pixels, framing.describe(image_size(file), pixels) if self.report else {}

        samples = list(zip(rows[self.field], self.framings(rows), strict=True))
        values, reports = zip(*rows.storage.each(load_one, samples), strict=True)
        rows[self.to or self.field] = list(self.scale_to_range(self.field, values))
        self.write_report(rows, reports)


def blank_pixels(leading: Sequence[int], size: tuple[int, int], fit: ResizeSpec | None, channels: int = 3) -> Constant:
    return Constant(0, (*leading, channels, *(fit.target(*size) if fit else size)), torch.uint8)
