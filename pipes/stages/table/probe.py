"""The `probe` stage reads shapes and small values from files into the table, for buckets and filters."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from ...core.arguments import as_list, call
from ...core.aspect_buckets import aspect_buckets
from ...core.columns import typed_column
from ...core.context import TableContext
from ...core.names import Keys, find_key, is_glob, matching, select_keys
from ...core.optional import is_optional
from ...core.stage import Declaration, Fields, TableStage
from ...core.table import Table, rows_where
from ...errors import SampleError
from ...formats.built_in import Audio, Video
from ...formats.pixels import ResizeSpec
from ...formats.registry import Format, UnknownFormat, call_with_format, format_named, with_declared_size
from ...formats.signature import formats_signature
from ...formats.video import video_timing
from ...progress import progress
from ...storage import File, Storage, paths
from ...tensors.tree import TENSORS, from_numpy, materialize, tensors
from ..load.framing import Size, resize_spec_for

MAX_VALUES = 4096  # the most elements of a tensor that one cell may hold
_FILES_PER_UPDATE = 1024
_AUDIO_FACTS = "sample_rate", "channels", "audio_seconds", "has_audio"

Cells = dict[str, list[Any]]  # one file's values by column: one for each of its rows, or one for all
ProbeResult = tuple[Cells | None, SampleError | None]  # a bad file has both if its cells are known all the same


@dataclass(frozen=True)
class Probe(TableStage):
    """Bring each file's shape, or small values stored in it, into the table. They are read once and cached.

        pipe.probe("path", "latents").batch(4, by="shape")
        pipe.probe("path", columns=["frames", "seconds"], fps=16).filter({"seconds": {"ge": 2}})

    A shape is that of a tensor, an image's (height, width), a clip's (frames, height, width) or a sound's
    (channels, samples). A file is read again when it changes, when this library is upgraded, and when the code of a
    registered format is edited.

    Args:
        field: the column with the file's path
        key: the tensor, where a file has several
        to: the column for the shape. A list of names gives each size a column.
        size: a list of (height, width), of which the nearest replaces the file's size, as `resize` picks it.
            `lp.aspect_buckets` makes such a list; in YAML, give its arguments, as in `{resolution: 1024}`.
        allow_pickle: as for `load_torch`
        columns: stored values to add in place of the shape: names, globs or a mapping, like the `keys` of `load_torch`.
            One name takes all of a file that has no keys, such as a caption. A clip has frames, height, width, fps and
            seconds. A clip or an audio file has has_audio, sample_rate, channels and audio_seconds, which are 0 without
            sound. An audio file has seconds too, also if it is a WebM or an MP4.
        format, encoding: as for `load_file`. `format="video"` takes an image, animated or not, as a clip.
        every: `key` is a glob that any number of tensors may match, and the column is the text of all their shapes,
            such as "4x8,4x16"
        fps: count a clip's frames at this rate, as `decode_frames` does
        square_pixels: as for `decode_frames`
        upscale: False gives a picture that is smaller than the nearest `size` a size of its own: each side that is too
            short is rounded down to a multiple of the step that all sizes share (of at most 64, if that is above 128)
    """

    field: str
    key: str | None = None
    _: KW_ONLY
    to: Fields = "shape"
    size: Size | Mapping[str, Any] | None = None
    allow_pickle: bool = False
    columns: Keys = None
    format: str | None = None
    encoding: str | None = None
    every: bool = False
    fps: float | None = None
    square_pixels: bool = True
    upscale: bool = True

    adds_columns_only = True

    def __post_init__(self) -> None:
        self.require(self.to and (self.columns is None or self.columns), "name the column to add")
        sized = self.size is not None and not {"height", "width"} <= set(self.declare().writes)
        for_shapes = self.key is not None or sized or self.to != "shape"
        self.require(self.fps is None or 0 < self.fps < math.inf, "fps must be above 0")
        self.require(self.columns is None or not for_shapes, "give columns alone, and probe again for a shape")
        self.require(
            not self.every or (self.key and not self.size and isinstance(self.to, str)), "every takes key and one `to`"
        )
        if isinstance(self.size, Mapping):
            object.__setattr__(self, "size", call(aspect_buckets, "size", (), self.size))
        self.require(self._fit or self.upscale, "upscale=False needs a size")
        if self.format is not None:
            format_named(self.format)

    @cached_property
    def _fit(self) -> ResizeSpec | None:
        return resize_spec_for(self.size, "cover")  # type: ignore[arg-type]

    def declare(self) -> Declaration:
        # No `reads`: it is allowed after the stage that loads its field.
        return Declaration(
            writes=list(self.columns) if isinstance(self.columns, Mapping) else as_list(self.columns or self.to)
        )

    def apply(self, table: Table, context: TableContext) -> Table:
        codes, names = table.codes(self.field)
        files = np.unique(codes[~table.drop_mask()]).tolist()
        results = dict(zip(files, self._probe(table, context, [names[code] for code in files]), strict=True))
        file_cells = [cells or {} for cells, _ in results.values()]
        # A file has one slot in the lists of values, or one per row where the rows of a shard may differ.
        counts = [max([1, *map(len, cells.values())]) for cells in file_cells]
        firsts, by_row = np.zeros(len(names), np.int64), np.zeros(len(names), bool)
        firsts[files], by_row[files] = np.cumsum(counts) - counts, np.array(counts) > 1
        row_column = table.row_columns.get(self.field)
        slots = firsts[codes] + (by_row[codes] * table.column(row_column).to_numpy() if row_column else 0)
        columns: Cells = {name: [] for cells in file_cells for name in cells}
        for name in columns:
            for cells, count in zip(file_cells, counts, strict=True):
                columns[name] += cells.get(name) or [None] * count
        shape_errors: dict[int, SampleError] = {}  # by slot
        if self.columns is None and columns and not self.every:
            columns = self._from_shapes(columns["shape"], shape_errors)
        elif columns and self._fit:
            sizes = self._in_buckets(list(zip(columns["height"], columns["width"], strict=True)), shape_errors)
            columns |= {name: [size and size[dim] for size in sizes] for dim, name in enumerate(["height", "width"])}
        file_errors = {code: error for code, (_, error) in results.items() if error}
        is_bad = np.isin(slots, list(shape_errors)) | np.isin(codes, list(file_errors))
        errors, keepable = {}, []
        for row in rows_where(is_bad & ~table.drop_mask()):
            error = shape_errors.get(slots[row]) or file_errors[codes[row]]
            errors[row] = SampleError(error.cause, file=error.file, kind=error.kind)
            if slots[row] not in shape_errors and results[codes[row]][0] is not None:
                keepable.append(errors[row])
        table = context.reject_rows(table, errors, "samples cannot be probed", keepable)
        for name in columns or self.declare().writes:
            self.require(self.columns is None or name not in (self.field, row_column), f"it would replace {name!r}")
            values = typed_column(name, columns.get(name) or [None] * (sum(counts) + 1))
            table = table.with_column(name, values.take(slots).combine_chunks())
        return table

    def _from_shapes(self, shapes: list[Any], shape_errors: dict[int, SampleError]) -> Cells:
        for slot, shape in enumerate(shapes):
            if shape is None:
                continue
            if (self._fit and len(shape) < 2) or not (isinstance(self.to, str) or len(shape) == len(self.to)):
                shape_errors[slot] = SampleError(f"its shape {shape} does not fit {self.describe()}.", kind="shape")
                shapes[slot] = None
        shapes = self._in_buckets(shapes, shape_errors) if self._fit else shapes
        if isinstance(self.to, str):
            return {self.to: shapes}
        return {name: [shape and shape[dim] for shape in shapes] for dim, name in enumerate(self.to)}

    def _in_buckets(self, shapes: list[Any], shape_errors: dict[int, SampleError]) -> list[Any]:
        """Replace the height and width at the end of each shape by those of its bucket."""
        assert self._fit is not None
        target = cache(self._fit.target if self.upscale else self._fit.target_within)
        found = [[*shape[:-2], *target(*shape[-2:])] if shape and all(shape[-2:]) else shape for shape in shapes]
        for slot, shape in enumerate(found):
            if shape and 0 in shape[-2:]:
                cause = f"its size {list(shapes[slot][-2:])} is too small for any bucket. Leave it out, or upscale it."
                shape_errors[slot], found[slot] = SampleError(cause, kind="shape"), None
        return found

    def _probe(self, table: Table, context: TableContext, names: list[str | None]) -> list[ProbeResult]:
        """Return the cells of each file, from the cache if the file has not changed."""
        root, storage = table.roots.get(self.field) or paths.normalize("."), context.storage
        is_shard, format = self.field in table.row_columns, self.format or table.formats.get(self.field)
        if self.field in table.roots:
            storage.check_cache_outside(root)
        opener = (format_named(format) if format else Format)()

        def read(name: str) -> Cells:
            file = opener.open_shard(storage, root, name)
            if name not in notes or notes[name][0] != file.stamp:
                shard = (storage, root, name) if is_shard else None
                try:
                    notes[name] = [file.stamp, call_with_format(file, partial(self._cells, file, shard), format)]
                except UnknownFormat as error:
                    raise file.bad(str(error).removeprefix(f"{file.path}: ")) from None
            return dict(notes[name][1])

        def recall(name: str) -> Cells | None:
            with suppress(SampleError, UnknownFormat):
                if name in notes:
                    return dict(notes[name][1])
                if self.columns is None:
                    file = with_declared_size(storage.open(paths.join(root, name)), format)
                    return call_with_format(file, partial(self._cells, file, None, first=is_shard), format)
            return None

        def probe(name: str | None) -> ProbeResult:
            if name is not None:
                return context.bad_files.read_or_recall(name, read, recall)
            if is_optional(table, self.field):
                return {}, None
            return None, SampleError(f"{self.field!r} is empty where a path is needed.", kind="missing")

        selection = (self.field, self.key, is_shard, self.columns)
        options = (format, self.encoding, self.every and self.to, self.fps, self.square_pixels)
        results: list[ProbeResult] = []
        with (
            context.notes(root, "probe", formats_signature(), *selection, *options) as notes,
            progress(f"Probing {self.field}", len(names)) as advance,
        ):
            for start in range(0, len(names), _FILES_PER_UPDATE):
                results += storage.each(probe, names[start : start + _FILES_PER_UPDATE])
                advance(len(results) - start)
        return results

    def _cells(self, file: File, shard: tuple[Storage, str, str] | None, kind: type[Format], first: int = 0) -> Cells:
        """Read a file's cells. A shape starts at the dimension `first`, or after the rows of a shard."""
        first = first or bool(shard)
        format = kind(self.allow_pickle, self.encoding)
        if not shard and (isinstance(format, Video) or (isinstance(format, Audio) and self.columns)):
            return self._clip_cells(file, has_picture=isinstance(format, Video))
        if self.columns is None and not shard and (shape := format.shape(file)) is not None:
            return {"shape": [list(shape)]}
        content = format.rows(*shard) if shard else format.read(file)
        if self.columns is not None:
            has_keys = isinstance(content, Mapping | list | tuple) or len(self.declare().writes) > 1
            keys = self.columns
            if isinstance(keys, Mapping) and isinstance(content, Mapping):  # a glob may match nothing, as in a list
                keys = {x: k for x, k in keys.items() if "." in k or not is_glob(k) or matching(k, map(str, content))}
            values = select_keys(content, keys, file.path) if has_keys else {self.declare().writes[0]: content}
            return {x: _cell(x, value, file, True) if shard else [_cell(x, value, file)] for x, value in values.items()}
        self.require(self.key or type(content) is dict or not isinstance(content, Mapping), "give the column as `key`")
        if self.every:
            found = matching(str(self.key), map(str, content if isinstance(content, Mapping) else ()))
            shapes = [_shape(find_key(content, key, file.path), file)[first:] for key in found]
            return {str(self.to): [",".join("x".join(map(str, shape)) for shape in shapes)]}
        value = content if self.key is None else find_key(content, self.key, file.path)
        if shard and isinstance(value, list):
            return {"shape": [_shape(row, file) for row in value]}
        return {"shape": [_shape(value, file)[first:]]}

    def _clip_cells(self, file: File, has_picture: bool) -> Cells:
        """Read the picture's facts, the sound's, or both. A glob does not select the sound of a clip."""
        from ...formats.audio import audio_info, is_sound_only  # loads FFmpeg

        names = set(self.columns.values() if isinstance(self.columns, Mapping) else as_list(self.columns))
        facts: dict[str, Any] = {}
        if has_picture and not self.format and names.difference(_AUDIO_FACTS) == {"seconds"}:
            has_picture = not is_sound_only(file)
        if has_picture and not (names and names.issubset(_AUDIO_FACTS)):
            timing, (height, width) = video_timing(file, square_pixels=self.square_pixels)
            facts = {"frames": timing.count_at(self.fps), "height": height, "width": width}
            if self.columns is None:
                return {"shape": [list(facts.values())]}
            facts |= {"fps": timing.fps, "seconds": timing.seconds}
        if not has_picture or names.intersection(_AUDIO_FACTS):
            info = audio_info(file)
            facts |= zip(_AUDIO_FACTS, (*(info or (0, 0, 0.0)), info is not None), strict=True)
            facts.setdefault("seconds", facts["audio_seconds"])
        return {name: [value] for name, value in select_keys(facts, self.columns, file.path).items()}


def _shape(content: Any, file: File) -> list[int]:
    found = dict(tensors(from_numpy(content)))
    if len(found) != 1:
        cause = f"probe needs one tensor, and there are {len(found)}: {list(found)}. Name it with `key`."
        raise SampleError(cause, file=file.path, kind="missing_key")
    return list(next(iter(found.values())).shape)


def _cell(name: str, value: Any, file: File, has_rows: bool = False) -> Any:
    """Convert a stored value to one that JSON can hold."""
    value = from_numpy(value)
    if isinstance(value, TENSORS):
        if math.prod(value.shape[has_rows:]) > MAX_VALUES:
            cause = f"{name} is {list(value.shape)}, too large for the table. Load it instead, or probe its shape."
            raise SampleError(cause, file=file.path, kind="shape")
        value = materialize(value).tolist()
    elif isinstance(value, Mapping):
        value = {str(key): _cell(name, item, file) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        value = [_cell(name, item, file) for item in value]
    if not isinstance(value, list if has_rows else list | dict | str | int | float | None):
        cause = f"{name} is a {type(value).__name__}, which the table cannot hold. Load it instead."
        raise SampleError(cause, file=file.path, kind="dtype")
    return value
