"""The arguments that the pixel stages share: size, crop, flip, value range and report."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar, Literal, NamedTuple

import torch

from ...core.arguments import as_list, conform
from ...core.rows import Rows
from ...core.stage import RowsStage
from ...errors import RecipeError, SampleError
from ...formats.pixels import ResizeSpec
from ...messages import suggest
from ...tensors.computed import Affine
from ...tensors.lazy import Tensorlike
from ...tensors.tree import TENSORS, materialize

Size = int | tuple[int, int] | Sequence[tuple[int, int]]
SizeOrColumns = Size | str | tuple[str, str]
ResizeMode = Literal["stretch", "cover"]
Crop = Literal["center", "random"]
ReportFields = str | Mapping[str, str] | None
FramingReport = dict[str, Any]
Range = tuple[float, float]


def resize_spec_for(size: Size | None, mode: ResizeMode) -> ResizeSpec | None:
    if size is None:
        return None
    size = (size, size) if isinstance(size, int) else size
    sizes = [size] if size and isinstance(size[0], int) else size
    return ResizeSpec(tuple(map(tuple, sizes)), mode == "cover")  # type: ignore[arg-type]


def cells_in(rows: Rows, name: str, convert: Callable[[Any], Any], wanted: str) -> list[Any]:
    """Convert each sample's value of `name`. If `convert` gives None or raises a `RecipeError`, the sample is bad."""

    def checked(value: Any) -> Any:
        value = materialize(value).tolist() if isinstance(value, TENSORS) else value
        with suppress(RecipeError):
            if (result := convert(value)) is not None:
                return result
        raise SampleError(f"{name!r} is {value!r:.60}, where {wanted} is needed. Correct it, or filter it out.")

    return [checked(value) for value in rows[name]]


def counts_in(rows: Rows, name: str, last: int = 0) -> list[Any]:
    """Return each sample's positive integer in the column `name`, or the `last` numbers of its list."""

    def convert(value: Any) -> Any:
        numbers = conform(value if last else [value], list[int], name)[-last:]
        if len(numbers) >= last and min(numbers) > 0:
            return numbers if last else numbers[0]
        return None

    return cells_in(rows, name, convert, "a height and a width" if last else "a whole number above 0")


def as_flip(stage: RowsStage, name: str, value: float | str) -> float | str:
    """Return the argument `name` as a probability or a column's name."""
    with suppress(RecipeError):  # "0.5" is a number, not a column
        value = conform(value, float, name)
    stage.require(isinstance(value, str) or 0 <= value <= 1, f"{name} is a probability between 0 and 1, or a column")
    return value


def flips_in(rows: Rows, flip: float | str, *purpose: str) -> list[bool]:
    """Return whether each sample is mirrored, by the probability or the column `flip`."""

    def convert(value: Any) -> bool:
        return conform(value, bool | Literal[0, 1, "0", "1"], "flip") in (True, "1")

    if isinstance(flip, str):
        return cells_in(rows, flip, convert, "true or false")
    return [rng.uniform() < flip for rng in rows.rngs(*purpose)] if flip else [False] * len(rows)


class Framing(NamedTuple):
    """The resize and the flip that were chosen for one sample."""

    fit: ResizeSpec | None
    flipped: bool

    def describe(self, original: Sequence[int], pixels: Tensorlike) -> FramingReport:
        top = left = 0
        if self.fit is not None and self.fit.crop:
            (_, width), rows, columns = replace(self.fit, sizes=(pixels.shape[-2:],)).plan(*original)  # type: ignore[arg-type]
            top, left = rows.start, width - columns.stop if self.flipped else columns.start
        pairs = {"original_size": original, "offset": (top, left), "size": pixels.shape[-2:]}
        return {name: torch.tensor(pair, device="cpu") for name, pair in pairs.items()} | {"flipped": self.flipped}


