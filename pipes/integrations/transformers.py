"""Adapts a `Loader` to Hugging Face's `Trainer`.

The Trainer computes its position from `global_step`, skips that many batches, and groups the rest for accumulation by
their indices. So it gets a stock `DataLoader` over the indices of the batches, where skipping reads nothing.
"""

import json
import math
from collections.abc import Iterator
from fractions import Fraction
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader, Dataset
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from ..errors import RecipeError, StateError, warn
from .accelerate import follow_ranks
from .base import BaseLoader

_KEY = "latentpipes"  # among the callbacks' states in trainer_state.json


class TrainerMixin(Trainer if TYPE_CHECKING else object):  # type: ignore[misc]
    """Lets a `Trainer` take a `Loader` as `train_dataset` and as `eval_dataset`, and resume exactly.

    List it first: `class MyTrainer(TrainerMixin, Trainer)`. Any other dataset is handled as before.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise RecipeError(
                f"TrainerMixin must come before the Trainer: class {cls.__name__}(TrainerMixin, Trainer)."
            )

    def train(self, resume_from_checkpoint: Any = None, *args: Any, strict: bool = True, **options: Any) -> Any:
        """With `strict=False`, a checkpoint that does not fit the loader is resumed at the Trainer's step."""
        if not isinstance(loader := self.train_dataset, BaseLoader):
            return super().train(resume_from_checkpoint, *args, **options)
        if self.args.ignore_data_skip:
            raise RecipeError(
                "ignore_data_skip=True makes the Trainer miscount the batches of an optimizer step after a resume. "
                "Remove it: a latentpipes Loader reads nothing that is skipped."
            )
        if getattr(getattr(self.accelerator, "parallelism_config", None), "sp_size", 1) > 1:
            raise RecipeError(
                "with sp_size above 1 the Trainer counts each batch several times, so it cannot resume a latentpipes "
                "Loader exactly. Use context parallelism, with cp_size."
            )
        accumulation, folder = self.args.gradient_accumulation_steps, resume_from_checkpoint
        self._follow_ranks(loader).follow_trainer(accumulate=accumulation, argument="gradient_accumulation_steps")
        folder = get_last_checkpoint(self.args.output_dir) if folder is True else folder
        saved = json.loads(Path(folder, "trainer_state.json").read_bytes()) if folder else {}
        self._loader_callback = _LoaderCallback(_BatchDataset(loader), accumulation, saved, strict)
        self.add_callback(self._loader_callback)
        try:
            return super().train(resume_from_checkpoint, *args, **options)
        finally:
            self.remove_callback(self._loader_callback)

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, BaseLoader):
            return super().get_train_dataloader()
        if not self.is_in_train:
            return self._follow_ranks(self.train_dataset)
        self._loader_callback.resume()  # before the Trainer measures an epoch, whose length a state can change
        # Without a separate generator, each pass would draw from the global one, which dropout uses.
        return DataLoader(self._loader_callback.batches, collate_fn=itemgetter(0), generator=torch.Generator())

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        return self._follow_ranks(data) if isinstance(data, BaseLoader) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        is_loader = isinstance(test_dataset, BaseLoader)
        return self._follow_ranks(test_dataset) if is_loader else super().get_test_dataloader(test_dataset)

    def _follow_ranks(self, loader: BaseLoader) -> BaseLoader:
        follow_ranks(self.accelerator, loader, self.get_tp_size())
        return loader

    def num_examples(self, dataloader: Any) -> Any:
        batches = getattr(dataloader, "dataset", None)
        return super().num_examples(batches.loader if isinstance(batches, _BatchDataset) else dataloader)


class _BatchDataset(Dataset[Any]):
    """A dataset whose item i is batch i of the loader's epoch. Items must be requested in order."""

    def __init__(self, loader: BaseLoader) -> None:
        self.loader = loader
        self.iterator: Iterator[Any] | None = None

    def __len__(self) -> int:
        return len(self.loader)

    def __getitem__(self, step: int) -> Any:
        if step != self.loader.step:
            raise StateError(
                f"the Trainer asks for batch {step} of the epoch, but the loader is at batch {self.loader.step}. "
                "Something else has iterated over it or moved it. To inspect a batch, call loader.peek()."
            )
        if self.iterator is None:
            self.iterator = iter(self.loader)
        return next(self.iterator)


class _LoaderCallback(TrainerCallback):  # type: ignore[misc]
    """Keeps the loader's state in the Trainer's, and the loader in the Trainer's epoch."""

    def __init__(self, batches: _BatchDataset, accumulation: int, saved: dict[str, Any], strict: bool) -> None:
        self.batches, self.loader, self.accumulation, self.strict = batches, batches.loader, accumulation, strict
        self.global_step, self.saved = saved.get("global_step", 0), saved.get("stateful_callbacks", {}).get(_KEY)
        self.epoch = 0  # the next to begin

    def resume(self) -> None:
        if self.global_step:
            try:
                self._restore(self.saved)
                return
            except StateError as error:
                cause, place = str(error).partition(". ")[0], "epoch {}, batch {}".format(*self._trainer_place())
                problem = f"cannot resume exactly from step {self.global_step}: {cause}."
                if self.strict:
                    fix = (
                        f"Undo the change, or call train(..., strict=False) to resume at the Trainer's count, {place}."
                    )
                    raise StateError(f"{problem} {fix}") from None
                warn(f"The Trainer {problem} It resumes at {place}, so samples may be repeated or left out.")
        self.epoch, step = self._trainer_place()
        self.loader.seek(self.epoch * len(self.loader) + step)

    def _trainer_place(self) -> tuple[int, int]:
        """Return the epoch and the batch in it that the Trainer computes from its count of steps."""
        epoch, updates = divmod(self.global_step, math.ceil(len(self.loader) / self.accumulation))
        return epoch, updates * self.accumulation

    def _restore(self, saved: dict[str, Any] | None) -> None:
        loader = self.loader
        if saved is None:
            raise StateError("the checkpoint has no loader state, as it was saved without TrainerMixin")
        loader.load_state_dict(saved["state"])
        self.epoch, step = self._trainer_place()
        ratio = Fraction(loader.accumulate, saved.get("accumulate", 1))  # ranks can be traded for accumulation
        traded = saved["samples"] and saved["samples"] / ratio, saved["steps"] * ratio
        if (self._global_batch(), len(loader)) not in [(saved["samples"], saved["steps"]), traded]:
            raise StateError("the global batch (batch size times ranks) or gradient_accumulation_steps has changed")
        if (loader.epoch, loader.step) != (self.epoch, step):
            raise StateError(
                f"the loader was at epoch {loader.epoch}, batch {loader.step}, so gradient_accumulation_steps has "
                "changed or a callback ended an epoch early"
            )

    def _global_batch(self) -> int | None:
        size = self.loader.batch_size  # None where buckets differ; the steps of an epoch then show a change
        return size * self.loader.world_size if size else None

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.loader.set_epoch(self.epoch)
        self.epoch, self.batches.iterator = self.epoch + 1, None

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        sizes = {"samples": self._global_batch(), "steps": len(self.loader), "accumulate": self.loader.accumulate}
        state.stateful_callbacks[_KEY] = {"state": self.loader.state_dict(), **sizes}
