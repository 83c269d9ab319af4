"""Finds this rank's device, and pins and moves batches."""

import os
from typing import Any

import torch

from ..core.stage import Device
from ..errors import RecipeError
from ..tensors.tree import map_tensors

GPUS = ("cuda", "xpu")  # the kinds that have an index and pinned memory
_KINDS = (*GPUS, "mps")
_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")


def accelerator() -> str | None:
    if not hasattr(torch, "accelerator"):  # before torch 2.6
        return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else None
    found = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return None if found is None else found.type


def pin(batch: Any) -> Any:
    if accelerator() in (None, "mps"):
        return batch
    return map_tensors(lambda tensor: _pinned(tensor) if tensor.is_cpu else tensor, batch)


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    is_expanded = tensor.layout == torch.strided and 0 in tensor.stride()  # `pin_memory` cannot write to such strides
    return (tensor.contiguous() if is_expanded else tensor).pin_memory()


def move(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    if device.type == "mps" and tensor.dtype == torch.float64:  # Python floats collate to float64, which MPS lacks
        tensor = tensor.float()
    # torch keeps pinned memory until the copy has ended. Any other memory may be recycled as soon as this returns.
    return tensor.to(device, non_blocking=device.type == "cuda" and tensor.is_pinned())


def resolve(device: Device) -> torch.device | None:
    """Return the device that a user's argument means, or raise if this machine does not have it."""
    if device is None:
        return None
    if device == "auto":
        return torch.device("cpu") if (kind := accelerator()) is None else torch.device(kind, _local_index(kind))
    found = torch.device(accelerator() or "cuda", device) if isinstance(device, int) else torch.device(device)
    if found.type not in _KINDS:  # even asking for a GPU starts its driver, which forked children then cannot use
        return found
    if (found.index or 0) >= (count := getattr(torch, found.type).device_count()):
        raise RecipeError(
            f"to_device({device!r}): this process sees {count} {found.type.upper()} devices. "
            "Use 'auto' or 'cpu', or check the driver and the build of torch."
        )
    return found


def with_index(device: torch.device | None) -> torch.device | None:
    """Return a GPU with this thread's current index if it has none, so that other threads use the same GPU."""
    if device is None or device.type not in GPUS or device.index is not None:
        return device
    return torch.device(device.type, getattr(torch, device.type).current_device())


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
