"""Dtypes by name."""

from collections.abc import Mapping

import torch

from ..errors import RecipeError
from ..messages import suggest

Dtype = torch.dtype | str
Dtypes = Dtype | Mapping[str, Dtype | None] | None
"""One dtype for every floating-point field, a dtype for each named field, or None for as stored."""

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
    if isinstance(dtypes, Mapping):
        for dtype in dtypes.values():
            if dtype is not None:
                to_dtype(dtype)
    elif dtypes is not None and not to_dtype(dtypes).is_floating_point:
        raise RecipeError(
            f"one dtype for all fields must be a floating-point one, not {dtypes}. "
            f"Name the fields to convert: {{'field': {str(dtypes)!r}}}."
        )


def target(dtypes: Dtypes, field: str, stored: torch.dtype) -> torch.dtype:
    """The dtype that a tensor in `field` gets."""
    if isinstance(dtypes, Mapping):
        named = dtypes.get(field)
        return stored if named is None else to_dtype(named)
    return to_dtype(dtypes) if dtypes is not None and stored.is_floating_point else stored
