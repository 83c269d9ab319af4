"""Stages that run in the trainer and bring the batch to its device."""

import os
from dataclasses import dataclass
from typing import Any

import torch

from ...core.stage import Stage
from ...errors import RecipeError
from ...tensors.dtypes import Dtypes, check_dtypes
from ...tensors.tree import map_tensors


def _accelerator() -> torch.device | None:
    return torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None


@dataclass(frozen=True)
class Pin(Stage):
    """Copy the batch to pinned memory, so that `to_device` need not wait. Without an accelerator, nothing."""

    def run(self, batch: Any) -> Any:
        accelerator = _accelerator()
        if accelerator is None or accelerator.type == "mps":
            return batch
        return map_tensors(lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor, batch)


@dataclass(frozen=True)
class ToDevice(Stage):
    """Move the batch to `device`: "auto" is this rank's accelerator if there is one, and null stays put.

    Floating-point tensors take `dtype`, and bools and integers keep theirs; a mapping gives named fields their
    own. On CUDA the copy runs on a side stream, one batch ahead.
    """

    device: torch.device | str | int | None = "auto"
    dtype: Dtypes = None

    def __post_init__(self) -> None:
        check_dtypes(self.dtype)
        if isinstance(self.device, str | int) and self.device != "auto":
            try:
                torch.device(self.device if isinstance(self.device, str) else f"cuda:{self.device}")
            except RuntimeError:
                raise RecipeError(f"{self.device!r} is not a device. Try 'cuda', 'cuda:1', 'cpu' or 'auto'.") from None

    def resolve(self) -> torch.device | None:
        """Raises if the device is not on this machine."""
        if self.device is None:
            return None
        accelerator = _accelerator()
        if self.device == "auto":
            if accelerator is None:
                return torch.device("cpu")
            # A trainer that has set its device knows best; before that, the launcher's word counts.
            index = torch.accelerator.current_device_index() or int(os.environ.get("LOCAL_RANK", 0))
            return torch.device(accelerator.type, index % torch.accelerator.device_count())
        if isinstance(self.device, int):
            device = torch.device(accelerator.type if accelerator else "cuda", self.device)
        else:
            device = torch.device(self.device)
        if device.type in ("cuda", "xpu", "mps"):
            count = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
            if (device.index or 0) >= count:
                raise RecipeError(
                    f"{self.describe()}: this process sees {count} {device.type.upper()} devices. "
                    "Use 'auto' or 'cpu', or check the driver and the build of torch."
                )
        return device
