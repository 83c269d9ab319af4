"""Adapts a `Loader` to Accelerate, as the example scripts of diffusers use it."""

import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.utils import send_to_device

from ..errors import RecipeError, StateError
from ..stored.state import KEY
from .base import BaseLoader

_MICRO_BATCH = "train_micro_batch_size_per_gpu"
_AT_STEP = "is_at_optimizer_step"  # beside the loader's state, except in checkpoints of release 0.2


def prepare_loader(accelerator: Accelerator, loader: BaseLoader) -> "PreparedLoader":
    """Do what `accelerator.prepare` does for a stock `DataLoader`, without splitting the data again.

    The loader takes the accelerator's data-parallel ranks and, if it is shuffled, its accumulation. Batches go to the
    accelerator's device, `accumulate` also steps on an epoch's last batch, and `save_state` and `load_state` cover the
    loader. Loop over the result; its other attributes are the loader's.
    """
    if not isinstance(loader, BaseLoader):
        raise RecipeError(
            f"prepare_loader takes a latentpipes Loader, not {type(loader).__name__}. For a loop that counts steps, "
            "call forever() on its result."
        )
    if (config := _deepspeed_config(accelerator)).get(_MICRO_BATCH) == "auto":
        config[_MICRO_BATCH] = loader.batch_size or 1  # DeepSpeed only counts samples with it
    follow_ranks(accelerator, loader)
    return PreparedLoader(accelerator, loader)


def follow_ranks(accelerator: Accelerator, loader: BaseLoader, tensor_parallel: int = 1) -> None:
    """Give the same batches to the consecutive ranks that share a model's tensors or a sample's context."""
    config = getattr(accelerator, "parallelism_config", None)  # since Accelerate 1.10
    plugin = getattr(accelerator.state, "torch_tp_plugin", None)  # before it
    automatic = _deepspeed_config(accelerator).get("tensor_parallel", {}).get("autotp_size", 1)
    peers = max(tensor_parallel, automatic, getattr(config or plugin, "tp_size", 1)) * getattr(config, "cp_size", 1)
    if peers > 1:
        loader.follow_trainer(rank=accelerator.process_index // peers, world_size=accelerator.num_processes // peers)


def _deepspeed_config(accelerator: Accelerator) -> dict[str, Any]:
    return getattr(accelerator.state.deepspeed_plugin, "deepspeed_config", {})


class PreparedLoader(DataLoaderStateMixin):  # type: ignore[misc]
    """Wraps a loader for Accelerate. It is not a `DataLoader`, so `accelerator.prepare` returns it unchanged."""

    def __init__(self, accelerator: Accelerator, loader: BaseLoader) -> None:
        self.loader, self.gradient_state, self._accelerator = loader, accelerator.gradient_state, accelerator
        self._device = accelerator.device if accelerator.device_placement else None
        self._lacking_checkpoint: str | None = None  # the loaded one, if it has no loader state
        self._step_start: dict[int, dict[str, Any]] = {}  # Accelerate's count and the state, before a step that it fed
        self._follow_accumulation()
        self._registered: list[Any] = accelerator._custom_objects  # noqa: SLF001  # it has no way to unregister
        self._index = len(self._registered)
        accelerator.register_for_checkpointing(self)
        accelerator.register_save_state_pre_hook(self._register_again)
        accelerator.register_load_state_pre_hook(self._before_loading)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        self.begin()
        is_whole_pass = not self.loader.step
        try:
            for batch in self._on_device(self.loader):
                self.end_of_dataloader = self.loader.step == 0  # the last batch takes the loader into the next epoch
                yield batch
        finally:
            self.end()
            if is_whole_pass and self._is_validation():
                self._step_start = {}
                if self.loader.step:  # the next pass would restart, so that of a resumed run must too
                    self.loader.seek(self.loader.epoch * len(self))

    def _is_validation(self) -> bool:
        """Return whether it has a fixed order, and is prepared beside a loader that is shuffled for training."""
        loaders = [item.loader for item in self._registered if isinstance(item, PreparedLoader)]
        return not self._may_train() and any(loader.is_reshuffled for loader in loaders)

    def _may_train(self) -> bool:
        return self.loader.is_reshuffled or self.loader.accumulate > 1

    def forever(self) -> Iterator[Any]:
        return self._on_device(self.loader.forever())

    def _on_device(self, batches: Iterable[Any]) -> Iterator[Any]:
        if self._lacking_checkpoint and self.loader.is_reshuffled and not self.loader.global_step:
            raise StateError(
                f"{self._lacking_checkpoint} has no loader state, so the data would start again from its beginning. "
                "After load_state, call take_over(steps) on the prepared loader with the run's optimizer steps so far."
            )
        self._follow_accumulation()
        iterator = iter(batches)  # this may restart a pass
        self._note_step_start()
        for batch in iterator:
            yield batch if self._device is None else send_to_device(batch, self._device)
            self._note_step_start()

    def _note_step_start(self) -> None:
        if self._accumulation() > 1 and not self._unsaved_batches():
            self._step_start = {self._accelerator.step: self.loader.state_dict()}

    def _unsaved_batches(self) -> int:
        """Return the number of batches since the last optimizer step. No checkpoint holds their gradients."""
        return int(self._accelerator.step % self._accumulation())

    def take_over(self, steps: int) -> None:
        """Continue after `steps` optimizer steps if the loaded checkpoint has no loader state, and else do nothing."""
        if self._lacking_checkpoint:
            accumulate = self._accumulation()
            epochs, steps = divmod(steps, math.ceil(len(self) / accumulate))
            self.loader.seek(epochs * len(self) + steps * accumulate)
            self._accelerator.step, self._lacking_checkpoint = 0, None

    def state_dict(self) -> dict[str, Any]:
        unsaved = self._unsaved_batches()
        state = self._step_start.get(self._accelerator.step - unsaved) if unsaved else None
        return {**(state or self.loader.state_dict()), _AT_STEP: True}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        self.loader.load_state_dict(state_dict, strict)
        self._lacking_checkpoint, unsaved = None, self._unsaved_batches()  # Accelerate has just restored its count
        if not self._is_validation():
            self.loader.rewind(0 if _AT_STEP in state_dict else min(unsaved, self.loader.step))
            self._accelerator.step -= unsaved

    def _accumulation(self) -> int:
        steps = _deepspeed_config(self._accelerator).get("gradient_accumulation_steps")  # prepare() prefers this one
        return steps if isinstance(steps, int) else int(self._accelerator.gradient_accumulation_steps)

    def _follow_accumulation(self) -> None:
        if self._may_train():  # whole steps would pad a validation set
            self.loader.follow_trainer(accumulate=self._accumulation(), argument="gradient_accumulation_steps")

    def _register_again(self, *_: object) -> None:
        if not any(item is self for item in self._registered):
            self._registered.insert(self._index, self)

    def _before_loading(self, models: object, folder: str) -> None:
        """Leave the registered objects if the checkpoint has no loader state, since their number must match it."""
        self._register_again()
        files = list(Path(folder).glob("custom_checkpoint_*.pkl"))
        if len(files) < len(self._registered) and not any(map(_holds_state, files)):
            self._registered[:] = [item for item in self._registered if item is not self]
            self._lacking_checkpoint = folder

    def __getattr__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name.startswith("_") else getattr(self.loader, name)


def _holds_state(path: Path) -> bool:
    with path.open("rb") as file:
        return KEY.encode() in file.read(1024)  # without unpickling what may be a whole model
