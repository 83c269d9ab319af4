"""Defines the base class of `Loader`, which handles the frameworks that inspect a loader. It imports none of them."""

import inspect
import math
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from torch.utils.data import DistributedSampler, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from ..errors import RecipeError, StateError
from ..order.schedule import Cursor
from ..plan import Plan
from ..stored.rules import FRESH_CYCLES

_ACCELERATE = (
    "With Accelerate, leave it out of accelerator.prepare() and skip_first_batches(), and loop over "
    "latentpipes.integrations.prepare_loader(accelerator, loader), which calls register_for_checkpointing."
)
_TRAINER = (
    "Pass the loader as train_dataset to a class MyTrainer(latentpipes.integrations.TrainerMixin, Trainer), with no "
    "get_train_dataloader and no ignore_data_skip."
)
_REBUILT = (
    "a latentpipes Loader cannot be rebuilt around a sampler, which would split the data twice and lose the "
    f"state. Use the loader itself: it splits between ranks and resumes already. {_ACCELERATE} With Lightning, give "
    "trainer.predict() iter(loader), and for overfit_batches use pipe.take(n). With Hugging Face's Trainer: "
    f"{_TRAINER}"
)
_PLAIN_TRAINER = (
    "a plain Trainer cannot resume a latentpipes Loader exactly: with ignore_data_skip it miscounts the batches of an "
    f"optimizer step, and without it a resume within an epoch fails. {_TRAINER}"
)
# Wrappers that would resume inexactly, by what they use of a loader and the module that does so.
_INEXACT = {
    "set_epoch": {"transformers.trainer": _PLAIN_TRAINER},
    "forever": {"transformers.trainer": _PLAIN_TRAINER},
    "__dict__": {
        "train.torch.train_loop_utils": (
            "Ray's prepare_data_loader fetches a batch ahead, so a resume from loader.state_dict() would lose that "
            "batch. Use the loader itself, and give the pipe to_device(ray.train.torch.get_device())."
        ),
        "fabric.wrappers": (
            "Fabric's wrapper counts epochs from 0, so it would undo a resume. Leave the loader out of "
            "setup_dataloaders(), and give the pipe to_device(fabric.device)."
        ),
    },
}


def _is_called_from(module: str, depth: int) -> bool:
    """Return whether code of `module` is at most `depth` frames above the caller."""
    frame = inspect.currentframe()
    for _ in range(depth + 1):  # no further: a callback that uses another loader has the framework above it too
        if (frame := frame and frame.f_back) and frame.f_globals.get("__name__", "").endswith(module):
            return True
    return False


class RunPosition(Protocol):
    """The part of a loader's position that this module uses."""

    plan: Plan

    @property
    def cursor(self) -> Cursor: ...
    @property
    def restored_cursor(self) -> Cursor | None: ...
    def epoch_length(self) -> int: ...
    def batches_left(self) -> int: ...
    def set_epoch(self, epoch: int) -> None: ...
    def seek(self, step: int) -> None: ...
    def rewind(self, batches: int) -> None: ...


class EpochSampler(DistributedSampler[int]):
    """Lets Lightning set the epoch. Because it is a `DistributedSampler`, Lightning does not add another.

    The loader never iterates over it. Code that iterates or rebuilds it is bypassing the loader, so that raises.
    """

    def __init__(self, position: RunPosition, **rebuilt: object) -> None:
        if rebuilt:
            raise RecipeError(_REBUILT)
        self._position = position
        sizes = set(position.plan.sizes)
        self.batch_size = int(sizes.pop()) if len(sizes) == 1 and not position.plan.lengths else None
        self.drop_last = position.plan.drop_last
        self.has_callback = False  # whether Lightning's callback has met the loader
        self.resumed_epoch: int | None = None  # the last epoch that began before a resume; setting it moves nothing

    @property
    def sampler(self) -> "EpochSampler":
        """Return itself, because it is also the `batch_sampler`, in which Lightning 2.5.0 expects a sampler."""
        return self

    def set_epoch(self, epoch: int) -> None:
        if not self.has_callback and _is_called_from("loops.fit_loop", 2):  # of lightning.pytorch or pytorch_lightning
            raise RecipeError(
                "Lightning cannot resume a latentpipes Loader exactly without its callback, which an entry point adds. "
                "Install latentpipes again with pip, or pass callbacks=[lp.integrations.lightning_callback()]."
            )
        if epoch == self.resumed_epoch:
            return
        position, is_resumed, self.resumed_epoch = self._position, self.resumed_epoch is not None, None
        cursor, is_reshuffled = position.cursor, isinstance(self, ShuffledSampler)
        if is_resumed and (cursor.epoch, 0 if is_reshuffled else cursor.step) > (epoch, 0):
            position.seek(epoch * len(self))  # it was repeated beside a longer loader, and would have restarted now
        elif cursor == position.restored_cursor and 0 <= epoch < cursor.epoch - (cursor.step == 0):
            raise StateError(
                f"sampler.set_epoch({epoch}) would drop the state just restored, which is in epoch {cursor.epoch}. "
                "Count epochs from loader.epoch. With Lightning, resume through ckpt_path. To go back on purpose, call "
                "loader.set_epoch."
            )
        position.set_epoch(int(epoch))

    def __len__(self) -> int:
        return self._position.epoch_length()

    def __iter__(self) -> NoReturn:
        raise RecipeError(_REBUILT)


