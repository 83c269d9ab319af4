"""What training frameworks find in `loader.sampler`."""

from typing import NoReturn

from torch.utils.data import DistributedSampler

from ..errors import RecipeError
from .position import Position


class EpochSampler(DistributedSampler[int]):
    """Lightning sets the epoch through it, and adds no sampler of its own because of its class.

    The loader does not run on it. Whatever iterates it has taken the loader apart, and is stopped.
    """

    def __init__(self, position: Position) -> None:
        self._position = position

    def set_epoch(self, epoch: int) -> None:
        self._position.set_epoch(int(epoch))

    def __len__(self) -> int:
        return len(self._position.schedule())

    def __iter__(self) -> NoReturn:
        raise RecipeError(
            "a latentpipes Loader was rebuilt around its sampler, which would split the data twice and lose the "
            "state. Use the loader itself: it splits between ranks already. With Accelerate, leave it out of "
            "accelerator.prepare() and call accelerator.register_for_checkpointing(loader)."
        )
