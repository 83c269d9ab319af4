"""Parses dtype names, and decides which dtype each field is cast to."""

import fnmatch
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..errors import RecipeError
from ..messages import suggest
from .lazy import Tensorlike
from .tree import TENSORS, as_tensors, children, is_structure, map_tensors, same_container, tensors

Dtype = torch.dtype | str
Dtypes = Dtype | Mapping[str, Dtype | None] | None
"""A default dtype, None to keep the stored ones, or a mapping to either from names, dotted paths, globs and "*"."""

SMALL = 8  # a default dtype does not apply to vectors of up to this length, such as a size or a crop box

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


def is_small(shape: Sequence[int], varies: bool = False) -> bool:
    """Tell whether a sample's tensor is a scalar or a short vector, also with leading dimensions of 1, as in [1, 6].

    If its length `varies`, it is never short.
    """
    return not shape or (not varies and math.prod(shape[:-1]) == 1 and shape[-1] <= SMALL)


class CastRule(NamedTuple):
    dtype: Dtype | None
    is_default: bool = False  # it does not name the field, so it applies only to floats that are not small
    takes_numbers: bool = False  # this exact path is named, so numerals and lists of numbers become tensors too

    def result(self, stored: torch.dtype, small: bool = False) -> torch.dtype:
        if self.dtype is None or (self.is_default and (small or not stored.is_floating_point)):
            return stored
        return to_dtype(self.dtype)


def rule_for(dtypes: Dtypes, field: str, path: str | None = None) -> CastRule:
    """Find the rule for a dotted `path` that starts with `field`. The longest name wins, then the first glob."""
    if not isinstance(dtypes, Mapping):
        return CastRule(dtypes, True)
    candidates = [path or field]  # the path and its parents
    while len(candidates[-1]) > len(field):
        candidates.append(candidates[-1].rpartition(".")[0])
    globs = ((name, x) for name in dtypes if name != "*" for x in reversed(candidates) if fnmatch.fnmatchcase(x, name))
    name, matched = next(((x, x) for x in candidates if x in dtypes), None) or next(globs, ("*", None))
    return CastRule(dtypes.get(name), name == "*", matched == candidates[0] and dtypes[name] is not None)


def cast_tensors(
    convert: Callable[[Tensorlike, torch.dtype], Any],
    small: Callable[[str, Sequence[int]], bool],
    dtypes: Dtypes,
    value: Any,
    field: str,
    path: str,
    seen: dict[object, tuple[Tensorlike, Any]] | None = None,
) -> Any:
    """Return `value`, which is at `path`, with each tensor converted to the dtype that its rule gives.

    `small` tests a tensor by its path and shape. `seen` keeps shared tensors shared.
    """
    seen = {} if seen is None else seen
    has_inner_rules = isinstance(dtypes, Mapping) and (not path or any(name.startswith(f"{path}.") for name in dtypes))
    if has_inner_rules and (isinstance(value, Mapping) or is_structure(value)):
        items = {}
        for key, inner, item in children(value, path):
            item = as_tensors(item, inner) if rule_for(dtypes, field or inner, inner).takes_numbers else item
            items[key] = cast_tensors(convert, small, dtypes, item, field or inner, inner, seen)
        return items if isinstance(value, Mapping) else same_container(value, items.values())

    def cast(tensor: Tensorlike) -> Any:
        inner = path if tensor is value else paths[id(tensor)]
        rule = rule_for(dtypes, field, inner)
        dtype = rule.result(tensor.dtype)
        if dtype != tensor.dtype and rule.is_default and small(inner, tensor.shape):
            dtype = tensor.dtype
        if (key := (id(tensor), dtype)) not in seen:
            seen[key] = tensor, convert(tensor, dtype)  # holding the tensor keeps its id from being reused
        return seen[key][1]

    if isinstance(value, TENSORS):
        return cast(value)
    paths = {id(tensor): inner for inner, tensor in tensors(value, path)}
    return map_tensors(cast, value)
