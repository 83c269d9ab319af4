"""Computes the order of the rest of an epoch after the data has changed."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from .curve import ONE
from .hashing import Ints, key_of, words
from .order import Bucket, Order, Part
from .permutation import permute
from .quotas import apportion

Counts = NDArray[np.int32]


@dataclass
class SourceProgress:
    """What the current epoch has delivered of one source."""

    count: Counts  # how often each row was seen
    missed: Counts  # the passes that had finished before the row was added
    removed: int = 0  # delivered samples whose rows have been removed since


def parts_by_stratum(order: Order) -> dict[tuple[int, int], list[Part]]:
    """Group the parts by (source, stratum). The rows of one group are drawn equally often."""
    strata: dict[tuple[int, int], list[Part]] = {}
    for bucket in order.buckets:
        for part in bucket.parts:
            strata.setdefault((part.source, part.stratum), []).append(part)
    return strata


def rows_of(parts: Sequence[Part]) -> Ints | slice:
    if parts[0].rows is None:
        return slice(None)
    return np.concatenate([part.rows for part in parts if part.rows is not None])


def remaining_samples(
    order: Order, progress: Sequence[SourceProgress], budgets: Sequence[Hashable], delivered: int
) -> list[int]:
    """Return the number of samples still to come from each group of `parts_by_stratum`.

    Sources with equal `budgets` share a number of samples, which for () is the whole epoch's. A source whose budget is
    None counts passes instead, so each of its rows must be seen that often. A curve continues from the fraction of
    the epoch that `delivered` samples are.
    """
    strata, remaining = parts_by_stratum(order), {}
    quotas = {stratum: sum(part.quota for part in parts) for stratum, parts in strata.items()}
    for stratum, parts in strata.items():
        if budgets[stratum[0]] is None:
            count = progress[stratum[0]].count[rows_of(parts)]
            owed = np.maximum(quotas[stratum] // len(count) - count, 0)
            remaining[stratum] = max(quotas[stratum] - int(count.sum()), int(owed.sum()))
    for budget in set(budgets) - {None}:
        shared = {stratum: quota for stratum, quota in quotas.items() if budgets[stratum[0]] == budget}
        sources = [source for source, other in zip(progress, budgets, strict=True) if other == budget]
        spent = delivered if budget == () else sum(int(source.count.sum()) + source.removed for source in sources)
        rest = max(sum(shared.values()) - spent, 0)
        weights = list(shared.values())
        if order.curve:
            time = order.time_at(delivered)
            later = [quota * (ONE - order.given_at(source, time)) for (source, _), quota in shared.items()]
            weights = later if any(later) else weights
        remaining |= zip(shared, apportion(rest, weights), strict=True)
    return [remaining[stratum] for stratum in strata]


def segment_of(
    order: Order,
    number: int,
    epoch: int,
    progress: Sequence[SourceProgress],
    remaining: Sequence[int],
    counts_passes: Sequence[bool],
    lags: Sequence[int] | None,
    delivered: int,
) -> Order:
    """Return the order of segment `number`. In a source that counts passes, new rows catch up on missed passes.

    `lags` has a value for each part of each bucket, or is None under rules that do not carry them over.
    """
    curve = order.curve.after(order.time_at(delivered)) if order.curve else None
    lag_of = dict(zip((part for bucket in order.buckets for part in bucket.parts), lags or (), strict=False))
    replaced: dict[Part, Part] = {}
    for (stratum, parts), rest in zip(parts_by_stratum(order).items(), remaining, strict=True):
        rows, source = rows_of(parts), progress[stratum[0]]
        level = source.count[rows] + source.missed[rows]
        key = key_of("rest", order.seed, epoch, number, *stratum) if order.shuffle else None
        draws = _draws(source.count[rows] if counts_passes[stratum[0]] else level, rest, parts, key, lags is not None)
        is_paused = curve is not None and not curve.given[stratum[0]][1]  # so it must not catch up now
        edges = np.cumsum([0, *(part.size for part in parts)])
        for part, (start, end) in zip(parts, pairwise(edges), strict=True):
            rounds = _rounds(part, level[start:end], level[start:end] + draws[start:end])
            lag = 0 if is_paused else lag_of.get(part, 0)
            replaced[part] = replace(part, quota=sum(each.quota for each in rounds), rounds=rounds, lag=lag)
    buckets = [Bucket(x.label, [replaced[part] for part in x.parts if replaced[part].quota]) for x in order.buckets]
    return replace(order, buckets=buckets, segment=number, curve=curve)


def _draws(level: Counts, total: int, parts: Sequence[Part], key: int | None, spreads: bool) -> Counts:
    """Spread `total` draws over the rows, starting with the lowest `level`, which is a row's count of passes.

    Without a `key` to shuffle by, a short pass takes the first rows: of each part if it `spreads`, or else of all.
    """
    below = np.cumsum(np.bincount(level))  # the rows that the pass after each level draws
    costs = np.append(0, np.cumsum(below))
    top = int(np.searchsorted(costs, total, "right")) - 1
    passes, short = divmod(total - int(costs[top]), len(level))
    draws: Counts = np.maximum(top + passes - level, 0)
    if short:
        due = np.flatnonzero(level <= top + passes)
        if key is not None and parts[0].shards is not None:  # whole shards, so that few are fetched
            sizes = np.concatenate([np.diff(part.shards) for part in parts if part.shards is not None])
            due = due[np.argsort(words(key, np.searchsorted(np.cumsum(sizes), due, "right")), kind="stable")]
        elif key is not None:
            due = due[permute(np.arange(short), len(due), key)]
        elif spreads:
            edges = np.searchsorted(due, np.cumsum([0, *(part.size for part in parts)])).tolist()
            counts = np.diff([edge * short // len(due) for edge in edges])
            due = np.concatenate([due[start : start + count] for start, count in zip(edges, counts, strict=False)])
        draws[due[:short]] += 1
    return draws


def _rounds(part: Part, level: Counts, final: Counts) -> list[Part]:
    """Return a round for each run of passes over the same rows. Pass n draws the rows with level <= n < final."""
    rounds = []
    marks = np.flatnonzero(np.bincount(level, minlength=int(final.max()) + 1) + np.bincount(final)).tolist()
    for low, high in pairwise(marks):
        if len(places := np.flatnonzero((level <= low) & (low < final))):
            shards = None if part.shards is None else np.unique(np.searchsorted(places, part.shards))
            rounds.append(Part(part.source, len(places), len(places) * (high - low), part.at(places), shards))
    return rounds
