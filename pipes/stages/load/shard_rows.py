"""Each sample's row of what its shard holds."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ...core.rows import ABSENT
from ...errors import SampleError
from ...tensors.columns import Picked, RowsOf
from ...tensors.ref import Ref
from ...tensors.tree import unshared


def take_rows(
    paths: Sequence[str], numbers: Sequence[Any], by_name: Mapping[str, Mapping[str, Any]]
) -> dict[str, Sequence[Any]]:
    """From each sample's shard and row number, and each field's value in each shard."""
    picked: dict[Any, Picked] = {path: ([], []) for path in dict.fromkeys(paths)}
    for place, path in enumerate(paths):
        places, own = picked[path]
        places.append(place)
        own.append(numbers[place])
    are_numbers = set(map(type, numbers)) == {int}

    def one_by_one(name: str) -> list[Any]:
        takers = {path: _row_taker(name, value, path) for path, value in by_name[name].items()}
        return [takers[path](row) for path, row in zip(paths, numbers, strict=True)]

    return {name: (are_numbers and RowsOf.of(values, picked)) or one_by_one(name) for name, values in by_name.items()}


def _row_taker(name: str, value: Any, path: str) -> Callable[[Any], Any]:
    if isinstance(value, Ref):
        return value.row_taker()

    def take(row: int) -> Any:
        has_rows = isinstance(value, list) or (isinstance(value, torch.Tensor) and value.dim())
        if value is not ABSENT and not (has_rows and row < len(value)):
            raise SampleError(f"{name} has no row {row}. Name only what has rows in `keys`.", file=path, kind="index")
        return value if value is ABSENT else unshared(value[row])

    return take
