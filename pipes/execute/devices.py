"""Which device is this rank's, and pinning."""

import os
from types import ModuleType
from typing import Any

import torch

from ..core.stage import Device
from ..errors import RecipeError
from ..tensors.tree import map_tensors

_KINDS = ("cuda", "xpu", "mps")
_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")


def _backend(kind: str) -> ModuleType:
    backend: ModuleType = getattr(torch, kind)
    return backend


def accelerator() -> str | None:
    if not hasattr(torch, "accelerator"):  # before torch 2.6
        return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else None
    found = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return None if found is None else found.type


def pin(batch: Any) -> Any:
    if accelerator() in (None, "mps"):
        return batch
    return map_tensors(lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor, batch)


def resolve(device: Device) -> torch.device | None:
    """With its index, if it has one. Raises if it is not on this machine."""
    if device is None:
        return None
    kind = accelerator()
    if device == "auto":
        return torch.device("cpu") if kind is None else torch.device(kind, _own_index(kind))
    found = torch.device(kind or "cuda", device) if isinstance(device, int) else torch.device(device)
    if found.type in _KINDS and (found.index or 0) >= (
        count := _backend(kind).device_count() if kind == found.type else 0
    ):
        raise RecipeError(
            f"to_device({device!r}): this process sees {count} {found.type.upper()} devices. "
            "Use 'auto' or 'cpu', or check the driver and the build of torch."
        )
    return found


def _own_index(kind: str) -> int:
    """A trainer that has set its device knows best; before that, the launcher's word counts."""
    backend = _backend(kind)
    if kind == "mps":
        return 0
    rank = next((int(os.environ[name]) for name in _LOCAL_RANKS if os.environ.get(name, "").isdecimal()), 0)
    launched: int = rank % backend.device_count()
    if not backend.is_initialized():
        return launched
    # Device 0 is also the current one when nobody has chosen. That the trainer has, shows in where it has a context.
    has_chosen = kind == "cuda" and _has_context(0) and not _has_context(launched)
    return int(backend.current_device() or (0 if has_chosen else launched))


def _has_context(index: int) -> bool:
    """torch has no public way to ask."""
    return bool(torch._C._cuda_hasPrimaryContext(index))  # type: ignore[attr-defined, unused-ignore]  # noqa: SLF001
