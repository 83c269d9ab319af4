"""Calling a user's function on samples, with its own randomness."""

import inspect
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ..errors import RecipeError
from .rows import Rows

_seeding = threading.RLock()  # the global generators are every thread's


def wants_rng(function: Callable[..., Any]) -> bool:
    try:
        return "rng" in inspect.signature(function).parameters
    except ValueError:  # a builtin
        return False


def apply_function(
    function: Callable[..., Any], label: str, values: Sequence[Any], rows: Rows, seeded: bool = False
) -> list[Any]:
    """`function` of each value, which must give something."""
    results = call_each(function, label, rows.loaded(values), rows, seeded)
    if any(result is None for result in results):
        raise RecipeError(f"{label} returned None. Return the sample; to leave samples out, use filter.")
    return results


def call_each(function: Callable[..., Any], label: str, values: Sequence[Any], rows: Rows, seeded: bool) -> list[Any]:
    """If `seeded`, the global generators are each sample's own. If not, drawing from them gets a warning."""
    extras = [{"rng": rng} for rng in rows.rngs()] if wants_rng(function) else [{}] * len(rows)
    if seeded:
        results = []
        with _seeding, _generators_restored():
            for value, extra, rng in zip(values, extras, rows.rngs("global"), strict=True):
                torch.default_generator.manual_seed(rng.integers(1 << 32))
                np.random.seed(rng.integers(1 << 32))
                random.seed(rng.integers(1 << 62))
                results.append(function(value, **extra))
        return results
    before = _generator_states()
    results = [function(value, **extra) for value, extra in zip(values, extras, strict=True)]
    if _generator_states() != before:
        rows.warn_once(
            f"{label} draws from a global generator of torch, NumPy or Python, so a resumed run gets other values. "
            "Pass seeded=True to `map` or `from_dataset`, or draw from the parameter `rng`."
        )
    return results


def _generator_states() -> tuple[object, ...]:
    numpy_state: Any = np.random.get_state(legacy=False)
    parts = [part.tobytes() if isinstance(part, np.ndarray) else part for part in numpy_state["state"].values()]
    return torch.get_rng_state().numpy().tobytes(), parts, random.getstate()


@contextmanager
def _generators_restored() -> Iterator[None]:
    states = torch.get_rng_state(), np.random.get_state(legacy=False), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
