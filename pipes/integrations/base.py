"""Defines the base class of `Loader`, which handles the frameworks that inspect a loader. It imports none of them."""

import inspect
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from torch.utils.data import DistributedSampler, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from ..errors import RecipeError, StateError
from ..order.schedule import Cursor
from ..plan import Plan
from .lightning import check_epoch_fits, check_epoch_length, check_last_epoch, resumed_epoch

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
# Frameworks that would resume inexactly, by the attribute that they look up and the module that does so.
_INEXACT = {
    "set_epoch": (
        "transformers.trainer",
        "a plain Trainer cannot resume a latentpipes Loader exactly: with ignore_data_skip it miscounts the batches of "
        f"an optimizer step, and without it a resume within an epoch fails. {_TRAINER}",
    ),
    "__dict__": (
        "train.torch.train_loop_utils",
        "Ray's prepare_data_loader fetches a batch ahead, so a resume from loader.state_dict() would lose that batch. "
        "Use the loader itself, and give the pipe to_device(ray.train.torch.get_device()).",
    ),
}


def _caller(module: str, depth: int) -> Any:
    """Return the `self` of a method in `module` that is at most `depth` frames above the caller, or None."""
    frame = inspect.currentframe()
    for _ in range(depth + 1):  # no further: a callback that uses another loader has the framework above it too
        if (frame := frame and frame.f_back) and frame.f_globals.get("__name__", "").endswith(module):
            return frame.f_locals.get("self")
    return None


def check_accumulation(accumulate: int, trainers: int, argument: str) -> None:
    """Raise if a loader plans other optimizer steps than the trainer takes. With `accumulate=1` it plans none."""
    if accumulate not in (1, trainers):
        raise RecipeError(
            f"the loader has accumulate={accumulate}, but the trainer has {argument}={trainers}. Give both the same."
        )


class RunPosition(Protocol):
    """The part of a loader's position that its sampler uses."""

    plan: Plan

    @property
    def cursor(self) -> Cursor: ...
    @property
    def restored_cursor(self) -> Cursor | None: ...
    @property
    def accumulate(self) -> int: ...
    def epoch_length(self) -> int: ...
    def batches_left(self) -> int: ...
    def set_epoch(self, epoch: int) -> None: ...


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

    @property
    def sampler(self) -> "EpochSampler":
        """Return itself, because it is also the `batch_sampler`, in which Lightning 2.5.0 expects a sampler."""
        return self

    def set_epoch(self, epoch: int) -> None:
        loop = _caller("loops.fit_loop", 3)  # of lightning.pytorch or pytorch_lightning
        position, epoch = self._position, int(epoch) if loop is None else resumed_epoch(loop)
        cursor, restored = position.cursor, position.cursor == position.restored_cursor
        if restored and 0 <= epoch < cursor.epoch - (cursor.step == 0):
            raise StateError(
                f"sampler.set_epoch({epoch}) would drop the state just restored, which is in epoch {cursor.epoch}. "
                "Count epochs from loader.epoch. With Lightning, resume through ckpt_path; with Fabric, leave the "
                "loader out of setup_dataloaders(). To go back on purpose, call loader.set_epoch."
            )
        position.set_epoch(epoch)
        if loop is None:
            return
        if loop.trainer.lightning_module.automatic_optimization:
            check_accumulation(position.accumulate, loop.trainer.accumulate_grad_batches, "accumulate_grad_batches")
        if restored and getattr(loop.trainer.train_dataloader, "sampler", None) is self:
            check_epoch_length(loop, len(self))
        if loop.restarting and loop.max_batches == len(self) and position.cursor.epoch == epoch:
            check_epoch_fits(loop, position.batches_left(), restored=position.restored_cursor is not None)

    def __len__(self) -> int:
        return self._position.epoch_length()

    def __iter__(self) -> NoReturn:
        raise RecipeError(_REBUILT)


class ShuffledSampler(EpochSampler, RandomSampler):
    """Makes Lightning warn about a shuffled validation loader, whose first batches its sanity check uses up."""


class BaseLoader(StatefulDataLoader):  # type: ignore[misc]
    """Provides the `DataLoader` attributes that only frameworks read, and raises where one would resume wrongly."""

    _auto_collation = False  # torch infers it from batch_sampler

    def _expose_sampler(self, position: RunPosition) -> None:
        is_reshuffled = position.plan.order.shuffle and position.plan.fixed_epoch is None
        sampler = (ShuffledSampler if is_reshuffled else EpochSampler)(position)
        attributes = {
            "sampler": sampler,
            "batch_sampler": sampler,
            "batch_size": sampler.batch_size,
            "drop_last": sampler.drop_last,
        }
        for name, value in attributes.items():
            object.__setattr__(self, name, value)  # torch forbids setting these after its constructor

    def _check_caller(self) -> None:
        """Check a resume in `__len__`, which is the only call that Lightning is sure to make before it stops."""
        if (loop := _caller("loops.fit_loop", 2)) is not None:
            check_last_epoch(loop)

    if not TYPE_CHECKING:  # a type checker would accept every attribute and index if it saw these

        def __getitem__(self, index: Any) -> NoReturn:
            raise RecipeError(
                "a latentpipes Loader yields batches and is not a dataset. For samples, use loader.pipe[i]. With "
                f"Hugging Face's Trainer: {_TRAINER}"
            )

        def __getattribute__(self, name: str) -> Any:
            if name in _INEXACT and _caller(_INEXACT[name][0], 1) is not None:
                raise RecipeError(_INEXACT[name][1])
            if name == "_is_accelerate_prepared":  # the first thing that accelerator.prepare asks
                raise RecipeError(
                    "accelerator.prepare() would split a latentpipes Loader's data a second time and lose its "
                    f"state. {_ACCELERATE}"
                )
            return object.__getattribute__(self, name)
