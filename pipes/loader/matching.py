"""Matches the sources of changed data with those of the old data."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from ..messages import format_list
from ..order.hashing import Ints
from ..stored.key_hashes import HashIndex
from ..stored.state import StateMismatch


@dataclass
class SourceIdentity:
    """The properties by which a source is recognised."""

    name: str | None
    origin: str
    index: HashIndex


class SourceMatch(NamedTuple):
    old: int
    new: int
    old_rows: Ints
    new_rows: Ints
    is_same: bool  # otherwise the samples have moved to another source, as when a source is split in two


def matches(old: Sequence[SourceIdentity], new: Sequence[SourceIdentity]) -> Iterator[SourceMatch]:
    """Yield the pairs of old and new sources that share samples. No row is in two matches."""
    ranked = [
        (score, a, b)
        for a, x in enumerate(old)
        for b, y in enumerate(new)
        if (score := _similarity(x, y, len(old) == len(new) == 1))
    ]
    ranked.sort(key=lambda item: (item[0], item[1] == item[2]), reverse=True)
    same: dict[int, int] = {}
    for _, a, b in ranked:
        if a not in same and b not in same.values():
            same[a] = b
    _require_unambiguous(old, new, {(a, b): score for score, a, b in ranked}, same)
    taken = [[np.zeros(len(source.index), bool) for source in side] for side in (old, new)]
    for score, a, b in sorted(ranked, key=lambda item: same.get(item[1]) != item[2]):
        is_same = same.get(a) == b
        if is_same or (score.in_place and not score.named):
            old_rows, new_rows = old[a].index.common(new[b].index)
            if taken[0][a][old_rows].any() or taken[1][b][new_rows].any():
                continue  # several sources in one place have these keys
            taken[0][a][old_rows] = taken[1][b][new_rows] = True
            yield SourceMatch(a, b, old_rows, new_rows, is_same)


class _Similarity(NamedTuple):
    named: bool  # both have the same name
    in_place: bool  # both have the same origin
    folders: int  # the number of trailing path components that agree
    keys: float  # the fraction of keys that both have

    @property
    def evidence(self) -> "_Similarity":
        """Return what can tell two sources apart. Folders of numbered files share most keys by chance."""
        return self if self.in_place else self._replace(keys=self.keys == 1)


def _require_unambiguous(
    old: Sequence[SourceIdentity],
    new: Sequence[SourceIdentity],
    scores: Mapping[tuple[int, int], _Similarity],
    same: Mapping[int, int],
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
            current = format_list([f"{x} ({new[x].origin})" for x in news])
            earlier = format_list([f"{x} ({old[x].origin})" for x in olds])
            raise StateMismatch(
                f"the ledger cannot match the sources {current} with the earlier {earlier}: they have the same keys. "
                "Resume the earlier data with mix(names=...) and save a state, then make the change with those names. "
                "Or pass strict=False to start the next epoch on the current data."
            )


def _similarity(old: SourceIdentity, new: SourceIdentity, alone: bool) -> _Similarity | None:
    if old.name and new.name:
        return _Similarity(True, True, 0, 1) if old.name == new.name else None
    overlap, in_place = old.index.overlap(new.index), old.origin == new.origin
    fewer, more = sorted((len(old.index), len(new.index)))
    if not (alone and in_place) and overlap <= (0 if in_place or alone else fewer / 2):
        return None
    ends = zip(reversed(old.origin.split("/")), reversed(new.origin.split("/")), strict=False)
    folders = 0 if in_place else len(list(takewhile(lambda pair: pair[0] == pair[1], ends)))
    return _Similarity(False, in_place, folders, overlap / max(more, 1))
