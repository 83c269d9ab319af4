"""Checks for NaN, Inf and overflow that are cheap enough to run on each block that is written into a batch."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch

from ..errors import SampleError

automatic_checks = ContextVar("latentpipes_automatic_checks", default=True)

_UNNAMED = "a tensor"
_REDO = "Encode it again, or leave it out."
_ADVICE = "on_error='replace' replaces such samples, and check_finite(False) turns the automatic checks off."
_HALF_INF = 0x7C00  # the bits of float16's Inf. Only a NaN has a larger magnitude.


@contextmanager
def finite_checks(enabled: bool) -> Iterator[None]:
    """Turn off the automatic checks inside the block, unless `enabled`. An explicit `check_finite` still runs."""
    token = automatic_checks.set(enabled and automatic_checks.get())
    try:
        yield
    finally:
        automatic_checks.reset(token)


def surely_finite(tensor: torch.Tensor) -> bool:
    """Return True if a quick test rules out NaN and Inf. A sum is one pass, and is finite only if all terms are."""
    if not tensor.is_floating_point() or tensor.itemsize == 1 or not tensor.is_cpu or not tensor.numel():
        return False
    if tensor.dtype != torch.float16:
        return math.isfinite(tensor.sum().item())
    bits = tensor.detach().view(torch.int16).numpy()  # its sum would often overflow
    return int(bits.max()) < _HALF_INF and int(bits.view("u2").max()) < _HALF_INF + (1 << 15)


def require_finite(tensor: torch.Tensor, name: str, advice: str = _REDO) -> None:
    """Raise a `SampleError` that counts the NaN and Inf in `tensor`, if it has any."""
    if not tensor.is_floating_point() or surely_finite(tensor):
        return
    tensor = tensor.float() if tensor.itemsize == 1 else tensor
    if not tensor.isfinite().all():
        counts = f"{int(tensor.isnan().sum()):,} NaN and {int(tensor.isinf().sum()):,} Inf"
        cause = f"{name} holds {counts} among {tensor.numel():,} values. {advice}"
        raise SampleError(cause, kind="not_finite")


def check_field(tensor: torch.Tensor, name: str) -> None:
    """Call `require_finite` for a field that is being loaded, with advice on the relevant arguments."""
    require_finite(tensor, name, f"{_REDO} {_ADVICE}")


def copy_checked(block: torch.Tensor, out: torch.Tensor, name: str | None = None) -> None:
    """Copy `block` to `out`, and raise if a value overflows. With a field's `name`, also raise for NaN and Inf."""
    out.copy_(block)
    may_overflow = block.dtype != out.dtype and _narrows(block.dtype, out.dtype) and automatic_checks.get()
    if (name is not None or may_overflow) and not surely_finite(out):
        if name is not None:
            check_field(block, name)
        if may_overflow:
            _require_in_range(block.detach(), out.dtype)


def to_checked(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return `tensor.to(dtype)`, or raise if a value overflows."""
    if tensor.dtype == dtype:
        return tensor
    out = torch.empty_like(tensor, dtype=dtype)
    copy_checked(tensor, out)
    return out


@contextmanager
def name_overflow_errors(field: str) -> Iterator[None]:
    """Put the name of `field` in the message of an overflow inside the block."""
    try:
        yield
    except SampleError as error:
        if field and error.kind == "not_finite" and error.cause.startswith(_UNNAMED):
            error.cause = field + error.cause.removeprefix(_UNNAMED)
        raise


@cache
def _limits(dtype: torch.dtype) -> tuple[float, float]:
    """Return the nearest numbers below and above the range of `dtype` that are not rounded into it."""
    if not dtype.is_floating_point:
        return torch.iinfo(dtype).min - 1, torch.iinfo(dtype).max + 1
    info = torch.finfo(dtype)
    limit = info.max + math.ldexp(info.eps, math.frexp(info.max)[1] - 2)
    return -limit, limit


@cache
def _narrows(source: torch.dtype, target: torch.dtype) -> bool:
    """Tell whether `target` has the smaller range. That of bfloat16 counts as equal to that of float32."""
    if any(dtype == torch.bool or dtype.is_complex for dtype in (source, target)):
        return False
    return any(abs(new) * 1.01 < abs(old) for old, new in zip(_limits(source), _limits(target), strict=True))


def _require_in_range(block: torch.Tensor, dtype: torch.dtype) -> None:
    """Raise if `dtype` cannot hold a value of `block`. A stored NaN or Inf overflows only an integer dtype."""
    if not block.numel():
        return
    if block.dtype != torch.uint8 and (block.itemsize == 1 or not block.dtype.is_signed):
        block = block.float()  # torch has no reductions for float8 and the wider unsigned integers
    low, high = _limits(dtype)
    for extreme in torch.aminmax(block.nan_to_num(0, 0, 0) if dtype.is_floating_point else block):
        if not low < (value := extreme.item()) < high:
            name = str(dtype).removeprefix("torch.")
            cause = f"{_UNNAMED} holds {value:g}, which overflows {name}. Cast this field to a wider dtype. {_ADVICE}"
            raise SampleError(cause, kind="not_finite", stage="cast")
