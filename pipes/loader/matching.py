"""Which source of the new data is which of the old."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from ..errors import warn
from ..order.hashing import Ints
from .key_hashes import HashIndex


@dataclass
class Known:
    """What a source is known by."""

    name: str | None
    origin: str
    index: HashIndex


class Match(NamedTuple):
    old: int
    new: int
    old_rows: Ints
    new_rows: Ints
    is_same: bool  # else the samples have gone from one source to another, as when a source is split in two


def matches(old: Sequence[Known], new: Sequence[Known]) -> Iterator[Match]:
    """No row is in two of them."""
    ranked = [
        (score, a, b)
        for a, x in enumerate(old)
        for b, y in enumerate(new)
        if (score := _likeness(x, y, len(old) == len(new) == 1))
    ]
    ranked.sort(key=lambda item: (item[0], item[1] == item[2]), reverse=True)
    same: dict[int, int] = {}
    for _, a, b in ranked:
        if a not in same and b not in same.values():
            same[a] = b
    taken = [[np.zeros(len(source.index), bool) for source in side] for side in (old, new)]
    doubtful: set[int] = set()
    for score, a, b in sorted(ranked, key=lambda item: same.get(item[1]) != item[2]):
        is_same = same.get(a) == b
        if is_same or (score.in_place and not score.named):
            old_rows, new_rows = old[a].index.common(new[b].index)
            if taken[0][a][old_rows].any() or taken[1][b][new_rows].any():
                doubtful.add(b)  # several sources in one place have these keys
                continue
            if not (score.in_place or score.named):
                doubtful.add(b)
            taken[0][a][old_rows] = taken[1][b][new_rows] = True
            yield Match(a, b, old_rows, new_rows, is_same)
    guesses = [
        f"source {b} ({new[b].origin}) for source {a} ({old[a].origin})" for a, b in same.items() if b in doubtful
    ]
    if guesses and max(len(old), len(new)) > 1:
        warn(
            f"By their keys, the loader takes {', and '.join(guesses)} of the earlier data. If that is wrong, give "
            "the sources names with mix(names=...), first on the earlier data."
        )


class _Likeness(NamedTuple):
    named: bool
    in_place: bool
    folders: int  # at the end of their paths that agree
    keys: float  # the share that both have


def _likeness(old: Known, new: Known, alone: bool) -> _Likeness | None:
    if old.name and new.name:
        return _Likeness(True, True, 0, 1) if old.name == new.name else None
    overlap, in_place = old.index.overlap(new.index), old.origin == new.origin
    fewer, more = sorted((len(old.index), len(new.index)))
    if not (alone and in_place) and overlap <= (0 if in_place or alone else fewer / 2):
        return None
    ends = zip(reversed(old.origin.split("/")), reversed(new.origin.split("/")), strict=False)
    folders = 0 if in_place else len(list(takewhile(lambda pair: pair[0] == pair[1], ends)))
    return _Likeness(False, in_place, folders, overlap / max(more, 1))
