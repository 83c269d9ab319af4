"""Counts and picks the variants of samples, in the same way for a live pipe, `check`, `precompute` and its reader.

A sample's variants are the combinations of one index on each **axis**: a column of values, a list or a number of draws.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..order.hashing import Ints
from .rows import Rows


class Axis(NamedTuple):
    name: str  # the column that it fills, or "__draw_0__", "__draw_1__" and so on for draws without a column
    is_draws: bool = False  # its variants differ only in what the later random stages draw


def pick_variants(rows: Rows, axis: str, counts: Sequence[int]) -> list[int]:
    """Return each sample's index on `axis`: the one that `rows.picks` forces, or else a draw for this visit.

    The draw depends on the axis's name and not on the running stage, so all stages that ask for one axis agree.
    """
    if rows.picks.variants is not None:
        forced: list[int] = rows.picks.variants[axis].tolist() if axis in rows.picks.variants else [0] * len(rows)
        return forced
    visit = replace(rows, noise_key=["variants", axis], picks=replace(rows.picks, picked={}), repeats_draws=False)
    return [rng.integers(count) for rng, count in zip(visit.rngs(), counts, strict=True)]


def all_variants(counts: Mapping[str, Ints], num_samples: int) -> tuple[Ints, dict[str, Ints]]:
    """List every variant of samples that have `counts` on each axis. Return each one's sample, and its indices.

    A sample's variants are adjacent, and the last axis changes fastest. The indices fit `SampleIndices.variants`.
    """
    totals = np.prod([np.ones(num_samples, np.int64), *counts.values()], axis=0)
    samples = np.repeat(np.arange(num_samples), totals)
    rest, indices = np.arange(len(samples)) - (np.cumsum(totals) - totals)[samples], {}
    for name in reversed(list(counts)):
        rest, indices[name] = np.divmod(rest, counts[name][samples])
    return samples, {name: indices[name] for name in counts}
