"""Images and video frames, as uint8 RGB with the channels before the height."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import torch

from ...core.arguments import as_list
from ...core.rng import Rng
from ...core.rows import Rows, spread
from ...core.stage import Declaration, Fields, RowsStage
from ...formats.image import image_size, read_image
from ...formats.pixels import Fit, resize, to_rgb
from ...formats.video import read_frames, video_info
from ...formats.video.sampling import METHODS, frame_indices
from ...messages import suggest
from ...storage import File
from ...tensors.computed import Constant

Size = int | tuple[int, int] | Sequence[tuple[int, int]]
Mode = Literal["stretch", "cover"]


def fit_for(size: Size | None, mode: Mode) -> Fit | None:
    if size is None:
        return None
    sizes = [(size, size)] if isinstance(size, int) else [size] if size and isinstance(size[0], int) else size
    return Fit(tuple(map(tuple, sizes)), mode == "cover")  # type: ignore[arg-type]


@dataclass(frozen=True)
class Resize(RowsStage):
    """Bring the pixels [..., 3, H, W] of `fields` to `size`, by antialiased bicubic (Pillow's, for uint8).

    `size` is a side, (height, width), or a list of those pairs, of which the nearest in aspect ratio is taken.
    `mode` "stretch" scales each side; "cover" keeps the aspect ratio and crops the centre.
    """

    fields: Fields
    size: Size
    mode: Mode = "stretch"

    def __post_init__(self) -> None:
        fit_for(self.size, self.mode)

    def declare(self) -> Declaration:
        return Declaration(as_list(self.fields), as_list(self.fields), needs_values=True)

    def run(self, rows: Rows) -> None:
        fit = fit_for(self.size, self.mode)
        assert fit is not None
        for name in rows.names(as_list(self.fields)):
            rows[name] = [resize(pixels, fit) for pixels in rows.loaded(rows.tensors(name))]  # type: ignore[arg-type]


@dataclass(frozen=True)
class _Pixels(RowsStage):
    field: str
    _: KW_ONLY
    to: str | None = None
    size: Size | None = None
    mode: Mode = "stretch"
    background: str | Sequence[int] | None = None

    def __post_init__(self) -> None:
        fit_for(self.size, self.mode)
        to_rgb(self.background)

    def declare(self) -> Declaration:
        return Declaration([self.field], [self.to or self.field], loads=True)

    def steps_for_check(self, rows: Rows, quick: bool, way: int) -> Iterator[RowsStage]:
        yield _Blank(self) if quick else self

    def stored_shape(self, file: File) -> tuple[int, ...]:
        """Of what it would give without `size`, from the header."""
        raise NotImplementedError


@dataclass(frozen=True)
class _Blank(RowsStage):
    """Gives blank pixels of the shape that `stage` would give."""

    stage: _Pixels

    def stage_label(self) -> str:
        return self.stage.stage_label()

    def declare(self) -> Declaration:
        return self.stage.declare()

    def run(self, rows: Rows) -> None:
        stage, fit = self.stage, fit_for(self.stage.size, self.stage.mode)
        shapes = spread(rows[stage.field], rows.read(stage.field, stage.stored_shape))
        fitted = [(*shape[:-2], *fit.target(*shape[-2:])) if fit else shape for shape in shapes]
        rows[stage.to or stage.field] = [Constant(0, shape, torch.uint8) for shape in fitted]


@dataclass(frozen=True)
class LoadImage(_Pixels):
    """Put the image whose path or bytes are in `field` in `to` (default: `field`), upright, as uint8 [3, H, W].

    `size` and `mode` are those of `resize`. Transparency is dropped, unless `background` gives a colour to lay the
    image over: a name, "#rrggbb" or three levels. `icc` converts from the image's colour profile to sRGB.
    """

    _: KW_ONLY
    icc: bool = False

    def stored_shape(self, file: File) -> tuple[int, ...]:
        return 3, *image_size(file)

    def run(self, rows: Rows) -> None:
        fit, color = fit_for(self.size, self.mode), to_rgb(self.background)
        images = rows.read(self.field, lambda file: read_image(file, fit, icc=self.icc, background=color), whole=True)
        rows[self.to or self.field] = spread(rows[self.field], images)


@dataclass(frozen=True)
class DecodeFrames(_Pixels):
    """Put `num_frames` of the clip in `field` in `to` (default: `field`), upright, as uint8 [F, 3, H, W].

    Of n frames, `method` "uniform" takes linspace(0, n - 1) rounded down, "random" a sorted choice, "stride"
    every (n // F)-th, and "clip" consecutive ones from a random start; a short clip repeats frames. `indices`
    names the frames instead. `max_seconds` samples from the clip's start only. `size` and `mode` are those of
    `resize`, and cost less here. `background` is that of `load_image`. `square_pixels` gives a clip whose pixels
    are not square the width that a player shows it at. Animated GIF, WebP and PNG files are clips too.
    """

    num_frames: int = 8
    _: KW_ONLY
    method: str = "uniform"
    indices: Sequence[int] | None = None
    max_seconds: float | None = None
    backend: Literal["av", "decord"] = "av"
    square_pixels: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.method in METHODS, f"there is no such method. {suggest(self.method, METHODS)[:-1]}")
        self.require(self.num_frames > 0 and self.indices != [], "ask for at least one frame")
        self.require(self.max_seconds is None or self.max_seconds > 0, "max_seconds must be above 0")
        self.require(self.background is None or self.backend == "av", "a background needs the default, backend='av'")

    def is_random(self) -> bool:
        return self.indices is None and METHODS[self.method] in ("random", "clip")

    def noise_key(self) -> Sequence[str]:
        return [self.stage_name(), self.to or self.field]

    def stored_shape(self, file: File) -> tuple[int, ...]:
        return len(self.indices or range(self.num_frames)), 3, *video_info(file, square_pixels=self.square_pixels)[1:]

    def run(self, rows: Rows) -> None:
        fit = fit_for(self.size, self.mode)

        def decode(sample: tuple[object, Rng]) -> torch.Tensor:
            def pick(count: int) -> Sequence[int]:
                draw = copy.copy(sample[1]).integers  # it may be asked twice
                return self.indices or frame_indices(self.method, count, self.num_frames, draw)

            file = rows.open(self.field, sample[0], whole=True)
            return read_frames(
                file,
                pick,
                fit=fit,
                max_seconds=self.max_seconds,
                backend=self.backend,
                square_pixels=self.square_pixels,
                background=to_rgb(self.background),
            )

        samples = list(zip(rows[self.field], rows.rngs(), strict=True))
        rows[self.to or self.field] = rows.storage.each(decode, samples)
