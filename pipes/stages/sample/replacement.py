"""Stages that put a given value in a sample's fields, either at random or where a value is missing."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
import torch
from typing_extensions import Self

from ...core.arguments import as_list, conform
from ...core.collation import Side
from ...core.names import is_glob, matching, select_keys
from ...core.rows import ABSENT, Rows
from ...core.stage import Declaration, Fields, RowsStage
from ...core.table import Table
from ...errors import RecipeError, SampleError
from ...formats.registry import read_any
from ...messages import suggest
from ...storage import Storage, paths
from ...tensors.computed import Constant, Replacement
from ...tensors.dtypes import Dtype, to_dtype
from ...tensors.lazy import Tensorlike
from ...tensors.tree import TENSORS, from_numpy, is_structure, map_tensors, materialize, same_container, tensors
from ..load.results import read_constant

Value = float | str | bool | torch.Tensor | np.ndarray | Sequence[Any] | Mapping[str, Any]  # type: ignore[type-arg, unused-ignore]


class _NotGiven(int):
    """The default of `value`. It equals 0, also in fingerprints, but a stage can tell it from an explicit 0."""


NOT_GIVEN = _NotGiven(0)


class _ReplacementStage(RowsStage):
    """The base class of stages whose replacement is a `value`, or is read from a `file`."""

    fields: Fields
    value: Value
    file: paths.PathLike | None
    keys: Mapping[str, str] | None

    def __post_init__(self) -> None:
        value = map_tensors(lambda tensor: tensor.detach().cpu(), from_numpy(self.value))
        object.__setattr__(self, "value", value)
        self.require(self.file is None or isinstance(value, _NotGiven), "give either value or file")
        self.require(self.file or getattr(self, "constant", None) or self.keys is None, "keys are for a file")
        for name in self.keys or (value if isinstance(value, Mapping) else ()):
            is_used = any(matching(pattern, [str(name)]) for pattern in as_list(self.fields))
            self.require(is_used, f"there is a value for {name!r}, which is not among the fields. Add it to them")

    def prepared(self, storage: Storage) -> Self:
        if self.file is None:
            return self
        file = storage.open(paths.normalize(self.file))
        content, names = from_numpy(read_any(file)), as_list(self.fields)
        if self.keys is not None:
            content = select_keys(content, self.keys, file.path)
        elif isinstance(content, Mapping) and len(content) == len(names) == 1 and not is_glob(names[0]):
            content = dict(zip(names, content.values(), strict=True))
        elif isinstance(content, Mapping):
            try:
                content = select_keys(content, names, file.path)
            except SampleError as error:
                raise RecipeError(f"{self.stage_name()}: {error} Map each field to its key with `keys`.") from None
        return replace(self, value=materialize(content), file=None, keys=None)  # type: ignore[type-var]

    def _value_of(self, name: str) -> Any:
        return self._entry(self.value, name) if isinstance(self.value, Mapping) else self.value

    def _entry(self, values: Mapping[Any, Any], key: Any) -> Any:
        if key not in values:
            raise RecipeError(f"there is no value for {key!r}. {suggest(str(key), list(map(str, values)))}")
        return values[key]

    def _constant(self, value: Any, shape: Sequence[int], dtype: torch.dtype) -> Constant:
        constant = Constant(_number(value), tuple(shape), dtype)
        self.require(constant.fits(), f"the value does not fit {dtype}. Cast the field first")
        return constant

    def _replacement(self, value: torch.Tensor, dtype: torch.dtype) -> Replacement:
        if not dtype.is_floating_point and dtype != value.dtype:
            fits = torch.equal(value.to(dtype).to(value.dtype), value)
            self.require(fits, f"the value does not fit {dtype}. Cast the field first")
        return Replacement(value, dtype)


def _number(value: Any) -> float:
    try:
        number: float = value if isinstance(value, bool) else conform(value, float, "the value for a tensor or number")
    except RecipeError as error:
        raise RecipeError(f"{error} To read it from a file, use file=.") from None
    return number


def _is_label(name: str, value: Any) -> bool:
    """Return whether `value` is one whole number. The mask of a single token is one too, but is known by its name."""
    if isinstance(value, TENSORS):
        is_integer = not (value.dtype.is_floating_point or value.dtype.is_complex or value.dtype == torch.bool)
        return is_integer and math.prod(value.shape) == 1 and "mask" not in name.lower()
    return isinstance(value, int) and not isinstance(value, bool)


@dataclass(frozen=True)
class Dropout(_ReplacementStage):
    """Replace a sample's conditioning at random, as classifier-free guidance needs.

        pipe.dropout(["embeds", "mask"], 0.1, file="empty_prompt.safetensors")

    Args:
        fields: the fields to replace together
        p: the probability
        value: a number for every element, a tensor, text, or a mapping with one of those for each field. Text becomes
            empty unless its value is text. A tensor takes the field's dtype and leading dimensions of size 1. A
            whole-number label has no default, because 0 is a real class.
        file: holds the value instead: one tensor, or an entry for each field
        constant: the name of one of the `constants` of `precompute`, such as the empty prompt, to use instead
        keys: a mapping from field to entry, where the file or constant has other names
        mask: for a value that has no padding and no mask. It is padded with zeros to the sample's length,
            and this field marks its tokens.
        pad_side: where those zeros go, "right" or "left", as in the stored samples
        report: a field that is true where the value was replaced
    """

    fields: Fields
    p: float
    value: Value = NOT_GIVEN
    _: KW_ONLY
    file: paths.PathLike | None = None
    constant: str | None = None
    keys: Mapping[str, str] | None = None
    mask: str | None = None
    pad_side: Side = "right"
    report: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(0 <= self.p <= 1, "p must be between 0 and 1")
        names = as_list(self.fields)
        self.require(self.mask is None or (len(names) == 1 and self.mask not in names), "mask is for one other field")
        self.require(self.mask or self.pad_side == "right", "pad_side needs a mask")
        is_alone = self.file is None and isinstance(self.value, _NotGiven)
        self.require(self.constant is None or is_alone, "give only one of value, file and constant")

    def for_table(self, table: Table, storage: Storage) -> Self:
        if self.constant is None:
            return self
        self.require(
            self.constant in table.constants,
            f"{table.origin_name()} has no such constant. {suggest(self.constant, table.constants)} Give it to "
            "precompute in `constants`, and let that finish",
        )
        content = read_constant(storage, table.constants[self.constant])
        try:
            value = select_keys(content, self.keys or as_list(self.fields), f"the constant {self.constant!r}")
        except SampleError as error:
            raise RecipeError(f"{self.stage_name()}: {error} Map each field to its key with `keys`.") from None
        return replace(self, value=value, constant=None, keys=None)

    def is_random(self) -> bool:
        return 0 < self.p < 1

    def declare(self) -> Declaration:
        names = [*as_list(self.fields), *as_list(self.mask)]
        return Declaration(names, [*names, *as_list(self.report)], discards=True)

    def noise_key(self) -> Sequence[str]:
        return [self.stage_name(), *as_list(self.fields)]

    def check_steps(self, rows: Rows) -> Iterator[RowsStage]:
        self._require_label_value(rows)
        if self.report is not None or any(tensors(self.value)):
            yield replace(self, p=0)

    def _require_label_value(self, rows: Rows) -> None:
        """Raise if a label has no `value`. It checks the first sample, so that the error does not wait for a hit."""
        for name in rows.names(as_list(self.fields)) if self.p and isinstance(self.value, _NotGiven) else ():
            first = next((x for x in rows.columns.get(name, ()) if x is not None and x is not ABSENT), None)
            self.require(
                not _is_label(name, from_numpy(first)),
                f"{name!r} is a whole number, and 0 may be a real class. Give the label that means 'no class', "
                f"as in value={{{name!r}: num_classes}}, or value=0 if that is 0",
            )

    def run(self, rows: Rows) -> None:
        self._require_label_value(rows)
        hits = (
            [rng.uniform() < self.p for rng in replace(rows, repeats_draws=False).rngs()]
            if self.p
            else [False] * len(rows)
        )
        for name in rows.require_names(as_list(self.fields)):
            value, columns = self._value_of(name), {key: list(rows[key]) for key in (name, *as_list(self.mask))}
            # A tensor is tried on the first sample too, so that one which cannot fit raises at once.
            try_first = self.mask is not None or any(tensors(value))
            for index in (index for index, hit in enumerate(hits) if hit or (try_first and index == 0)):
                new = [self._replace(name, columns[name][index], value)]
                if self.mask is not None:
                    new = self._pad_with_mask(new[0], rows.tensors(self.mask)[index])
                for column, item in zip(columns.values(), new, strict=True) if hits[index] else ():
                    column[index] = item
            rows.columns |= columns
        if self.report is not None:
            rows[self.report] = hits

    def _replace(self, name: str, old: Any, value: Any) -> Any:
        old = from_numpy(old)
        if isinstance(value, torch.Tensor) and not value.dim():
            value = value.item()
        if old is ABSENT or (old is None and not isinstance(value, str)):
            return old
        if isinstance(old, TENSORS) and isinstance(value, torch.Tensor | list):
            return self._fit_tensor(name, old, torch.as_tensor(value, device="cpu"))
        if isinstance(old, Mapping) and isinstance(value, Mapping) and any(tensors(old)):
            return {key: self._replace(f"{name}.{key}", item, self._entry(value, key)) for key, item in old.items()}
        if is_structure(old) and isinstance(value, list | tuple):
            self.require(len(old) == len(value), f"{name} has {len(old)} items, and its value has {len(value)}")
            return same_container(old, [self._replace(name, *both) for both in zip(old, value, strict=True)])
        if any(tensors(old)):
            return map_tensors(lambda tensor: self._constant(value, tensor.shape, tensor.dtype), old)
        self.require(
            not any(tensors(value)), f"{name} is a {type(old).__name__}, but its value is a tensor. Load it first"
        )
        if isinstance(old, int | float):
            number = _number(value)
            self.require(isinstance(old, float) or number % 1 == 0, "the value must be a whole number, like the field")
            return type(old)(number)
        if isinstance(value, str | list | dict):
            return copy.deepcopy(value)
        is_for_this_field = isinstance(self.value, Mapping) or as_list(self.fields) == [name]
        if isinstance(old, str) and old.isdecimal() and is_for_this_field and not isinstance(value, _NotGiven):
            return str(value)  # a label from a CSV file, which holds numbers as text
        self.require(not (is_for_this_field and value), f"{name} is a {type(old).__name__}, but its value is a number")
        self.require(isinstance(old, str | bytes | list | dict), f"a {type(old).__name__} has no empty value")
        return type(old)()

    def _fit_tensor(self, name: str, old: Tensorlike, value: torch.Tensor) -> Replacement:
        """Return `value` as a replacement for `old`. One size may differ; `collate` checks that it is the length."""
        given, extra = list(value.shape), value.dim() - len(old.shape)
        if set(given[:extra] if extra > 0 else old.shape[:-extra]) == {1}:
            value = value.reshape(given[extra:] if extra > 0 else [1] * -extra + given)
        differences = sum(a != b for a, b in zip(value.shape, old.shape, strict=False))
        if value.dim() != len(old.shape) or differences > 1:
            raise RecipeError(f"{name} is {list(old.shape)}, and its value is {given}. Only their lengths may differ.")
        return self._replacement(value, old.dtype)

    def _pad_with_mask(self, new: Any, mask: Tensorlike) -> list[Replacement]:
        """Return `new` padded to the mask's length, and its new mask. The mask's last dimension counts tokens."""
        dim = len(mask.shape) - 1
        self.require(
            isinstance(new, Replacement) and 0 <= dim < len(new.shape), "mask needs a tensor with one row per token"
        )
        length = max(mask.shape[dim], count := new.shape[dim])
        padded = new.source.new_zeros(*new.shape[:dim], length, *new.shape[dim + 1 :])
        start = length - count if self.pad_side == "left" else 0
        padded.narrow(dim, start, count).copy_(new.source)
        marks = (torch.arange(length, device="cpu") < count).roll(start).expand(*mask.shape[:dim], length)
        return [Replacement(padded, new.dtype), Replacement(marks, mask.dtype)]


@dataclass(frozen=True)
class FillMissing(_ReplacementStage):
    """Give a default to samples that lack a field or have None there, as after an optional sidecar file, member or key.

        pipe.fill_missing("control", 0, like="latents")

    Args:
        fields: the fields to fill
        value, file, keys: as for `dropout`. A number stays a number, unless `like` or `shape` is given.
        like: a field whose shape and dtype the default takes
        shape: the default's shape, where -1 is the size that `like` has there, counted from the end
        dtype: the dtype of a default that is a tensor
        report: a field that is true where the default was used
    """

    fields: Fields
    value: Value = NOT_GIVEN
    _: KW_ONLY
    like: str | None = None
    shape: Sequence[int] | None = None
    dtype: Dtype | None = None
    file: paths.PathLike | None = None
    keys: Mapping[str, str] | None = None
    report: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(not any(map(is_glob, as_list(self.fields))), "name each field: a glob cannot match what is absent")
        lowest = -1 if self.like else 0
        self.require(min(self.shape or [0]) >= lowest, "the sizes of shape start at 0, and -1 needs `like`")
        if self.dtype is not None:
            to_dtype(self.dtype)
        if self.file is None:
            values = list(self.value.values()) if isinstance(self.value, Mapping) else [self.value]
            has_number, has_tensor = any(isinstance(x, int | float) for x in values), any(tensors(self.value))
            self.require(self.shape is None or has_number, "shape needs a number as the value")
            self.require(self.like is None or has_number or has_tensor, "like needs a number or a tensor as the value")
            makes_tensor = has_tensor or self.like is not None or self.shape is not None
            self.require(
                self.dtype is None or makes_tensor, "dtype is for a tensor. Give `like` or `shape`, such as []"
            )

    def declare(self) -> Declaration:
        names = as_list(self.fields)
        return Declaration([*names, *as_list(self.like)], [*names, *as_list(self.report)])

    def run(self, rows: Rows) -> None:
        templates = [None] * len(rows) if self.like is None else rows.tensors(self.like)
        filled = [False] * len(rows)
        for name in as_list(self.fields):
            value, column = self._value_of(name), list(rows.columns.get(name, [None] * len(rows)))
            for index, old in enumerate(column):
                if old is None or old is ABSENT:
                    column[index], filled[index] = self._default(value, templates[index]), True
            rows[name] = column
        if self.report is not None:
            rows[self.report] = filled

    def _default(self, value: Any, template: Tensorlike | None) -> Any:
        dtype = getattr(template, "dtype", None) if self.dtype is None else to_dtype(self.dtype)
        if any(tensors(value)):
            return map_tensors(lambda tensor: self._replacement(tensor, dtype or tensor.dtype), value)
        if not isinstance(value, int | float) or (template is None and self.shape is None):
            return copy.deepcopy(value)
        sizes = () if template is None else template.shape
        shape = list(sizes if self.shape is None else self.shape)
        self.require(-1 not in shape[: max(len(shape) - len(sizes), 0)], f"{self.like} has too few dimensions")
        shape = [sizes[dim] if size == -1 else size for dim, size in enumerate(shape, -len(shape))]
        return self._constant(value, shape, dtype or torch.float32)
