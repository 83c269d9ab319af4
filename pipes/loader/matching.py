"""Matches the sources of changed data with those of the old data."""

from collections import defaultdict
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
    alone = len(old) == len(new) == 1
    pairs = [(0, 0)] if alone else sorted(_candidates(old, new))
    ranked = [(score, a, b) for a, b in pairs if (score := _similarity(old[a], new[b], alone))]
    ranked.sort(key=lambda item: (item[0], item[1] == item[2]), reverse=True)
    same: dict[int, int] = {}
    matched: set[int] = set()
    for _, a, b in ranked:
        if a not in same and b not in matched:
            same[a] = b
            matched.add(b)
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


def _candidates(old: Sequence[SourceIdentity], new: Sequence[SourceIdentity]) -> set[tuple[int, int]]:
    """Return the pairs that can match, without comparing every source with every other."""
    olds, news = dict(enumerate(old)), dict(enumerate(new))
    old_names, new_names = _numbers_by(old, "name"), _numbers_by(new, "name")
    pairs = {(a, b) for name in old_names if name for a in old_names[name] for b in new_names[name]}
    new_origins = _numbers_by(new, "origin")
    for origin, (a, *others) in _numbers_by(old, "origin").items():
        if not others and len(new_origins[origin]) == 1:  # unnamed sources that are alone in their place fit best
            b = new_origins[origin][0]
            if not (old[a].name or new[b].name) and old[a].index.overlap(new[b].index):
                pairs.add((a, b))
                del olds[a], news[b]
    if not all(source.name for source in (*olds.values(), *news.values())):
        pairs.update(_sharing_keys(olds, news))
        pairs.update((a, b) for b, a in _sharing_keys(news, olds))
    return pairs


def _numbers_by(sources: Sequence[SourceIdentity], attribute: str) -> defaultdict[str | None, list[int]]:
    numbers = defaultdict(list)
    for number, source in enumerate(sources):
        numbers[getattr(source, attribute)].append(number)
    return numbers


def _sharing_keys(
    sampled: Mapping[int, SourceIdentity], others: Mapping[int, SourceIdentity]
) -> Iterator[tuple[int, int]]:
    """Yield the pairs in which the second source has one of the keys that `overlap` samples from the first."""
    samples = [source.index.sample for source in sampled.values()]
    if not sum(map(len, samples)):
        return
    hashes, owners = np.concatenate(samples), np.repeat(list(sampled), list(map(len, samples)))
    order = np.argsort(hashes)
    hashes, owners = hashes[order], owners[order]
    for number, source in others.items():
        keys = source.index.hashes[: np.searchsorted(source.index.hashes, hashes[-1], "right")]
        starts = np.searchsorted(hashes, keys)
        counts = np.searchsorted(hashes, keys, "right") - starts
        places = np.arange(counts.sum()) + np.repeat(starts - (np.cumsum(counts) - counts), counts)
        yield from ((owner, number) for owner in np.unique(owners[places]).tolist())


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
    olds_of, news_of = defaultdict(list), defaultdict(list)
    for a, b in sorted(evidence):
        olds_of[b].append(a)
        news_of[a].append(b)
    for a, b in same.items():
        best = evidence[a, b]
        olds = [x for x in olds_of[b] if evidence[x, b] == best and of_old.get(x, best) <= best]
        news = [x for x in news_of[a] if evidence[a, x] == best and of_new.get(x, best) <= best]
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
