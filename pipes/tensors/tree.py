"""Tensors nested in dicts, lists and tuples."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from .lazy import Lazy, Tensorlike

TENSORS = (Lazy, torch.Tensor)


class Group(list[Any]):
    """A list that is structure, not data: `collate` batches its items one by one, even if it has none."""


def like(container: list[Any] | tuple[Any, ...], items: Iterable[Any]) -> Any:
    """`items` in a container of the same type."""
    return type(container)(*items) if hasattr(container, "_fields") else type(container)(items)


def map_tensors(function: Callable[[Any], Any], value: Any, seen: dict[int, Any] | None = None) -> Any:
    """`value` with `function` applied to each tensor. A tensor that stands twice is still one afterwards."""
    seen = {} if seen is None else seen
    if isinstance(value, TENSORS):
        if id(value) not in seen:
            seen[id(value)] = value, function(value)  # keeps the id taken
        return seen[id(value)][1]
    if isinstance(value, dict):
        items = {key: map_tensors(function, item, seen) for key, item in value.items()}
        if type(value) is dict:
            return items
        copy = value.copy()
        copy.update(items)
        return copy
    if isinstance(value, list | tuple):
        return like(value, [map_tensors(function, item, seen) for item in value])
    return value


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """(dotted path, item) for each item. Lists without tensors count as one item."""
    if isinstance(value, dict) or is_structure(value):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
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


def from_numpy(value: Any) -> Any:
    """A tensor for a numeric NumPy array or scalar; anything else as it is."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        return torch.from_numpy(np.array(value, dtype=value.dtype.newbyteorder("=")))
    return value
