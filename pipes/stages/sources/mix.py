"""Defines the stage that mixes several pipes."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from fractions import Fraction
from typing import Literal

from ...core.stage import AnyPipe, Combiner
from ...order.quotas import apportion


@dataclass(frozen=True)
class Mix(Combiner):
    """Draw from several pipes, each through its own sample stages, evenly through the epoch.

        lp.mix([lp.list_files("clips"), lp.list_files("images")], proportion=[3, 1], names=["clips", "images"])

    Args:
        sources: the pipes. Give one weight for each, of one kind; without weights, every sample is drawn once.
        proportion: each source's share of the epoch
        repeat: or its passes per epoch, rounded down to whole samples
        choose: or its samples per epoch. Null here and in `repeat` is one pass, so those two can be combined.
        epoch_size: the samples of an epoch, with `proportion` or no weights; by default all
        names: one for each source, by which a ledger distinguishes sources with similar keys
    """

    sources: Sequence[AnyPipe] = field(repr=False)
    _: KW_ONLY
    proportion: Sequence[float] | None = None
    repeat: Sequence[float | None] | None = None
    choose: Sequence[int | None] | None = None
    epoch_size: int | None = None
    names: Sequence[str] | None = None

    def __post_init__(self) -> None:
        self.require(self.sources, "give a list of pipes")
        for name in ("proportion", "repeat", "choose"):
            if (weights := getattr(self, name)) is not None:
                count = len(self.sources)
                self.require(len(weights) == count, f"{name} needs {count} values, one for each source")
                self.require(all(0 <= (w or 0) < math.inf for w in weights), f"{name} must be finite, from 0 up")
        if self.repeat is not None or self.choose is not None:
            self.require(self.proportion is None, "proportion cannot be combined with repeat or choose")
            self.require(self.epoch_size is None, "repeat and choose fix the epoch's size; leave epoch_size out")
        both = zip(self.repeat or (), self.choose or (), strict=False)
        self.require(all(None in pair for pair in both), "a source takes repeat or choose, not both")
        self.require(self.proportion is None or any(self.proportion), "some proportion must be above 0")
        self.require(self.epoch_size is None or self.epoch_size > 0, "epoch_size must be at least 1")
        if self.names is not None:
            self.require(
                len(set(self.names)) == len(self.names) == len(self.sources), "give each source a different name"
            )

    def weight_kind(self, source: int) -> Literal["passes", "count", "share"]:
        if self.proportion is not None or self.epoch_size is not None:
            return "share"
        return "passes" if self.choose is None or self.choose[source] is None else "count"

    def wants(self, source: int) -> bool:
        return all(weights[source] != 0 for weights in (self.proportion, self.repeat, self.choose) if weights)

    def quotas(self, sizes: Sequence[int]) -> list[int]:
        if self.repeat is None and self.choose is None:
            return apportion(self.epoch_size or sum(sizes), self.proportion or sizes)
        nothing = [None] * len(sizes)
        return [
            choose if choose is not None else int(Fraction(str(1 if repeat is None else repeat)) * size)
            for size, repeat, choose in zip(sizes, self.repeat or nothing, self.choose or nothing, strict=True)
        ]