class Framed(RowsStage):
    """The base class of stages that resize, crop and flip. A subclass declares these fields in the order it needs."""

    size: SizeOrColumns | None
    mode: ResizeMode
    crop: Crop
    flip: float | str
    to_range: Range | Mapping[str, Range | None] | None
    report: ReportFields

    report_items: ClassVar[Sequence[str]] = "original_size", "offset", "size", "flipped"

    def __post_init__(self) -> None:
        with suppress(RecipeError):  # "256" is a number, not a column
            object.__setattr__(self, "size", conform(self.size, Size | None, "size"))
        if not self.size_columns():
            resize_spec_for(self.size, self.mode)  # type: ignore[arg-type]
        covers = self.size is not None and self.mode == "cover"
        self.require(self.crop == "center" or covers, "a crop needs a size, and mode='cover'")
        object.__setattr__(self, "flip", as_flip(self, "flip", self.flip))
        for given in self.to_range.values() if isinstance(self.to_range, Mapping) else [self.to_range]:
            low, high = given or (0, 1)
            self.require(-math.inf < low < high < math.inf, "to_range is (black, white), such as (-1, 1)")
        for item in self.report.values() if isinstance(self.report, Mapping) else ():
            self.require(
                item in self.report_items, f"it cannot report {item!r}. {suggest(item, self.report_items)[:-1]}"
            )

    def is_random(self) -> bool:
        return self.crop == "random" or (not isinstance(self.flip, str) and 0 < self.flip < 1)

    def framing_columns(self) -> list[str]:
        """Return the columns that `size` and `flip` name."""
        return [name for name in (*as_list(self.size), self.flip) if isinstance(name, str)]

    def size_columns(self) -> list[str]:
        return [name for name in as_list(self.size) if isinstance(name, str)]

    def report_fields(self) -> list[str]:
        return list(self.report) if isinstance(self.report, Mapping) else as_list(self.report)

    def framings(self, rows: Rows) -> list[Framing]:
        fits: list[ResizeSpec | None]
        if names := self.size_columns():
            if len(names) == 1:
                sizes = counts_in(rows, names[0], last=2)
            else:
                sizes = list(zip(*(counts_in(rows, name) for name in names), strict=True))
            fits = [resize_spec_for(size, self.mode) for size in sizes]
        else:
            fits = [resize_spec_for(self.size, self.mode)] * len(rows)  # type: ignore[arg-type]
        if self.crop == "random":
            offsets = [(rng.uniform(), rng.uniform()) for rng in rows.rngs("crop")]
            fits = [fit and replace(fit, place=offset) for fit, offset in zip(fits, offsets, strict=True)]
        return list(map(Framing, fits, flips_in(rows, self.flip, "flip")))

    def scale_to_range(self, name: str, values: Sequence[Tensorlike], is_mask: bool = False) -> Sequence[Tensorlike]:
        """Apply `to_range`. A mask that it does not name goes from 0 to 1, and so does an alpha channel."""
        bounds = self.to_range
        if isinstance(bounds, Mapping):
            bounds = bounds.get(name)
        elif bounds and is_mask:
            bounds = (0, 1) if values[0].dtype == torch.uint8 else None
        if bounds is None:
            return values
        if other := next((value.dtype for value in values if value.dtype != torch.uint8), None):
            raise SampleError(f"to_range needs uint8, and {name!r} is {other}. Use normalize.", kind="dtype")
        ranges = torch.tensor([bounds] * 3 + [(0, 1)], dtype=torch.float64, device="cpu")
        low, high = ranges.T.reshape(2, 4, 1, 1) if values[0].shape[-3] == 4 else ranges[0]
        terms = (-low * 255).div(high - low).float(), torch.full_like(low, 255).div(high - low).float(), 1.0
        return [Affine(value, terms, torch.float32) for value in values]

    def write_report(self, rows: Rows, reports: Sequence[FramingReport]) -> None:
        if isinstance(self.report, str):
            rows[self.report] = reports
        elif self.report:
            rows.columns |= {field: [values[item] for values in reports] for field, item in self.report.items()}
