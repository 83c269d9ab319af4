"""Explains the parts of torch's `DataLoader` interface that a `Loader` does not have."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn, ParamSpec

from ..errors import RecipeError

P = ParamSpec("P")

_STAGE_FOR = {
    "batch_size": "pipe.batch(size)",
    "drop_last": "pipe.batch(size, drop_last=True)",
    "shuffle": "pipe.shuffle()",
    "sampler": "pipe.shuffle(), pipe.filter(...) or lp.mix(...); the loader splits between ranks by itself",
    "batch_sampler": "pipe.batch(size, by=...)",
    "collate_fn": "pipe.collate(mode), and after it pipe.map(fn) for a function of the batch",
    "pin_memory": "pipe.pin()",
}


def reject_torch_options(constructor: Callable[P, None]) -> Callable[P, None]:
    """Make `constructor` name the stage that replaces each option of torch's `DataLoader`."""

    @functools.wraps(constructor)
    def checked(*args: P.args, **kwargs: P.kwargs) -> None:
        given = ["batch_size"] if len(args) > 2 else []  # Loader(pipe, 32), after self
        given += [name for name in kwargs if name in _STAGE_FOR]
        if given:
            raise _NoSuchOption(" ".join(f"A Loader has no {name}: use {_STAGE_FOR[name]}." for name in given))
        constructor(*args, **kwargs)

    return checked


class _NoSuchOption(RecipeError, TypeError):
    pass


@dataclass
class EpochSize:
    """The value of `loader.dataset`, which has only a length."""

    samples: int

    def __len__(self) -> int:
        return self.samples

    def __getitem__(self, index: object) -> NoReturn:
        raise RecipeError("loader.dataset only has a length. For samples, use loader.pipe[i] or pipe.samples().")
