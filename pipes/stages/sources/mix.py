"""Defines the stage that mixes several pipes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from fractions import Fraction
from itertools import pairwise
from typing import Literal

from ...core.stage import AnyPipe, Combiner
from ...order.quotas import apportion


@dataclass(frozen=True)
class Mix(Combiner):
    """Draw from several pipes, each through its own sample stages, evenly through the epoch.

        lp.mix([lp.list_files("clips"), lp.list_files("images")], proportion=[3, 1], names=["clips", "images"])
        lp.mix([lp.list_files("clips"), lp.list_files("images")], proportion={0: [3, 7], 0.5: [8, 2]})

    Args:
        sources: the pipes. Give one weight for each, of one kind; without weights, every sample is drawn once.
        proportion: each source's share of the epoch. A mapping is a schedule: its keys are fractions of the epoch, in
            rising order, and the weights are linear between them and constant outside.
        repeat: or its passes per epoch, rounded down to whole samples
        choose: or its samples per epoch. Null here and in `repeat` is one pass, so those two can be combined.
        epoch_size: the samples of an epoch, with `proportion` or no weights; by default all
        names: one for each source, by which a ledger distinguishes sources with similar keys
        unit: a column of positive numbers, such as tokens. `proportion` then gives shares of its total instead of
            shares of the samples. `epoch_size` and a schedule's keys still count samples.
    """

    sources: Sequence[AnyPipe] = field(repr=False)
    _: KW_ONLY
    proportion: Sequence[float] | Mapping[float, Sequence[float]] | None = None
    repeat: Sequence[float | None] | None = None
    choose: Sequence[int | None] | None = None
    epoch_size: int | None = None
    names: Sequence[str] | None = None
    unit: str | None = None

    def __post_init__(self) -> None:
        self.require(self.sources, "give a list of pipes")
        self._check_schedule()
        proportions = [("proportion", weights) for weights in self.schedule().values()]
        for name, weights in [*proportions, ("repeat", self.repeat), ("choose", self.choose)]:
            if weights is not None:
                count = len(self.sources)
                self.require(len(weights) == count, f"{name} needs {count} values, one for each source")
                self.require(all(0 <= (w or 0) < math.inf for w in weights), f"{name} must be finite, from 0 up")
        if self.repeat is not None or self.choose is not None:
            self.require(self.proportion is None, "proportion cannot be combined with repeat or choose")
            self.require(self.epoch_size is None, "repeat and choose fix the epoch's size; leave epoch_size out")
        both = zip(self.repeat or (), self.choose or (), strict=False)
        self.require(all(None in pair for pair in both), "a source takes repeat or choose, not both")
        for key, weights in self.schedule().items():
            place = f" at {key}" if isinstance(self.proportion, Mapping) else ""
            self.require(any(weights), f"some proportion{place} must be above 0")
        self.require(self.unit is None or self.proportion is not None, "unit says what proportion counts; give both")
        self.require(self.epoch_size is None or self.epoch_size > 0, "epoch_size must be at least 1")
        if self.names is not None:
            self.require(
                len(set(self.names)) == len(self.names) == len(self.sources), "give each source a different name"
            )

    def _check_schedule(self) -> None:
        keys = list(self.schedule())
        self.require(keys or self.proportion is None, "a schedule needs weights for at least one fraction of the epoch")
        for key in keys:
            self.require(0 <= key <= 1, f"a schedule's keys are fractions of the epoch, from 0 to 1, and {key} is not")
        for key, following in pairwise(keys):
            self.require(key < following, f"the schedule is out of order. Put {following} before {key}")

    def schedule(self) -> Mapping[float, Sequence[float]]:
        if self.proportion is None:
            return {}
        return self.proportion if isinstance(self.proportion, Mapping) else {0: self.proportion}

    def weight_kind(self, source: int) -> Literal["passes", "count", "share"]:
        if self.proportion is not None or self.epoch_size is not None:
            return "share"
        return "passes" if self.choose is None or self.choose[source] is None else "count"

    def wants(self, source: int) -> bool:
        if self.proportion is not None:
            return any(weights[source] for weights in self.schedule().values())
        return all(weights[source] != 0 for weights in (self.repeat, self.choose) if weights)

    def quotas(self, sizes: Sequence[int]) -> list[int]:
        if self.repeat is None and self.choose is None:
            return apportion(self.epoch_size or sum(sizes), next(iter(self.schedule().values()), sizes))
        nothing = [None] * len(sizes)
        return [
            choose if choose is not None else int(Fraction(str(1 if repeat is None else repeat)) * size)
            for size, repeat, choose in zip(sizes, self.repeat or nothing, self.choose or nothing, strict=True)
        ]
