"""Dtypes by name, and which of them a field gets."""

import fnmatch
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from ..errors import RecipeError
from ..messages import suggest
from .lazy import Tensorlike
from .tree import as_tensors, is_structure, like, map_tensors

Dtype = torch.dtype | str
Dtypes = Dtype | Mapping[str, Dtype | None] | None
"""One dtype for all floats, None for as stored, or either by name, dotted path or glob, with "*" for other floats."""

_BY_NAME = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_BY_NAME |= {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp64": torch.float64}


def to_dtype(dtype: Dtype) -> torch.dtype:
    if isinstance(dtype, torch.dtype):
        return dtype
    name = dtype.strip().lower().removeprefix("torch.")
    if name not in _BY_NAME:
        raise RecipeError(f"{dtype!r} is not a dtype. {suggest(name, _BY_NAME)}")
    return _BY_NAME[name]


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_dtypes(dtypes: Dtypes) -> None:
    for name, dtype in (dtypes if isinstance(dtypes, Mapping) else {"*": dtypes}).items():
        if dtype is not None and not to_dtype(dtype).is_floating_point and name == "*":
            raise RecipeError(
                f"one dtype for all fields must be a floating-point one, not {dtype}. "
                f"Name the fields to convert: {{'field': {str(dtype)!r}}}."
            )


class Rule(NamedTuple):
    dtype: Dtype | None
    floats_only: bool = False
    takes_numbers: bool = False  # this very place is named, so numerals and lists of numbers become tensors too

    def result(self, stored: torch.dtype) -> torch.dtype:
        stays = self.dtype is None or (self.floats_only and not stored.is_floating_point)
        return stored if stays else to_dtype(self.dtype)  # type: ignore[arg-type]


def rule_for(dtypes: Dtypes, field: str, path: str | None = None) -> Rule:
    """For a dotted `path` that starts with `field`. The longest name wins; then a glob that matches the field."""
    if not isinstance(dtypes, Mapping):
        return Rule(dtypes, True)
    place = path = path or field
    while place not in dtypes and len(place) > len(field):
        place = place.rpartition(".")[0]
    name = place if place in dtypes else next((x for x in dtypes if x != "*" and fnmatch.fnmatchcase(field, x)), "*")
    return Rule(dtypes.get(name), name == "*", name != "*" and place == path and dtypes[name] is not None)


def target(dtypes: Dtypes, field: str, stored: torch.dtype, path: str | None = None) -> torch.dtype:
    """The dtype that a tensor in `field`, or at a `path` into it, gets."""
    return rule_for(dtypes, field, path).result(stored)


def cast_tensors(
    convert: Callable[[Tensorlike, torch.dtype], Any],
    dtypes: Dtypes,
    value: Any,
    field: str,
    path: str,
    seen: dict[object, dict[int, Any]] | None = None,
) -> Any:
    """`value`, which lies at `path`, with `convert` of each tensor and its target. `seen` keeps shared ones shared."""
    seen = {} if seen is None else seen
    goes_in = isinstance(dtypes, Mapping) and (not path or any(name.startswith(f"{path}.") for name in dtypes))
    if goes_in and (isinstance(value, Mapping) or is_structure(value)):
        items = {}
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            inner = f"{path}.{key}" if path else str(key)
            item = as_tensors(item, inner) if rule_for(dtypes, field or inner, inner).takes_numbers else item
            items[key] = cast_tensors(convert, dtypes, item, field or inner, inner, seen)
        return items if isinstance(value, Mapping) else like(value, items.values())
    rule = rule_for(dtypes, field, path)
    return map_tensors(lambda x: convert(x, rule.result(x.dtype)), value, seen.setdefault(rule[:2], {}))
