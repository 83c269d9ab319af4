"""Checks what an encoder returns for a batch, and arranges it for the shard writer."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from ...errors import RecipeError, SampleError
from ...stored.precomputed import VALUES
from ...stored.result_fields import FieldPath, Form, flat_name
from ...stored.shard_writer import ResultGroup
from ...tensors.finite import require_finite
from ...tensors.tree import from_numpy


class ResultField(NamedTuple):
    path: FieldPath
    form: Form
    values: Any  # a tensor with the batch first, or a list with an item or None for each sample
    is_kept: bool = False


def result_fields(value: Any, path: FieldPath, count: int, is_kept: bool = False) -> Iterator[ResultField]:
    """Yield the fields of a result for `count` samples. A field that `is_kept` comes as a list, and may be text."""
    if value is None or isinstance(value, int | float | np.generic):  # the same for all samples
        value = [value] * count
    if isinstance(value, Mapping) and value and all(isinstance(key, str) for key in value):
        for key, item in value.items():
            yield from result_fields(item, (*path, key), count, is_kept)
        return
    name, value = flat_name(path), from_numpy(value)
    if isinstance(value, torch.Tensor):
        if value.shape[:1] != (count,):
            raise RecipeError(
                f"{name!r} has the shape {list(value.shape)}, for a batch of {count}. Put the batch first"
            )
        yield ResultField(path, "tensor", _copied(value))
        return
    if isinstance(value, list | tuple):
        if len(value) != count:
            raise RecipeError(f"{name!r} has {len(value)} tensors, for a batch of {count}. Put the batch first")
        present = [item for item in value if item is not None]
        if all(isinstance(item, (int, float, str) if is_kept else (int, float)) for item in present):
            yield ResultField(path, "value" if present else "none", list(value), is_kept)
            return
        if all(isinstance(item, Mapping) for item in present):
            keys = dict.fromkeys(key for item in present for key in item)
            yield from result_fields({x: [(item or {}).get(x) for item in value] for x in keys}, path, count, is_kept)
            return
        with suppress(TypeError, ValueError, RuntimeError):
            tensors = [None if item is None else _copied(torch.as_tensor(item)) for item in value]
            yield ResultField(path, "tensor" if is_kept else "list", tensors)
            return
        with suppress(TypeError):
            if is_kept and json.dumps(value):  # such as lists of tags
                yield ResultField(path, "value", list(value))
                return
    raise RecipeError(
        f"{name!r} must be a tensor, a list with a tensor, a number or None for each sample, or a dict of these. "
        "To store a text field of the pipe, name it in keep"
    )


def result_groups(
    fields: Sequence[ResultField], entries: Sequence[Mapping[str, str | None]]
) -> tuple[list[ResultGroup], dict[int, SampleError]]:
    """Return the finite results, and the errors of the other samples by their index in the batch."""
    forms, by_name = {x.path: x.form for x in fields}, {flat_name(x.path): x for x in fields}
    if len(by_name) < len(fields):
        raise RecipeError("a nested result has the dotted name of another one. Rename one of them")
    if all(isinstance(field.values, torch.Tensor) for field in fields):
        with suppress(SampleError):
            return [ResultGroup(entries, _finite({name: x.values for name, x in by_name.items()}), forms)], {}
    good, errors = [], {}
    for place, entry in enumerate(entries):
        items = {name: item for name, field in by_name.items() if (item := field.values[place]) is not None}
        values = {name: item for name, item in items.items() if not isinstance(item, torch.Tensor)}
        try:
            for name in (name for name, x in values.items() if isinstance(x, float) and not math.isfinite(x)):
                if not by_name[name].is_kept:
                    raise SampleError(f"its result {name!r} is {values[name]}. Give None instead.", kind="not_finite")
            tensors = _finite({name: item[None] for name, item in items.items() if name not in values})
            good.append(ResultGroup([{**entry, VALUES: json.dumps(values) if values else None}], tensors, forms))
        except SampleError as error:
            errors[place] = error
    return good, errors


def _copied(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a result to the CPU, because the encoder may reuse its buffer."""
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _finite(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    for name, tensor in tensors.items():
        advice = "If the encoder overflows in float16, run it in float32 or bfloat16. Otherwise leave the sample out."
        values = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        require_finite(values, f"its result {name!r}", advice)
    return tensors
