"""Each sample's row of what its shard holds."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ...core.rows import ABSENT
from ...errors import SampleError
from ...tensors.columns import RowSelection, ShardRowsColumn
from ...tensors.dtypes import Dtype, name_of, to_dtype
from ...tensors.ref import Ref
from ...tensors.tree import deep_copy


def take_rows(
    paths: Sequence[str], numbers: Sequence[Any], by_name: Mapping[str, Mapping[str, Any]]
) -> dict[str, Sequence[Any]]:
    """From each sample's shard and row number, and each field's value in each shard."""
    picked: dict[Any, RowSelection] = {path: ([], []) for path in dict.fromkeys(paths)}
    for place, path in enumerate(paths):
        places, own = picked[path]
        places.append(place)
        own.append(numbers[place])
    are_numbers = set(map(type, numbers)) == {int}

    def one_by_one(name: str) -> list[Any]:
        takers = {path: _row_taker(name, value, path) for path, value in by_name[name].items()}
        return [takers[path](row) for path, row in zip(paths, numbers, strict=True)]

    return {
        name: (are_numbers and ShardRowsColumn.of(values, picked)) or one_by_one(name)
        for name, values in by_name.items()
    }


def _row_taker(name: str, value: Any, path: str) -> Callable[[Any], Any]:
    if isinstance(value, Ref):
        return value.row_taker()

    def take(row: int) -> Any:
        has_rows = isinstance(value, list) or (isinstance(value, torch.Tensor) and value.dim())
        if value is not ABSENT and not (has_rows and row < len(value)):
            raise SampleError(f"{name} has no row {row}. Name only what has rows in `keys`.", file=path, kind="index")
        return value if value is ABSENT else deep_copy(value[row])

    return take


def viewed(name: str, value: Any, view: Dtype | None, shape: Any) -> Ref:
    """The same bytes as a tensor of the dtype `view` and of `shape`. By default only the last size changes."""
    if not isinstance(value, Ref) or value.strides:
        raise SampleError(f"{name!r} is no array or bytes column, so it has no view.", kind="dtype")
    size, dtype = math.prod(value.shape) * value.dtype.itemsize, value.dtype if view is None else to_dtype(view)
    sizes = [*value.shape[:-1], -1] if shape is None else [int(n) for n in shape]
    if sizes.count(-1) == 1 and (others := -math.prod(sizes)) > 0:
        sizes[sizes.index(-1)] = size // dtype.itemsize // others
    if min(sizes, default=0) < 0 or math.prod(sizes) * dtype.itemsize != size:
        cause = f"the {size:,} bytes of {name!r} are no {name_of(dtype)} tensor of shape {sizes}. Correct `view`."
        raise SampleError(cause, file=value.file.path, kind="shape")
    return Ref(value.file, value.offset, dtype, tuple(sizes), None, value.stage)
