"""Tensors nested in dicts, lists and tuples."""

import copy
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from ..errors import SampleError
from .lazy import Lazy, Tensorlike
from .numerals import plain_numeral

TENSORS = (Lazy, torch.Tensor)


class Group(list[Any]):
    """A list that is structure, not data: `collate` batches its items one by one, even if it has none."""


def same_container(container: list[Any] | tuple[Any, ...], items: Iterable[Any]) -> Any:
    """`items` in a container of the same type."""
    if isinstance(container, torch.Size):  # which cannot hold tensors
        return tuple(items)
    return type(container)(*items) if hasattr(container, "_fields") else type(container)(items)


def map_tensors(function: Callable[[Any], Any], value: Any, seen: dict[int, Any] | None = None) -> Any:
    """`value` with `function` applied to each tensor. A tensor that stands twice is still one afterwards."""
    seen = {} if seen is None else seen
    if isinstance(value, TENSORS):
        if id(value) not in seen:
            seen[id(value)] = value, function(value)  # keeps the id taken
        return seen[id(value)][1]
    if isinstance(value, dict | Mapping):
        items = {key: map_tensors(function, item, seen) for key, item in value.items()}
        if all(items[key] is item for key, item in value.items()) and not isinstance(value, dict):
            return value
        if type(value) is dict or not isinstance(value, dict | UserDict):  # only these are known to copy apart
            return items
        own = copy.copy(value)
        own.update(items)
        return own
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        return same_container(value, [map_tensors(function, item, seen) for item in value])
    return value


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """(dotted path, item) for each item. Lists without tensors count as one item."""
    if isinstance(value, dict | Mapping) or is_structure(value):
        for key, item in value.items() if isinstance(value, dict | Mapping) else enumerate(value):
            yield from leaves(item, f"{path}.{key}" if path else str(key))
    else:
        yield path, value


def tensors(value: Any, path: str = "") -> Iterator[tuple[str, Tensorlike]]:
    return ((name, item) for name, item in leaves(value, path) if isinstance(item, TENSORS))


def is_structure(value: Any) -> bool:
    if isinstance(value, Group | tuple):
        return True
    return isinstance(value, list) and any(next(tensors(item), None) for item in value)


def materialize(value: Any) -> Any:
    """`value` with plain tensors in it."""
    return map_tensors(lambda item: item.tensor() if isinstance(item, Lazy) else item, value)


def deep_copy(value: Any) -> Any:
    """A copy that a user's function can change in place."""
    return map_tensors(lambda item: item if isinstance(item, Lazy) else item.clone(), value)


def from_numpy(value: Any) -> Any:
    """`value` with a tensor for each numeric NumPy array or scalar in it."""
    if isinstance(value, TENSORS):
        return value
    if type(value) is dict or (isinstance(value, Mapping) and any(isinstance(x, np.ndarray) for x in value.values())):
        return {key: from_numpy(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        return same_container(value, map(from_numpy, value))
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        return torch.from_numpy(np.array(value, dtype=value.dtype.newbyteorder("=")))
    return value


def _respelled(field: str, text: str) -> str:
    try:
        return {"true": "1", "false": "0"}.get(text.lower()) or plain_numeral(str(text))
    except ValueError as error:
        raise SampleError(f"{field!r} is given a dtype, but {error}.", kind="dtype") from None


def as_tensors(value: Any, field: str) -> Any:
    """For a field that is given a dtype by name: numbers, lists of them and a CSV's numerals become tensors."""
    if value is None or isinstance(value, int | float | str) or (type(value) is list and not is_structure(value)):
        try:
            array = np.asarray(value)
            if array.dtype.kind == "U":
                array = np.vectorize(partial(_respelled, field), [str])(array)
                whole = all(text.strip().lstrip("+-").isdecimal() for text in array.flat)
                array = array.astype(np.int64 if whole else np.float64)
            if array.dtype.kind in "biuf":
                return from_numpy(array)
        except (ValueError, OverflowError):
            pass
        raise SampleError(f"{field!r} is given a dtype, but {value!r:.60} is no number. Correct it.", kind="dtype")
    return from_numpy(value)
