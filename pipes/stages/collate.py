"""From samples to a batch. This is where references are read, each straight into its place."""

import fnmatch
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from operator import is_
from typing import Any, Literal

import numpy as np
import torch

from ..errors import RecipeError, suggest
from ..tensors.computed import Cast, Constant
from ..tensors.dtypes import Dtypes, name_of, target
from ..tensors.lazy import Lazy, Shape, Tensorlike, fill
from ..tensors.tree import TENSORS, Group, from_numpy, is_structure, like, map_tensors, tensors
from .base import RowsStage, Stage
from .names import is_glob
from .rows import ABSENT, WHOLE, Rows

Mode = Literal["stack", "cat", "pad", "list"]
Modes = Mode | Mapping[str, Mode]
Allocate = Callable[[Shape, torch.dtype], torch.Tensor]


class Mismatch(Exception):
    """Two samples of a batch do not fit together. The runner names them."""

    def __init__(self, path: str, places: tuple[int, int], values: Sequence[Any], fix: str, kind: Any) -> None:
        self.path, self.places, self.fix, self.kind = path or "the sample", places, fix, kind
        self.values = [values[place] for place in places]


def summary(value: Any) -> str:
    if isinstance(value, TENSORS):
        return f"{name_of(value.dtype)} {list(value.shape)}"
    if isinstance(value, dict):
        return f"a dict of {list(value)}"
    if value is ABSENT or value is None:
        return "missing"
    return f"a {type(value).__name__}" + (f" of {len(value)}" if isinstance(value, list | tuple) else "")


@dataclass(frozen=True)
class CollateAs(RowsStage):
    """Say how `collate` treats fields unless it is told otherwise, so that a recipe can end with samples."""

    mode: Modes

    def run(self, rows: Rows) -> None:
        for pattern, mode in ({"*": self.mode} if isinstance(self.mode, str) else self.mode).items():
            rows.modes |= dict.fromkeys(["*"] if pattern == "*" else rows.names([pattern]), mode)


@dataclass(frozen=True)
class Collate(Stage):
    """Make the batch. A pipe without this stage gets the default one.

    `mode` is for all fields, or maps names, dotted paths and globs to modes: "stack" (the default), "cat" on
    the first dimension, "list", or "pad" along `pad_dim` with `pad_value`, which adds `<field>_mask`, true
    where there is data. Dicts, tuples and lists of tensors are collated item by item, numbers become tensors,
    and anything else a list.
    """

    mode: Modes | None = None
    _: KW_ONLY
    pad_dim: int | Mapping[str, int] = 0
    pad_value: float = 0

    def run(self, rows: Rows, allocate: Allocate, dtypes: Dtypes) -> Any:
        """`dtypes` is a later cast, applied on the way."""
        named = [
            *(self.mode if isinstance(self.mode, Mapping) else ()),
            *(dtypes if isinstance(dtypes, Mapping) else ()),
        ]
        for name in named if WHOLE not in rows.columns else ():
            if not is_glob(name) and name not in rows.columns and name.partition(".")[0] not in rows.columns:
                raise RecipeError(f"there is no field {name!r}. {suggest(name, rows.columns)}")
        collator = _Collator(self, rows.modes, allocate, dtypes)
        lazy = (x for column in rows.columns.values() for value in column for _, x in tensors(value))
        with rows.storage.prefetch(span for x in lazy if isinstance(x, Lazy) for span in x.ranges()):
            if WHOLE in rows.columns:
                return collator.column(rows[WHOLE], "", "", collator.default)
            return collator.fields(rows.columns, "", "", collator.default)


