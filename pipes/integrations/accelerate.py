"""Adapts a `Loader` to Accelerate, as the example scripts of diffusers use it."""

from collections.abc import Iterator
from typing import Any

from accelerate import Accelerator
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.utils import send_to_device

from ..errors import RecipeError
from .base import BaseLoader, check_accumulation


def prepare_loader(accelerator: Accelerator, loader: BaseLoader) -> "PreparedLoader":
    """Do what `accelerator.prepare` does for a stock `DataLoader`, without splitting the data again.

    Batches go to the accelerator's device, `accumulate` also steps on an epoch's last batch, and `save_state` and
    `load_state` cover the loader. Loop over the result; its other attributes are the loader's.
    """
    if not isinstance(loader, BaseLoader):
        raise RecipeError(
            f"prepare_loader takes a latentpipes Loader, not {type(loader).__name__}. For loader.forever(), call "
            "accelerator.register_for_checkpointing(loader) instead."
        )
    check_accumulation(loader.accumulate, accelerator.gradient_accumulation_steps, "gradient_accumulation_steps")
    accelerator.register_for_checkpointing(loader)
    return PreparedLoader(accelerator, loader)


class PreparedLoader(DataLoaderStateMixin):  # type: ignore[misc]
    """Wraps a loader for Accelerate. It is not a `DataLoader`, so `accelerator.prepare` returns it unchanged."""

    def __init__(self, accelerator: Accelerator, loader: BaseLoader) -> None:
        self.loader, self.gradient_state = loader, accelerator.gradient_state
        self._device = accelerator.device if accelerator.device_placement else None

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        self.begin()
        try:
            for batch in self.loader:
                self.end_of_dataloader = self.loader.step == 0  # the last batch takes the loader into the next epoch
                yield batch if self._device is None else send_to_device(batch, self._device)
        finally:
            self.end()

    def __getattr__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name.startswith("_") else getattr(self.loader, name)
