"""From columns to a batch. This is where references are read, each straight into its place."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import is_
from typing import Any

import numpy as np
import torch

from ..core.collation import Collation
from ..core.names import is_glob
from ..core.rows import ABSENT, WHOLE, Rows
from ..errors import RecipeError, SampleError
from ..tensors.columns import Nested, RowsOf, ranges_in
from ..tensors.computed import Constant, Converted
from ..tensors.dtypes import Dtypes, name_of, target
from ..tensors.lazy import Tensorlike, fill
from ..tensors.tree import TENSORS, Group, as_tensors, from_numpy, is_structure, like, map_tensors
from .shared_memory import Allocate

_NUMPY = np.ndarray, np.generic


class Mismatch(Exception):
    """Two samples of a batch do not fit together. The runner names them."""

    def __init__(self, path: str, places: tuple[int, int], values: Sequence[Any], fix: str, kind: Any) -> None:
        self.path, self.places, self.fix, self.kind = path or "the sample", places, fix, kind
        self.values = [values[place] for place in places]


def summary(value: Any) -> str:
    if isinstance(value, TENSORS):
        return f"{name_of(value.dtype)} {list(value.shape)}"
    if isinstance(value, Mapping):
        return f"a dict of {list(value)}"
    if value is ABSENT or value is None:
        return "missing"
    return f"a {type(value).__name__}" + (f" of {len(value)}" if isinstance(value, list | tuple) else "")


def collate(rows: Rows, collation: Collation, allocate: Allocate, dtypes: Dtypes) -> Any:
    """`dtypes` is a later cast, applied on the way."""
    for names in ([name for name in collation.modes if not is_glob(name)], collation.pad_dim, collation.pad_value):
        rows.require_paths(names if isinstance(names, Iterable) else ())
    for name in dtypes if isinstance(dtypes, Mapping) else ():
        if name not in rows.columns:
            rows[name.removesuffix("_mask")]  # refuses an unknown one
    collator, default = Collator(collation, rows.modes, allocate, dtypes), collation.default(rows.modes)
    with rows.storage.prefetch(span for column in rows.columns.values() for span in ranges_in(column)):
        if WHOLE in rows.columns:
            return collator.column(rows[WHOLE], "", "", default)
        return collator.fields(rows.columns, "", "", default)


@dataclass
class _Padded:
    values: torch.Tensor
    mask: torch.Tensor  # [B, L]


@dataclass
class Collator:
    """Makes one batch. A `path` is a dotted place in the sample, and its `top` the field that it lies in."""

    collation: Collation
    hints: Mapping[str, str]  # the modes of `collate_as`
    allocate: Allocate
    dtypes: Dtypes
    made: dict[object, tuple[Sequence[Any], Any]] = field(default_factory=dict)

    def mode(self, path: str, inherited: str) -> str:
        return self.collation.mode(path, self.hints, inherited)

    def fields(self, columns: Mapping[Any, Sequence[Any]], path: str, top: str, mode: str) -> dict[Any, Any]:
        batch: dict[Any, Any] = {}
        for name, values in columns.items():
            inner = f"{path}.{name}" if path else str(name)
            if not path and isinstance(self.dtypes, Mapping) and self.dtypes.get(name) is not None:
                values = [as_tensors(value, name) for value in values]
            made = batch[name] = self.column(values, inner, top or inner, self.mode(inner, mode), masks=True)
            if isinstance(made, _Padded):
                if f"{name}_mask" in columns:
                    raise RecipeError(f"padding {name!r} would replace {name}_mask. Rename one of them with select.")
                batch[name] = made.values
                batch[f"{name}_mask"] = made.mask.to(target(self.dtypes, top or f"{name}_mask", torch.bool))
        return batch

    def column(self, values: Sequence[Any], path: str, top: str, mode: str, masks: bool = False) -> Any:
        if isinstance(values, RowsOf) and mode == "stack":
            return self.rows(values, top)
        if isinstance(values, Nested) and mode != "list":
            if values.form is dict:
                return self.fields(dict(zip(values.keys, values.parts, strict=True)), path, top, mode)
            items = self.items(values.parts, path, top, mode)
            return tuple(items) if values.form is tuple else items
        kinds = set(map(type, values))
        if any(issubclass(kind, _NUMPY) for kind in kinds) or (list in kinds and _starts_with_array(values[0])):
            values = [from_numpy(value) for value in values]
            kinds = set(map(type, values))
        first = values[0]
        if mode == "list":
            return [None if value is ABSENT else map_tensors(lambda x: self.alone(x, top), value) for value in values]
        if all(issubclass(kind, TENSORS) for kind in kinds):
            if mode == "pad" and not masks:
                raise RecipeError(f"the mask of {path or 'the sample'} needs a dict to stand in. Pad, then select.")
            return self.shared(values, path, top, mode)
        if all(issubclass(kind, int | float) for kind in kinds):
            dtype = torch.bool if kinds == {bool} else torch.int64 if kinds <= {bool, int} else torch.float64
            try:
                return torch.tensor(values, dtype=dtype, device="cpu").to(target(self.dtypes, top, dtype))
            except (ValueError, RuntimeError, OverflowError):
                raise SampleError(
                    f"{path} does not fit {name_of(dtype)}. Collate it as a list.", kind="dtype"
                ) from None
        if len({_outline(value) for value in values}) > 1:
            odd = next(place for place, value in enumerate(values) if _outline(value) != _outline(first))
            raise Mismatch(path, (0, odd), values, f"Make them agree, or collate {path!r} as a list.", "missing_key")
        if isinstance(first, Mapping):
            return self.fields({name: [value[name] for value in values] for name in first}, path, top, mode)
        if not is_structure(first):
            return list(values)
        items = self.items(list(zip(*values, strict=True)), path, top, mode)
        return items if isinstance(first, Group) else like(first, items)

    def items(self, columns: Sequence[Sequence[Any]], path: str, top: str, mode: str) -> list[Any]:
        paths = [f"{path}.{place}" if path else str(place) for place in range(len(columns))]
        parts = zip(columns, paths, strict=True)
        return [self.column(part, inner, top or inner, self.mode(inner, mode)) for part, inner in parts]

    def rows(self, values: RowsOf, top: str) -> Any:
        dtype = target(self.dtypes, top, values.dtype)
        if (key := (id(values), dtype)) not in self.made:
            self.made[key] = values, self.allocate((len(values), *values.shape), dtype)
            values.write(self.made[key][1])
        return self.made[key][1]

    def alone(self, value: Tensorlike, top: str) -> torch.Tensor:
        out = self.allocate(tuple(value.shape), target(self.dtypes, top, value.dtype))
        fill([value], out[None])
        return out

    def shared(self, values: Sequence[Tensorlike], path: str, top: str, mode: str) -> Any:
        """Fields that `select` made of one are one tensor in the batch too."""
        dtype = target(self.dtypes, top, values[0].dtype)
        if len({target(self.dtypes, top, own) for own in {value.dtype for value in values}}) > 1:
            odd = next(place for place, value in enumerate(values) if target(self.dtypes, top, value.dtype) != dtype)
            raise Mismatch(path, (0, odd), values, "Cast them to one dtype.", "dtype")
        padding = self.collation.padding(path) if mode == "pad" else None
        key = id(values[0]), mode, dtype, padding
        if key not in self.made or not all(map(is_, values, self.made[key][0])):
            if padding and any(value.shape for value in values):
                self.made[key] = values, self.padded(values, path, dtype, *padding)
            else:
                self.made[key] = values, self.joined(values, path, dtype, mode == "cat")
        return self.made[key][1]

    def joined(self, values: Sequence[Tensorlike], path: str, dtype: torch.dtype, cat: bool) -> torch.Tensor:
        shape = tuple(values[0].shape)
        if len({value.shape for value in values}) == 1:
            whole = (len(values) * shape[0], *shape[1:]) if cat and shape else (len(values), *shape)
            out = self.allocate(whole, dtype)
            fill(values, out.view(len(values), *shape))
            return out
        lengths = _lengths(values, path, 0 if cat else len(shape))
        out = self.allocate((sum(lengths), *shape[1:]), dtype)
        for value, part in zip(values, out.split(lengths), strict=True):
            fill([value], part[None])
        return out

    def padded(self, values: Sequence[Tensorlike], path: str, dtype: torch.dtype, dim: int, filler: float) -> _Padded:
        shape = tuple(values[0].shape)
        if shape and not -len(shape) <= dim < len(shape):
            raise RecipeError(f"{path} is {list(shape)}, with no dimension {dim}. Correct pad_dim.")
        if not Constant(filler, (), values[0].dtype).fits():
            raise RecipeError(f"{path} is {name_of(values[0].dtype)} and cannot hold {filler}. Correct pad_value.")
        dim %= max(len(shape), 1)
        lengths = _lengths(values, path, dim)
        out = self.allocate((len(values), *shape[:dim], max(lengths), *shape[dim + 1 :]), dtype)
        for value, length, row in zip(values, lengths, out, strict=True):
            part, padding = row.split([length, max(lengths) - length], dim)
            padding.copy_(Constant(filler, (), value.dtype).scalar())
            if part.is_contiguous():
                fill([value], part[None])
            else:
                part.copy_(Converted(value, dtype).tensor())
        return _Padded(out, torch.arange(max(lengths), device="cpu") < torch.tensor(lengths, device="cpu")[:, None])


def _lengths(values: Sequence[Tensorlike], path: str, dim: int) -> list[int]:
    """Their sizes along `dim`. All their other sizes must agree."""
    others = [(len(value.shape), *value.shape[:dim], *value.shape[dim + 1 :]) for value in values]
    for place, other in enumerate(others):
        if other != others[0]:
            fix = "Group equal shapes with batch(by=...), or collate it with 'pad' or 'list'."
            raise Mismatch(path, (0, place), values, fix, "shape")
    return [value.shape[dim] for value in values]


def _starts_with_array(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], np.ndarray)


def _outline(value: Any) -> object:
    """Equal for values that can stand in one column. Text may be null, but a number may not."""
    if isinstance(value, Mapping):
        return frozenset(value)
    if is_structure(value):
        return len(value)
    if isinstance(value, TENSORS):
        return "tensor"
    return "absent" if value is ABSENT else "number" if isinstance(value, int | float) else "object"
