"""Finds this rank's device, and pins batches."""

import os
from typing import Any

import torch

from ..core.stage import Device
from ..errors import RecipeError
from ..tensors.tree import map_tensors

_KINDS = ("cuda", "xpu", "mps")
_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")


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
    """Return the device that a user's argument means, or raise if this machine does not have it."""
    if device is None:
        return None
    kind = accelerator()
    if device == "auto":
        return torch.device("cpu") if kind is None else torch.device(kind, _local_index(kind))
    found = torch.device(kind or "cuda", device) if isinstance(device, int) else torch.device(device)
    count = getattr(torch, found.type).device_count() if found.type == kind and kind in _KINDS else 0
    if found.type in _KINDS and (found.index or 0) >= count:
        raise RecipeError(
            f"to_device({device!r}): this process sees {count} {found.type.upper()} devices. "
            "Use 'auto' or 'cpu', or check the driver and the build of torch."
        )
    return found


def _local_index(kind: str) -> int:
    """Return the device that the trainer has selected, or else the one for the launcher's local rank."""
    backend = getattr(torch, kind)
    if kind == "mps":
        return 0
    rank = next((int(os.environ[name]) for name in _LOCAL_RANKS if os.environ.get(name, "").isdecimal()), 0)
    launched: int = rank % backend.device_count()
    if not backend.is_initialized():
        return launched
    # Device 0 is also current when none was selected. A context on it shows that the trainer did select it.
    has_chosen = kind == "cuda" and _has_context(0) and not _has_context(launched)
    return int(backend.current_device() or (0 if has_chosen else launched))


def _has_context(index: int) -> bool:
    """Return whether CUDA is initialized on a device. torch has no public function for this."""
    return bool(torch._C._cuda_hasPrimaryContext(index))  # type: ignore[attr-defined, unused-ignore]  # noqa: SLF001
