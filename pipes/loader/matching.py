"""Which source of the new data is which of the old."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from ..messages import format_list
from ..order.hashing import Ints
from ..stored.key_hashes import HashIndex
from .state import StateMismatch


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
    _require_one_reading(old, new, {(a, b): score for score, a, b in ranked}, same)
    taken = [[np.zeros(len(source.index), bool) for source in side] for side in (old, new)]
    for score, a, b in sorted(ranked, key=lambda item: same.get(item[1]) != item[2]):
        is_same = same.get(a) == b
        if is_same or (score.in_place and not score.named):
            old_rows, new_rows = old[a].index.common(new[b].index)
            if taken[0][a][old_rows].any() or taken[1][b][new_rows].any():
                continue  # several sources in one place have these keys
            taken[0][a][old_rows] = taken[1][b][new_rows] = True
            yield Match(a, b, old_rows, new_rows, is_same)


class _Likeness(NamedTuple):
    named: bool
    in_place: bool
    folders: int  # at the end of their paths that agree
    keys: float  # the share that both have

    @property
    def evidence(self) -> "_Likeness":
        """Return what can tell two sources apart. Folders of numbered files share most keys by chance."""
        return self if self.in_place else self._replace(keys=self.keys == 1)


def _require_one_reading(
    old: Sequence[Known], new: Sequence[Known], scores: Mapping[tuple[int, int], _Likeness], same: Mapping[int, int]
) -> None:
    """Raise if a source fits several others equally well, unless they have all kept their positions in the mix."""
    evidence = {pair: score.evidence for pair, score in scores.items()}
    of_old, of_new = {a: evidence[a, b] for a, b in same.items()}, {b: evidence[a, b] for a, b in same.items()}
    for a, b in same.items():
        best = evidence[a, b]
        olds = [x for x in range(len(old)) if evidence.get((x, b)) == best and of_old.get(x, best) <= best]
        news = [x for x in range(len(new)) if evidence.get((a, x)) == best and of_new.get(x, best) <= best]
        if a == b and olds == news:
            continue
        # Sources without a key in common are the parts of one that was split or joined.
        olds = [x for x in olds if x == a or old[x].index.overlap(old[a].index)]
        news = [x for x in news if x == b or new[x].index.overlap(new[b].index)]
        if len(olds) + len(news) > 2 and (a != b or olds != news):
            raise StateMismatch(
                f"the ledger cannot tell which of {format_list([f'{x} ({new[x].origin})' for x in news])} is which "
                "of the "
                f"earlier sources {format_list([f'{x} ({old[x].origin})' for x in olds])}, since they have the same "
                "keys. "
                "Resume the earlier data with mix(names=...) and save a state, then make the change with those names. "
                "Or pass strict=False to start the next epoch on the data as it is now."
            )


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
