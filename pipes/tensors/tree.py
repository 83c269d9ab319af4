"""Walks and converts tensors that are nested in dicts, lists and tuples."""

import copy
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from ..errors import SampleError
from .lazy import Lazy, Tensorlike
from .numerals import plain_numeral

TENSORS = (Lazy, torch.Tensor)


class Group(list[Any]):
    """A list that is structure rather than data: `collate` batches each item separately, even if none is a tensor."""


def same_container(container: list[Any] | tuple[Any, ...], items: Iterable[Any]) -> Any:
    """Return `items` in a container of the same type as `container`."""
    if isinstance(container, torch.Size):  # a Size cannot hold tensors
        return tuple(items)
    return type(container)(*items) if hasattr(container, "_fields") else type(container)(items)


def map_tensors(function: Callable[[Any], Any], value: Any, seen: dict[int, Any] | None = None) -> Any:
    """Return `value` with `function` applied to each tensor. A tensor that appears twice stays shared."""
    seen = {} if seen is None else seen
    if isinstance(value, TENSORS):
        if id(value) not in seen:
            seen[id(value)] = value, function(value)  # holding the tensor keeps its id from being reused
        return seen[id(value)][1]
    if isinstance(value, dict | Mapping):
        items = {key: map_tensors(function, item, seen) for key, item in value.items()}
        if all(items[key] is item for key, item in value.items()) and not isinstance(value, dict):
            return value
        if type(value) is dict or not isinstance(value, dict | UserDict):  # other mappings may not copy safely
            return items
        copied = copy.copy(value)
        copied.update(items)
        return copied
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        return same_container(value, [map_tensors(function, item, seen) for item in value])
    return value


def children(container: Any, path: str) -> Iterator[tuple[Any, str, Any]]:
    """Yield the key or index, the dotted path and the value of each item of a mapping, list or tuple at `path`."""
    for key, item in container.items() if isinstance(container, dict | Mapping) else enumerate(container):
        yield key, f"{path}.{key}" if path else str(key), item


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted path and the value of each leaf. A list without tensors is one leaf."""
    if isinstance(value, dict | Mapping) or is_structure(value):
        for _, item_path, item in children(value, path):
            yield from leaves(item, item_path)
    else:
        yield path, value


def tensors(value: Any, path: str = "") -> Iterator[tuple[str, Tensorlike]]:
    return ((name, item) for name, item in leaves(value, path) if isinstance(item, TENSORS))


def is_structure(value: Any) -> bool:
    if isinstance(value, Group | tuple):
        return True
    return isinstance(value, list) and any(next(tensors(item), None) for item in value)


def materialize(value: Any) -> Any:
    """Return `value` with every lazy tensor read into a plain one."""
    return map_tensors(lambda item: item.tensor() if isinstance(item, Lazy) else item, value)


def deep_copy(value: Any) -> Any:
    """Return a copy that a user's function can change in place."""
    return map_tensors(lambda item: item if isinstance(item, Lazy) else item.clone(), value)


def from_numpy(value: Any) -> Any:
    """Return `value` with each numeric NumPy array or scalar converted to a tensor."""
    if isinstance(value, TENSORS):
        return value
    if type(value) is dict or (isinstance(value, Mapping) and any(isinstance(x, np.ndarray) for x in value.values())):
        return {key: from_numpy(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        return same_container(value, map(from_numpy, value))
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        return torch.from_numpy(np.array(value, dtype=value.dtype.newbyteorder("=")))
    return value


def _parse_numeral(field: str, text: str) -> str:
    try:
        return {"true": "1", "false": "0"}.get(text.lower()) or plain_numeral(str(text))
    except ValueError as error:
        raise SampleError(f"{field!r} is given a dtype, but {error}.", kind="dtype") from None


def as_tensors(value: Any, field: str) -> Any:
    """Convert numbers, lists of numbers and numeric text to a tensor, for a field that is given a dtype by name."""
    if value is None or isinstance(value, int | float | str) or (type(value) is list and not is_structure(value)):
        with suppress(ValueError, OverflowError):
            array = np.asarray(value)
            if array.dtype.kind == "U":
                array = np.vectorize(partial(_parse_numeral, field), [str])(array)
                whole = all(text.strip().lstrip("+-").isdecimal() for text in array.flat)
                array = array.astype(np.int64 if whole else np.float64)
            if array.dtype.kind in "biuf":
                return from_numpy(array)
        raise SampleError(f"{field!r} is given a dtype, but {value!r:.60} is no number. Correct it.", kind="dtype")
    return from_numpy(value)