class _Collator:
    def __init__(self, stage: Collate, hints: Mapping[str, str], allocate: Allocate, dtypes: Dtypes) -> None:
        self.stage, self.hints, self.allocate, self.dtypes = stage, hints, allocate, dtypes
        self.told = stage.mode if isinstance(stage.mode, Mapping) else {}
        self.default = stage.mode if isinstance(stage.mode, str) else self.told.get("*") or hints.get("*", "stack")
        self.made: dict[object, tuple[Sequence[Any], Any]] = {}

    def mode(self, path: str, inherited: str) -> str:
        globs = (mode for name, mode in self.told.items() if name != "*" and fnmatch.fnmatchcase(path, name))
        return self.told.get(path) or next(globs, None) or self.hints.get(path, inherited)

    def fields(self, columns: Mapping[Any, Sequence[Any]], path: str, field: str, mode: str) -> dict[Any, Any]:
        batch: dict[Any, Any] = {}
        for name, values in columns.items():
            inner = f"{path}.{name}" if path else str(name)
            batch[name] = self.column(values, inner, field or inner, self.mode(inner, mode), masks=True)
            if isinstance(batch[name], _Padded):
                self.stage.insist(f"{name}_mask" not in columns, f"padding {name!r} would replace {name}_mask")
                batch[name], batch[f"{name}_mask"] = batch[name].values, batch[name].mask
        return batch

    def column(self, values: Sequence[Any], path: str, field: str, mode: str, masks: bool = False) -> Any:
        kinds = set(map(type, values))
        if any(issubclass(kind, _NUMPY) for kind in kinds):
            values = [from_numpy(value) for value in values]
            kinds = set(map(type, values))
        first = values[0]
        if mode == "list":
            return [None if value is ABSENT else map_tensors(lambda x: self.alone(x, field), value) for value in values]
        if all(issubclass(kind, TENSORS) for kind in kinds):
            self.stage.insist(masks or mode != "pad", f"the mask of {path!r} needs a dict to stand in")
            return self.shared(values, path, field, mode)
        if all(issubclass(kind, int | float) for kind in kinds):
            dtype = torch.bool if kinds == {bool} else torch.int64 if kinds <= {bool, int} else torch.float64
            return torch.tensor(values, dtype=dtype, device="cpu").to(target(self.dtypes, field, dtype))
        if len({_outline(value) for value in values}) > 1:
            odd = next(place for place, value in enumerate(values) if _outline(value) != _outline(first))
            raise Mismatch(path, (0, odd), values, f"Make them agree, or collate {path!r} as a list.", "missing_key")
        if isinstance(first, dict):
            return self.fields({name: [value[name] for value in values] for name in first}, path, field, mode)
        if not is_structure(first):
            return list(values)
        paths = [f"{path}.{place}" if path else str(place) for place in range(len(first))]
        parts = zip(zip(*values, strict=True), paths, strict=True)
        items = [self.column(part, inner, field or inner, self.mode(inner, mode)) for part, inner in parts]
        return items if isinstance(first, Group) else like(first, items)

    def alone(self, value: Tensorlike, field: str) -> torch.Tensor:
        out = self.allocate(tuple(value.shape), target(self.dtypes, field, value.dtype))
        fill([value], out[None])
        return out

    def shared(self, values: Sequence[Tensorlike], path: str, field: str, mode: str) -> Any:
        """Fields that `select` made of one are one tensor in the batch too."""
        dtype = target(self.dtypes, field, values[0].dtype)
        key = id(values[0]), mode, dtype
        if key not in self.made or not all(map(is_, values, self.made[key][0])):
            self.made[key] = values, self.tensor(values, path, mode, dtype)
        return self.made[key][1]

    def tensor(self, values: Sequence[Tensorlike], path: str, mode: str, dtype: torch.dtype) -> Any:
        dtypes = {value.dtype for value in values}
        if len(dtypes) > 1:
            one = self.dtypes is not None and len({target(self.dtypes, path, own) for own in dtypes}) == 1
            if not one:
                odd = next(place for place, value in enumerate(values) if value.dtype != values[0].dtype)
                raise Mismatch(path, (0, odd), values, "Cast them to one dtype.", "dtype")
        shapes = {value.shape for value in values}
        shape = tuple(values[0].shape)
        if len(shapes) == 1 and (mode != "pad" or not shape):
            out = self.allocate(
                (len(values) * shape[0], *shape[1:]) if mode == "cat" and shape else (len(values), *shape), dtype
            )
            fill(values, out.view(len(values), *shape))
            return out
        pad_dims = self.stage.pad_dim
        dim = 0 if mode != "pad" else pad_dims.get(path, 0) if isinstance(pad_dims, Mapping) else pad_dims
        self.stage.insist(mode != "pad" or -len(shape) <= dim < max(len(shape), 1), f"{path!r} has no dimension {dim}")
        dim %= max(len(shape), 1)
        for place, value in enumerate(values):
            other = tuple(value.shape)
            fits = len(other) == len(shape) and other[:dim] + other[dim + 1 :] == shape[:dim] + shape[dim + 1 :]
            if other != shape and (mode == "stack" or not fits):
                fix = "Group equal shapes with batch(by=...), or collate it with 'pad' or 'list'."
                raise Mismatch(path, (0, place), values, fix, "shape")
        lengths = [value.shape[dim] for value in values]
        if mode == "cat":
            out = self.allocate((sum(lengths), *shape[1:]), dtype)
            for value, part in zip(values, out.split(lengths), strict=True):
                fill([value], part[None])
            return out
        out = self.allocate((len(values), *shape[:dim], max(lengths), *shape[dim + 1 :]), dtype)
        for value, length, row in zip(values, lengths, out, strict=True):
            part, padding = row.split([length, max(lengths) - length], dim)
            padding.copy_(Constant(self.stage.pad_value, (), value.dtype).scalar())
            if part.is_contiguous():
                fill([value], part[None])
            else:
                part.copy_(Cast(value, dtype).tensor())
        return _Padded(out, torch.arange(max(lengths), device="cpu") < torch.tensor(lengths, device="cpu")[:, None])


@dataclass
class _Padded:
    values: torch.Tensor
    mask: torch.Tensor  # [B, L]


_NUMPY = np.ndarray, np.generic


def _outline(value: Any) -> object:
    """Equal for values that can stand in one column. Text may be null, but a number may not."""
    if isinstance(value, dict):
        return frozenset(value)
    if is_structure(value):
        return len(value)
    if isinstance(value, TENSORS):
        return "tensor"
    return "absent" if value is ABSENT else "number" if isinstance(value, int | float) else "object"
