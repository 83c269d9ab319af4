"""What training frameworks find when they look into a loader."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, ParamSpec

from torch.utils.data import DistributedSampler, RandomSampler

from ..errors import RecipeError, StateError
from .lightning import check_epoch_fits, check_last_epoch, resumed_epoch
from .position import Position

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
    """The object whose method in `module` is at most `depth` calls above the function that asks, or None."""
    frame = inspect.currentframe()
    for _ in range(depth + 1):  # no further: a callback that uses another loader has the framework above it too
        if (frame := frame and frame.f_back) and frame.f_globals.get("__name__", "").endswith(module):
            return frame.f_locals.get("self")
    return None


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
        sizes = set(position.plan.sizes)
        self.batch_size = int(sizes.pop()) if len(sizes) == 1 and not position.plan.lengths else None
        self.drop_last = position.plan.drop_last

    @property
    def sampler(self) -> "EpochSampler":
        """It is the loader's `batch_sampler` too, in which Lightning 2.5.0 expects a sampler."""
        return self

    def set_epoch(self, epoch: int) -> None:
        loop = _caller("loops.fit_loop", 3)  # of lightning.pytorch or pytorch_lightning
        position, epoch = self._position, int(epoch) if loop is None else resumed_epoch(loop)
        cursor, restored = position.cursor, position.cursor == position.anchor
        if restored and 0 <= epoch < cursor.epoch - (cursor.step == 0):
            raise StateError(
                f"sampler.set_epoch({epoch}) would drop the state just restored, which is in epoch {cursor.epoch}. "
                "Count epochs from loader.epoch. With Lightning, resume through ckpt_path; with Fabric, leave the "
                "loader out of setup_dataloaders(). To go back on purpose, call loader.set_epoch."
            )
        position.set_epoch(epoch)
        if loop is not None and loop.restarting and loop.max_batches == len(self) and position.cursor.epoch == epoch:
            steps_left = position.schedule(position.cursor).steps_left(position.cursor)
            check_epoch_fits(loop, steps_left, restored=position.anchor is not None)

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

    def _check_caller(self) -> None:
        """Check a resume in `__len__`, which is the only call that Lightning is sure to make before it stops."""
        if (loop := _caller("loops.fit_loop", 2)) is not None:
            check_last_epoch(loop)

    if not TYPE_CHECKING:  # where these would make every attribute and index valid

        def __getitem__(self, index: Any) -> NoReturn:
            raise RecipeError(
                "a latentpipes Loader yields batches and is no dataset. For samples, use loader.pipe[i]. With Hugging "
                f"Face's Trainer: {_TRAINER}"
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
