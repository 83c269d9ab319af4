"""Collates columns into a batch. References are read here, each directly into its place in the batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import is_
from typing import Any

import numpy as np
import torch

from ..core.collation import Collation, Hints, Padding, has_path
from ..core.names import is_glob
from ..core.rows import ABSENT, WHOLE, Rows, source_file
from ..errors import RecipeError, SampleError
from ..tensors.columns import Nested, ShardRowsColumn, ranges_in
from ..tensors.computed import Constant, Converted, Replacement
from ..tensors.dtypes import Dtypes, cast_tensors, is_small, name_of, rule_for
from ..tensors.finite import name_overflow_errors, to_checked
from ..tensors.lazy import Tensorlike, fill, narrow
from ..tensors.tree import TENSORS, Group, as_tensors, from_numpy, is_structure, same_container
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
    """Return the batch of `rows`. `dtypes` is the cast of a later stage, which is applied while reading."""
    rows.require_paths([*(name for name in collation.modes if not is_glob(name)), *collation.padded_paths()])
    for name in dtypes if isinstance(dtypes, Mapping) else ():
        if not (is_glob(name) or has_path(rows, name) or has_path(rows, name.removesuffix("_mask"))):
            rows[name.removesuffix("_mask")]  # raises for an unknown field
    collator, default = Collator(collation, rows.modes, allocate, dtypes), collation.default(rows.modes)
    with rows.storage.prefetch(span for column in rows.columns.values() for span in ranges_in(column)):
        if WHOLE in rows.columns:
            batch = collator.column(rows[WHOLE], "", "", default)
        else:
            batch = collator.fields(rows.columns, "", "", default)
    collation.require_used(collator.padded_paths)
    return batch


@dataclass
class _Padded:
    values: torch.Tensor
    mask: torch.Tensor  # [B, L]


@dataclass
class Collator:
    """Makes one batch. A `path` is a dotted path in the sample, and `top` is its top-level field."""

    collation: Collation
    hints: Hints
    allocate: Allocate
    dtypes: Dtypes
    cache: dict[object, tuple[Sequence[Any], Any]] = field(default_factory=dict)  # collated columns, by identity
    padded_paths: list[str] = field(default_factory=list)
    own_masks: dict[str, Padding] = field(default_factory=dict)  # the masks that samples bring for padded fields

    def mode(self, path: str, inherited: str) -> str:
        return self.collation.mode(path, self.hints, inherited)

    def small(self, path: str, shape: Sequence[int]) -> bool:
        return self.collation.is_small(path, self.hints, shape)

    def fields(self, columns: Mapping[Any, Sequence[Any]], path: str, top: str, mode: str) -> dict[Any, Any]:
        batch: dict[Any, Any] = {}
        masks: dict[Any, torch.Tensor] = {}
        for name, values in columns.items():
            inner = f"{path}.{name}" if path else str(name)
            if rule_for(self.dtypes, top or inner, inner).takes_numbers:
                values = [as_tensors(value, inner) for value in values]
            if padding := self.collation.mask_padding(inner, columns, self.hints):
                self.own_masks[inner] = padding
            inner_mode = "pad" if padding else self.mode(inner, mode)
            collated = batch[name] = self.column(values, inner, top or inner, inner_mode, masks=True)
            if isinstance(collated, _Padded):
                self.padded_paths.append(inner)
                batch[name], masks[name] = collated.values, collated.mask
                if not inner.endswith("_mask") and f"{name}_mask" not in columns:
                    rule = rule_for(self.dtypes, top or f"{inner}_mask", f"{inner}_mask")
                    batch[f"{name}_mask"] = collated.mask.to(rule.result(torch.bool))
        for name, mask in masks.items():
            if (own := f"{name}_mask") in columns and not (own in masks and torch.equal(masks[own], mask)):
                raise RecipeError(
                    f"padding {name!r} would replace {own}, whose last dimension does not have the padded one's "
                    "length. Correct pad_dim, or rename one of them with select."
                )
        return batch

    def column(self, values: Sequence[Any], path: str, top: str, mode: str, masks: bool = False) -> Any:
        with name_overflow_errors(path):
            return self._column(values, path, top, mode, masks)

    def _column(self, values: Sequence[Any], path: str, top: str, mode: str, masks: bool) -> Any:
        if isinstance(values, ShardRowsColumn) and mode == "stack":
            return self.rows(values, path, top)
        if isinstance(values, Nested) and mode != "list":
            if values.form is dict:
                return self.fields(dict(zip(values.keys, values.parts, strict=True)), path, top, mode)
            items = self.items(values.parts, path, top, mode)
            return tuple(items) if values.form is tuple else items
        kinds = set(map(type, values))
        if any(issubclass(kind, _NUMPY) for kind in kinds) or (list in kinds and _starts_with_array(values[0])):
            values = [from_numpy(value) for value in values]
            kinds = set(map(type, values))
        if mode == "pad" and list in kinds and self.collation.named_mode(path, self.hints):
            values = _number_lists_as_tensors(values)
            kinds = set(map(type, values))
        first = values[0]
        if mode == "list":
            cast = partial(cast_tensors, self.single, self.small, self.dtypes)
            return [None if value is ABSENT else cast(value, top, path) for value in values]
        if all(issubclass(kind, TENSORS) for kind in kinds):
            if mode == "pad" and not masks:
                raise RecipeError(f"the mask of {path or 'the sample'} needs a dict to hold it. Pad, then select.")
            return self.tensors(values, path, top, mode)
        if all(issubclass(kind, int | float) for kind in kinds):
            dtype = _number_dtype(kinds)
            try:
                numbers = torch.tensor(values, dtype=dtype, device="cpu")
            except (ValueError, RuntimeError, OverflowError):
                raise SampleError(
                    f"{path} does not fit {name_of(dtype)}. Collate it as a list.", kind="dtype"
                ) from None
            return to_checked(numbers, rule_for(self.dtypes, top, path).result(dtype, small=True))
        if len({_structure_key(value) for value in values}) > 1:
            other = next(place for place, value in enumerate(values) if _structure_key(value) != _structure_key(first))
            fix = f"Make them agree, give a default with fill_missing, or collate {path!r} as a list."
            raise Mismatch(path, (0, other), values, fix, "missing_key")
        if isinstance(first, Mapping):
            return self.fields({name: [value[name] for value in values] for name in first}, path, top, mode)
        if not is_structure(first):
            return list(values)
        items = self.items(list(zip(*values, strict=True)), path, top, mode)
        return items if isinstance(first, Group) else same_container(first, items)

    def items(self, columns: Sequence[Sequence[Any]], path: str, top: str, mode: str) -> list[Any]:
        paths = [f"{path}.{place}" if path else str(place) for place in range(len(columns))]
        parts = zip(columns, paths, strict=True)
        return [self.column(part, inner, top or inner, self.mode(inner, mode)) for part, inner in parts]

    def rows(self, values: ShardRowsColumn, path: str, top: str) -> Any:
        dtype = rule_for(self.dtypes, top, path).result(values.dtype, is_small(values.shape))
        if (key := (id(values), dtype)) not in self.cache:
            self.cache[key] = values, self.allocate((len(values), *values.shape), dtype)
            values.write(self.cache[key][1])
        return self.cache[key][1]

    def single(self, value: Tensorlike, dtype: torch.dtype) -> torch.Tensor:
        out = self.allocate(tuple(value.shape), dtype)
        fill([value], out[None])
        return out

    def tensors(self, values: Sequence[Tensorlike], path: str, top: str, mode: str) -> Any:
        """Collate tensors. Fields that `select` copied from the same field share one tensor in the batch."""
        small = self.dtypes is not None and self.small(path, values[0].shape)
        result = partial(rule_for(self.dtypes, top, path).result, small=small)
        dtype = result(values[0].dtype)
        if len(set(map(result, {value.dtype for value in values}))) > 1:
            other = next(place for place, value in enumerate(values) if result(value.dtype) != dtype)
            fix = f"Cast them to one dtype by name: {{{path!r}: 'float32'}}."
            raise Mismatch(path, (0, other), values, fix, "dtype")
        padding = self.own_masks.get(path) or (self.collation.padding(path, self.hints) if mode == "pad" else None)
        if mode == "cat" and not self.collation.named_mode(path, self.hints):
            other = next((place for place, x in enumerate(values) if x.shape[:1] != values[0].shape[:1]), 0)
            if other and not _is_replacement(values[0]) and not _is_replacement(values[other]):
                fix = f"A bare 'cat' would lose where each sample ends. Collate {path!r} with 'pad' or 'list', "
                fix += f"or name it to join them: {{{path!r}: 'cat'}}."
                raise Mismatch(path, (0, other), values, fix, "shape")
            mode = "stack" if other else mode  # "stack" gives the error for a replacement of another shape
        key = id(values[0]), mode, dtype, padding
        if key not in self.cache or not all(map(is_, values, self.cache[key][0])):
            if padding and any(value.shape for value in values):
                self.cache[key] = values, self.padded(values, path, dtype, padding)
            else:
                self.cache[key] = values, self.joined(values, path, dtype, mode == "cat")
        return self.cache[key][1]

    def joined(self, values: Sequence[Tensorlike], path: str, dtype: torch.dtype, cat: bool) -> torch.Tensor:
        shape = tuple(values[0].shape)
        if len({value.shape for value in values}) == 1:
            whole = (len(values) * shape[0], *shape[1:]) if cat and shape else (len(values), *shape)
            out = self.allocate(whole, dtype)
            fill(values, out.view(len(values), *shape))
            return out
        fix = "Group equal shapes with batch(by=...), or collate it with 'pad' or 'list'."
        lengths = _lengths(values, path, 0 if cat else len(shape), fix + resize_advice(shape))
        out = self.allocate((sum(lengths), *shape[1:]), dtype)
        for value, part in zip(values, out.split(lengths), strict=True):
            fill([value], part[None])
        return out

    def padded(self, values: Sequence[Tensorlike], path: str, dtype: torch.dtype, how: Padding) -> _Padded:
        shape, dim, filler, left = tuple(values[0].shape), how.dim, how.value, how.side == "left"
        if shape and not -len(shape) <= dim < len(shape):
            raise RecipeError(f"{path} is {list(shape)}, with no dimension {dim}. Correct pad_dim.")
        if not Constant(filler, (), values[0].dtype).fits():
            raise RecipeError(f"{path} is {name_of(values[0].dtype)} and cannot hold {filler}. Correct pad_value.")
        dim %= max(len(shape), 1)
        fix = f"Only its dimension {dim} is padded. Give pad_dim, or group equal shapes with batch(by=...)."
        lengths = _lengths(values, path, dim, fix)
        size = how.length(max(lengths), path, source_file(values[lengths.index(max(lengths))]))
        each = (*shape[:dim], size, *shape[dim + 1 :])
        out = self.allocate((len(values) * each[0], *each[1:]) if how.cat else (len(values), *each), dtype)
        for whole, length, row in zip(values, lengths, out.view(len(values), *each), strict=True):
            value = whole if length <= size else narrow(whole, dim, 0, size)
            kept = value.shape[dim]
            part = row.narrow(dim, size - kept if left else 0, kept)
            padding = row.narrow(dim, 0 if left else kept, size - kept)
            padding.copy_(Constant(filler, (), value.dtype).scalar())
            if part.is_contiguous():
                fill([value], part[None])
            else:
                part.copy_(Converted(value, dtype).tensor())
        mask = torch.arange(size, device="cpu") < torch.tensor(lengths, device="cpu")[:, None]
        return _Padded(out, mask.flip(1) if left else mask)


def _lengths(values: Sequence[Tensorlike], path: str, dim: int, fix: str) -> list[int]:
    """Return the sizes of `values` along `dim`. All their other sizes must agree."""
    others = [(len(value.shape), *value.shape[:dim], *value.shape[dim + 1 :]) for value in values]
    for place, other in enumerate(others):
        if other != others[0]:
            if _is_replacement(values[0]) != _is_replacement(values[place]):  # an error of the pipe, not of a sample
                actual, given = sorted([values[0], values[place]], key=_is_replacement)
                raise RecipeError(
                    f"{path} is {list(actual.shape)}, but the value that replaces it is {list(given.shape)}. "
                    "Give one of that shape, give dropout a `mask`, or collate it with 'pad' or 'list'."
                )
            raise Mismatch(path, (0, place), values, fix, "shape")
    return [value.shape[dim] for value in values]


def _number_lists_as_tensors(values: Sequence[Any]) -> Sequence[Any]:
    """Turn lists of numbers, such as token ids, into tensors of one dtype. Other values stay as they are."""
    if not all(type(value) is list and all(isinstance(x, int | float) for x in value) for value in values):
        return values
    dtype = _number_dtype({type(number) for value in values for number in value})
    return [torch.tensor(value, dtype=dtype, device="cpu") for value in values]


def _number_dtype(kinds: set[type]) -> torch.dtype:
    return torch.bool if kinds == {bool} else torch.int64 if kinds <= {bool, int} else torch.float64


def _is_replacement(value: Tensorlike) -> bool:
    return isinstance(value, Replacement) or (isinstance(value, Converted) and _is_replacement(value.source))


def _starts_with_array(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], np.ndarray)


def _structure_key(value: Any) -> object:
    """Return a key that is equal for values that can share a column. Text may be None, but a number may not."""
    if isinstance(value, Mapping):
        return frozenset(value)
    if is_structure(value):
        return len(value)
    if isinstance(value, TENSORS):
        return "tensor"
    return "absent" if value is ABSENT else "number" if isinstance(value, int | float) else "object"


def resize_advice(shape: Sequence[int]) -> str:
    """Return a sentence to append to an error about unequal shapes, if `shape` may be that of pixels."""
    may_be_pixels = len(shape) > 2 and shape[-3] in (1, 3, 4)
    return " To bring pictures to one size, give size= to load_image, decode_frames or resize." if may_be_pixels else ""
