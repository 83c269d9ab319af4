"""Refusing NaN and Inf."""

from typing import Any

import torch

from ..errors import SampleError


def require_finite(tensor: Any, name: str, file: str | None) -> None:
    if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point() or not tensor.numel():
        return
    tensor = tensor.float() if tensor.itemsize == 1 else tensor
    if not tensor.sum().isfinite() and not tensor.isfinite().all():  # the sum is quicker, but may overflow
        counts = f"{int(tensor.isnan().sum()):,} NaN and {int(tensor.isinf().sum()):,} Inf"
        cause = f"{name} holds {counts} among {tensor.numel():,} values. Encode it again, or leave it out."
        raise SampleError(cause, file=file, kind="not_finite")