class ShuffledSampler(EpochSampler, RandomSampler):
    """Makes Lightning warn about a shuffled validation loader, whose first batches its sanity check uses up."""


class BaseLoader(StatefulDataLoader):  # type: ignore[misc]
    """Provides the `DataLoader` attributes that only frameworks read, and raises where one would resume wrongly."""

    _auto_collation = False  # torch infers it from batch_sampler
    _position: RunPosition

    @property
    def is_reshuffled(self) -> bool:
        """Whether each epoch has another order, as it has in training and not in validation."""
        return bool(self._position.plan.order.shuffle and self._position.plan.fixed_epoch is None)

    @property
    def is_partly_used(self) -> bool:
        """Whether a loop has left it within an epoch. A restore or `seek` does not count."""
        return bool(self.step) and self._position.cursor != self._position.restored_cursor

    def batches_left(self) -> int:
        """Return the number of batches that this rank has yet to get in this epoch."""
        return self._position.batches_left()

    def rewind(self, batches: int) -> None:
        """After a restore, repeat the last `batches`, which belong to an optimizer step that was not finished."""
        try:
            self._position.rewind(batches)
        except StateError:
            raise StateError(
                f"the checkpoint is from {batches} batches into an optimizer step, and they cannot be repeated "
                "because the global batch or the data has changed in this epoch. Use one from right after a step."
            ) from None

    def set_cycled_epoch(self, epoch: int, batches: int) -> None:
        """Start the `epoch` of a trainer that cycles this loader to get `batches`. Each cycle is one of our epochs."""
        if self._position.plan.rules >= FRESH_CYCLES and (cycles := math.ceil(batches / len(self))) > 1:
            self._position.set_epoch(epoch * cycles)

    def _expose_sampler(self) -> None:
        sampler = (ShuffledSampler if self.is_reshuffled else EpochSampler)(self._position)
        attributes = {
            "sampler": sampler,
            "batch_sampler": sampler,
            "batch_size": sampler.batch_size,
            "drop_last": sampler.drop_last,
        }
        for name, value in attributes.items():
            object.__setattr__(self, name, value)  # torch forbids setting these after its constructor

    @staticmethod
    def _check_caller(used: str) -> None:
        """Raise if the code that uses this part of the loader belongs to a wrapper that would resume inexactly."""
        for module, message in _INEXACT[used].items():
            if _is_called_from(module, 2):
                raise RecipeError(message)

    if not TYPE_CHECKING:  # a type checker would accept every attribute and index if it saw these

        def __getitem__(self, index: Any) -> NoReturn:
            raise RecipeError(
                "a latentpipes Loader yields batches and is not a dataset. For samples, use loader.pipe[i]. With "
                f"Hugging Face's Trainer: {_TRAINER}"
            )

        def __getattribute__(self, name: str) -> Any:
            if name in _INEXACT:
                BaseLoader._check_caller(name)
            if name == "_is_accelerate_prepared":  # the first thing that accelerator.prepare asks
                raise RecipeError(
                    "accelerator.prepare() would split a latentpipes Loader's data a second time and lose its "
                    f"state. {_ACCELERATE}"
                )
            return object.__getattribute__(self, name)
