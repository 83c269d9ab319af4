"""Stages that run in the trainer and bring the batch to its device."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

import torch

from ...core.arguments import as_list
from ...core.stage import Declaration, Device, DeviceStage, Fields, RowsStage
from ...errors import RecipeError
from ...tensors.dtypes import Dtypes, check_dtypes
from ..sample.values import Cast


@dataclass(frozen=True)
class Pin(DeviceStage):
    """Copy the batch to pinned memory, so that `to_device` need not wait. Without an accelerator it does nothing.

    pipe.batch(8).pin().to_device()
    """

    def declare(self) -> Declaration:
        return Declaration(arranges=True)


@dataclass(frozen=True)
class ToDevice(DeviceStage):
    """Move the batch to the GPU, and cast it on the way.

        pipe.batch(8).to_device("auto", dtype="bfloat16", keep=["timestep", "size"])

    Args:
        device: "auto" is this rank's accelerator if there is one, and null stays put
        dtype: for floating-point tensors, or a mapping as in `cast`. Bools and integers keep theirs.
        keep: floats not to cast, as names, dotted paths or globs: bfloat16 would turn 0.9987 into 1.0, and 1023 into
            1024

    With workers, a thread starts the copy before the trainer asks for the batch; on CUDA it runs on a side stream.
    """

    device: Device = "auto"
    dtype: Dtypes = None
    _: KW_ONLY
    keep: Fields = ()

    moves = True

    def __post_init__(self) -> None:
        check_dtypes(self.dtype)
        if isinstance(self.device, str | int) and self.device != "auto":
            try:
                torch.device(self.device if isinstance(self.device, str) else f"cuda:{self.device}")
            except RuntimeError:
                raise RecipeError(f"{self.device!r} is not a device. Try 'cuda', 'cuda:1', 'cpu' or 'auto'.") from None

    def declare(self) -> Declaration:
        if not self.keep or self.dtype is None:
            return Declaration(casts_to=self.dtype)
        dtypes = self.dtype if isinstance(self.dtype, Mapping) else {"*": self.dtype}
        kept = dict.fromkeys(as_list(self.keep))
        return Declaration(casts_to=kept | {name: dtype for name, dtype in dtypes.items() if name not in kept})

    def last_stages(self) -> Sequence[RowsStage]:
        return [] if self.dtype is None else [Cast(self.declare().casts_to)]
