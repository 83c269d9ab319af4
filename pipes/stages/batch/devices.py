"""Stages that run in the trainer's process and move the batch to its device."""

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

        pipe.batch(8).to_device("auto", dtype="bfloat16")

    Args:
        device: "auto" is this rank's accelerator if there is one, and null does not move the batch
        dtype: for latents and embeddings, or a mapping as in `cast`. Bools, integers, scalars and unpadded vectors of
            at most 8 values keep theirs, because bfloat16 would turn a timestep of 0.9987 into 1.0.
        keep: more fields not to cast, as names, dotted paths or globs

    With workers, a thread starts the copy before the trainer asks for the batch; on CUDA it runs on a side stream.
    """

    device: Device = "auto"
    dtype: Dtypes = None
    _: KW_ONLY
    keep: Fields = ()

    moves = True

    def __post_init__(self) -> None:
        check_dtypes(self.dtype)
        for name in as_list(self.keep) if isinstance(self.dtype, Mapping) else ():
            self.require(self.dtype.get(name) is None, f"{name!r} is in keep and has a dtype. Remove one of them")  # type: ignore[union-attr]
        if isinstance(self.device, str | int) and self.device != "auto":
            try:
                torch.device(self.device if isinstance(self.device, str) else f"cuda:{self.device}")
            except RuntimeError:
                raise RecipeError(f"{self.device!r} is not a device. Try 'cuda', 'cuda:1', 'cpu' or 'auto'.") from None

    def declare(self) -> Declaration:
        if not self.keep:
            return Declaration(casts_to=self.dtype)
        dtypes = self.dtype if isinstance(self.dtype, Mapping) else {"*": self.dtype}
        kept = dict.fromkeys(as_list(self.keep))
        return Declaration(casts_to=kept | {name: dtype for name, dtype in dtypes.items() if name not in kept})

    def last_stages(self) -> Sequence[RowsStage]:
        return [] if self.dtype is None else [Cast(self.declare().casts_to)]
