"""Stages that run in the trainer and bring the batch to its device."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ...core.stage import Declaration, Device, DeviceStage, RowsStage
from ...errors import RecipeError
from ...tensors.dtypes import Dtypes, check_dtypes
from ..sample.values import Cast


@dataclass(frozen=True)
class Pin(DeviceStage):
    """Copy the batch to pinned memory, so that `to_device` need not wait. Without an accelerator, nothing."""

    def declare(self) -> Declaration:
        return Declaration(arranges=True)


@dataclass(frozen=True)
class ToDevice(DeviceStage):
    """Move the batch to `device`: "auto" is this rank's accelerator if there is one, and null stays put.

    Floating-point tensors take `dtype`, and bools and integers keep theirs; a mapping gives named fields their
    own. On CUDA the copy runs on a side stream, one batch ahead.
    """

    device: Device = "auto"
    dtype: Dtypes = None

    moves = True

    def __post_init__(self) -> None:
        check_dtypes(self.dtype)
        if isinstance(self.device, str | int) and self.device != "auto":
            try:
                torch.device(self.device if isinstance(self.device, str) else f"cuda:{self.device}")
            except RuntimeError:
                raise RecipeError(f"{self.device!r} is not a device. Try 'cuda', 'cuda:1', 'cpu' or 'auto'.") from None

    def declare(self) -> Declaration:
        return Declaration(casts_to=self.dtype)

    def last_stages(self) -> Sequence[RowsStage]:
        return [] if self.dtype is None else [Cast(self.dtype)]
