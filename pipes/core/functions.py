"""Imports a user's function by name, and calls it on samples with reproducible randomness."""

import importlib
import inspect
import os
import random
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np
import torch

from ..errors import RecipeError
from ..messages import suggest
from ..order.hashing import key_of
from .rng import Rng
from .rows import Rows
from .trust import check_import

_seed_lock = threading.RLock()  # all threads share the global generators

# The context that each call of a user's function runs in, once it is seeded. `precompute` watches calls with it.
around_calls: ContextVar[Callable[[], AbstractContextManager[None]]] = ContextVar("around_calls", default=nullcontext)


def _renew_lock() -> None:
    """Replace the lock in a forked child, because the thread that held it may not exist there."""
    global _seed_lock
    _seed_lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def import_module(name: str) -> ModuleType:
    """Import a user's module. The working folder is searched too, as with `python -m`."""
    if not name or name.startswith(".") or "/" in name:
        raise RecipeError(f"{name!r} is not a module's name. Add its folder to PYTHONPATH, and give the name alone.")
    if "" not in sys.path and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # never removed, because spawned workers import by this path too
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module exists, and something that it imports is missing
        raise RecipeError(f"there is no module {name!r}. Add its folder to PYTHONPATH.") from None


def import_object(name: str) -> Any:
    """Import "package.module:attribute"."""
    module, _, attribute = name.partition(":")
    if not module or not attribute or module.startswith(".") or "/" in module:
        raise RecipeError(f"{name!r} must have the form 'package.module:name'.")
    check_import(name)
    found: Any = import_module(module)
    for part in attribute.split("."):
        if not hasattr(found, part):
            public = [key for key in dir(found) if not key.startswith("_")]
            raise RecipeError(f"{name}: {module} has no {part!r}. {suggest(part, public)}")
        found = getattr(found, part)
    return found


def as_function(function: Callable[..., Any] | str) -> Callable[..., Any]:
    """Return the function for an argument that is either a function or its `module:name`."""
    found: Callable[..., Any] = import_object(function) if isinstance(function, str) else function
    if not callable(found):
        raise RecipeError(f"{function!r} must name a function, not a {type(found).__name__}.")
    return found


def wants_rng(function: Callable[..., Any]) -> bool:
    try:
        return "rng" in inspect.signature(function).parameters
    except ValueError:  # a builtin
        return False


def apply_function(
    function: Callable[..., Any], label: str, values: Sequence[Any], rows: Rows, seeded: bool = False
) -> list[Any]:
    """Call `function` on each value with its tensors loaded, and raise if it returns None."""
    results = call_each(function, rows.loaded(values), rows, seeded)
    if any(result is None for result in results):
        raise RecipeError(f"{label} returned None. Return the sample; to leave samples out, use filter.")
    return results


def call_each(function: Callable[..., Any], values: Sequence[Any], rows: Rows, seeded: bool) -> list[Any]:
    """Call `function` on each value, with the global generators seeded for that sample.

    A sample's seed depends on the stage's noise key, which is numbered among the stages that are declared random: those
    with `seeded=True` or a parameter `rng`. Other stages get no number, so that adding one changes no other stage's
    noise. In `.map(f).map(f)` both then have the same key, and `rows.occurrence` (0 and 1) keeps their seeds apart.
    `seeded` is the user's argument; it only says which of the two seeds to use.
    """
    rows = replace(rows, repeats_draws=False)  # it may draw a timestep or noise, which `variants(n)` must not freeze
    extras = [{"rng": rng} for rng in rows.rngs()] if wants_rng(function) else [{}] * len(rows)
    rngs = rows.rngs("global") if seeded else rows.rngs("global", str(rows.occurrence))
    results, around = [], around_calls.get()
    with _temporary_seeds() as seed:
        for value, extra, rng in zip(values, extras, rngs, strict=True):
            seed(rng)
            with around():
                results.append(function(value, **extra))
    return results


@contextmanager
def seeded_for_table(*subject: object) -> Iterator[None]:
    """Seed the global generators for a table stage's function, so every rank and restart builds the same table."""
    with _temporary_seeds() as seed:
        seed(Rng(key_of("table", *subject)))
        yield


@contextmanager
def _temporary_seeds() -> Iterator[Callable[[Rng], None]]:
    """Yield a function that seeds the global generators of torch, NumPy and Python, and restore them afterwards."""
    generators = [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]

    def seed(rng: Rng) -> None:
        torch_seed = rng.integers(1 << 32)
        for generator in generators:
            generator.manual_seed(torch_seed)
        np.random.seed(rng.integers(1 << 32))
        random.seed(rng.integers(1 << 62))

    with _seed_lock:
        torch_states = [generator.get_state() for generator in generators]
        numpy_state, python_state = np.random.get_state(legacy=False), random.getstate()
        try:
            yield seed
        finally:
            for generator, state in zip(generators, torch_states, strict=True):
                generator.set_state(state)
            np.random.set_state(numpy_state)
            random.setstate(python_state)
