"""The order of what is left of an epoch after the data has changed."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from .hashing import Ints, key_of, words
from .order import Bucket, Order, Part
from .permutation import permute
from .quotas import apportion

Counts = NDArray[np.int32]
Unit = tuple[int, int]  # a source and one of its strata: rows that are drawn equally often


@dataclass
class Seen:
    """What this epoch has had of one source."""

    count: Counts  # how often each row has come
    missed: Counts  # the passes that were over before the row was added
    gave: int  # samples in all, with those that have been removed since


def units_of(order: Order) -> dict[Unit, list[Part]]:
    units: dict[Unit, list[Part]] = {}
    for bucket in order.buckets:
        for part in bucket.parts:
            units.setdefault((part.source, part.stratum), []).append(part)
    return units


def rows_of(parts: Sequence[Part]) -> Ints | slice:
    if parts[0].rows is None:
        return slice(None)
    return np.concatenate([part.rows for part in parts if part.rows is not None])


def rests_of(order: Order, seen: Sequence[Seen], budgets: Sequence[Hashable], delivered: int) -> list[int]:
    """How many samples each unit has still to give.

    Sources with one entry in `budgets` share a number of samples, which for () is the whole epoch's. Those with None
    owe each of their rows its passes.
    """
    units, rests = units_of(order), {}
    quotas = {unit: sum(part.quota for part in parts) for unit, parts in units.items()}
    for unit, parts in units.items():
        if budgets[unit[0]] is None:
            count = seen[unit[0]].count[rows_of(parts)]
            owed = np.maximum(quotas[unit] // len(count) - count, 0)
            rests[unit] = max(quotas[unit] - int(count.sum()), int(owed.sum()))
    for budget in set(budgets) - {None}:
        own = {unit: quota for unit, quota in quotas.items() if budgets[unit[0]] == budget}
        gave = sum(source.gave for source, its in zip(seen, budgets, strict=True) if its == budget)
        rest = max(sum(own.values()) - (delivered if budget == () else gave), 0)
        rests |= zip(own, apportion(rest, list(own.values())), strict=True)
    return [rests[unit] for unit in units]


def segment_of(
    order: Order, number: int, epoch: int, seen: Sequence[Seen], rests: Sequence[int], owes: Sequence[bool]
) -> Order:
    """`rests` is by unit. A source that `owes` passes makes up those that a row has missed."""
    replaced: dict[Part, Part] = {}
    for (unit, parts), rest in zip(units_of(order).items(), rests, strict=True):
        rows, own = rows_of(parts), seen[unit[0]]
        level = own.count[rows] + own.missed[rows]
        key = key_of("rest", order.seed, epoch, number, *unit) if order.shuffle else None
        draws = _draws(own.count[rows] if owes[unit[0]] else level, rest, parts, key)
        edges = np.cumsum([0, *(part.size for part in parts)])
        for part, (start, end) in zip(parts, pairwise(edges), strict=True):
            rounds = _rounds(part, level[start:end], level[start:end] + draws[start:end])
            replaced[part] = replace(part, quota=sum(each.quota for each in rounds), rounds=rounds)
    buckets = [Bucket(x.label, [replaced[part] for part in x.parts if replaced[part].quota]) for x in order.buckets]
    return replace(order, buckets=buckets, segment=number)


def _draws(level: Counts, total: int, parts: Sequence[Part], key: int | None) -> Counts:
    """`total` draws that raise the lowest levels first."""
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
        draws[due[:short]] += 1
    return draws


def _rounds(part: Part, level: Counts, final: Counts) -> list[Part]:
    """Pass n draws the rows with level <= n < final. Passes over the same rows are one round."""
    rounds = []
    marks = np.flatnonzero(np.bincount(level, minlength=int(final.max()) + 1) + np.bincount(final)).tolist()
    for low, high in pairwise(marks):
        if len(places := np.flatnonzero((level <= low) & (low < final))):
            shards = None if part.shards is None else np.unique(np.searchsorted(places, part.shards))
            rounds.append(Part(part.source, len(places), len(places) * (high - low), part.at(places), shards))
    return rounds
