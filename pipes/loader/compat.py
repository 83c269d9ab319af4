"""What training frameworks find when they look into a loader."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, ParamSpec

from torch.utils.data import DistributedSampler, RandomSampler

from ..errors import RecipeError, StateError, warn
from .position import Position

_ACCELERATE = (
    "With Accelerate, leave it out of accelerator.prepare() and skip_first_batches(), call "
    "accelerator.register_for_checkpointing(loader), and give the pipe to_device(accelerator.device)."
)
_REBUILT = (
    "a latentpipes Loader cannot be rebuilt around a sampler, which would split the data twice and lose the "
    f"state. Use the loader itself: it splits between ranks and resumes already. {_ACCELERATE} With Lightning, give "
    "trainer.predict() iter(loader), and for overfit_batches use pipe.take(n)."
)


_STAGE_FOR = {
    "batch_size": "pipe.batch(size)",
    "drop_last": "pipe.batch(size, drop_last=True)",
    "shuffle": "pipe.shuffle()",
    "sampler": "pipe.shuffle(), pipe.filter(...) or lp.mix(...); the loader splits between ranks by itself",
    "batch_sampler": "pipe.batch(size, by=...)",
    "collate_fn": "pipe.collate(mode), and after it pipe.map(fn) for a function of the batch",
    "pin_memory": "pipe.pin()",
}

P = ParamSpec("P")


def refuse_torch_options(constructor: Callable[P, None]) -> Callable[P, None]:
    """Name the stage for each option of torch's `DataLoader` that is a stage here."""

    @functools.wraps(constructor)
    def checked(*args: P.args, **kwargs: P.kwargs) -> None:
        given = [*["batch_size"] * (len(args) > 2), *(name for name in kwargs if name in _STAGE_FOR)]
        if given:
            raise _NoSuchOption(" ".join(f"A Loader has no {name}: use {_STAGE_FOR[name]}." for name in given))
        constructor(*args, **kwargs)

    return checked


class _NoSuchOption(RecipeError, TypeError):
    pass


@dataclass
class EpochSize:
    """What `loader.dataset` is."""

    samples: int

    def __len__(self) -> int:
        return self.samples

    def __getitem__(self, index: object) -> NoReturn:
        raise RecipeError("loader.dataset only has a length. For samples, use loader.pipe[i] or pipe.samples().")


class EpochSampler(DistributedSampler[int]):
    """Lightning sets the epoch through it, and adds no sampler of its own because of its class.

    The loader does not run on it. Whatever iterates or rebuilds it has taken the loader apart, and is stopped.
    """

    def __init__(self, position: Position, **rebuilt: object) -> None:
        if rebuilt:
            raise RecipeError(_REBUILT)
        self._position = position
        self._resumed: int | None = None  # the epoch at whose start the last call put a restored loader
        sizes = set(position.plan.sizes)
        self.batch_size = int(sizes.pop()) if len(sizes) == 1 else None
        self.drop_last = position.plan.drop_last

    def set_epoch(self, epoch: int) -> None:
        position, epoch = self._position, int(epoch)
        cursor, restored = position.cursor, position.cursor == position.anchor
        if restored and 0 <= epoch < cursor.epoch - (cursor.step == 0):
            raise StateError(
                f"sampler.set_epoch({epoch}) would drop the state just restored, which is in epoch {cursor.epoch}. "
                "Count epochs from loader.epoch. With Lightning, resume through ckpt_path; with Fabric, leave the "
                "loader out of setup_dataloaders(). To go back on purpose, call loader.set_epoch."
            )
        if self._resumed == cursor.epoch < epoch and cursor.step <= 1:
            warn(
                f"The trainer resumed in epoch {cursor.epoch} and left it after {cursor.step} of its {len(self):,} "
                "steps, so the rest is skipped. Lightning does that when max_steps is set and the checkpoint is from "
                "an epoch's end. To resume exactly, save with every_n_train_steps, or set only max_epochs."
            )
        position.set_epoch(epoch)
        self._resumed = epoch if restored and (position.cursor.epoch, position.cursor.step) == (epoch, 0) else None

    def __len__(self) -> int:
        return len(self._position.schedule())

    def __iter__(self) -> NoReturn:
        raise RecipeError(_REBUILT)


class ShuffledSampler(EpochSampler, RandomSampler):
    """By this class Lightning warns of a shuffled validation loader, whose first batches its sanity check uses up."""


class DataLoaderCompat:
    """The attributes of a `DataLoader` that frameworks read and the loader does not run on."""

    _auto_collation = False  # torch infers it from batch_sampler

    def _show(self, position: Position) -> None:
        moves_on = position.plan.order.shuffle and position.plan.fixed_epoch is None
        sampler = (ShuffledSampler if moves_on else EpochSampler)(position)
        shown = {
            "sampler": sampler,
            "batch_sampler": sampler,
            "batch_size": sampler.batch_size,
            "drop_last": sampler.drop_last,
        }
        for name, value in shown.items():
            object.__setattr__(self, name, value)  # torch refuses to set these after its constructor

    if not TYPE_CHECKING:  # where it would make every attribute valid

        def __getattr__(self, name: str) -> Any:
            if name == "_is_accelerate_prepared":  # the first thing that accelerator.prepare asks
                raise RecipeError(
                    "accelerator.prepare() would split a latentpipes Loader's data a second time and lose its "
                    f"state. {_ACCELERATE}"
                )
            return object.__getattribute__(self, name)
