"""The order stages. They only declare; `order/` does the work."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from fractions import Fraction
from typing import Any, Protocol

from ...core.stage import Fields, OrderStage, Stage
from ...order.quotas import apportion


@dataclass(frozen=True)
class Shuffle(OrderStage):
    """A new order each epoch, from the loader's seed.

    With `window`, shards come in random order and the rows of that many at a time are mixed, so that a cache
    much smaller than the data fetches each shard about once an epoch.
    """

    window: int | None = None

    def __post_init__(self) -> None:
        self.require(self.window is None or self.window > 0, "the window must be at least 1")


@dataclass(frozen=True)
class Batch(OrderStage):
    """`size` samples (default 1) a batch on each rank. `drop_last` leaves out a bucket's short last step.

    With `by`, the samples of a batch agree in those table columns; "stream" is the source in a mix. `sizes`
    gives buckets their own size: a mapping from a bucket's value (a shape as a tuple or "16x60x90"; for several
    columns a tuple, or texts joined by commas), or a function of that value. A later `batch` fills in what an
    earlier one left open.
    """

    size: int | None = None
    _: KW_ONLY
    by: Fields | None = None
    sizes: Mapping[Any, int] | Callable[[Any], int] | None = None
    drop_last: bool | None = None

    def __post_init__(self) -> None:
        self.require(self.size is None or self.size > 0, "the size must be at least 1")


class HasStages(Protocol):
    @property
    def stages(self) -> tuple[Stage, ...]: ...


@dataclass(frozen=True)
class Mix(Stage):
    """Draw from several pipes, each through its own sample stages, evenly through the epoch.

    Give one weight a source, of one kind: `proportion` (shares of `epoch_size`, which defaults to all
    samples), `repeat` (passes over the source, rounded down to whole samples) or `choose` (samples an epoch).
    Null in `repeat` or `choose` is one pass, so the two can be combined.
    """

    sources: Sequence[HasStages] = field(repr=False)
    _: KW_ONLY
    proportion: Sequence[float] | None = None
    repeat: Sequence[float | None] | None = None
    choose: Sequence[int | None] | None = None
    epoch_size: int | None = None

    def __post_init__(self) -> None:
        self.require(self.sources and all(hasattr(x, "stages") for x in self.sources), "give a list of pipes")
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

    def wants(self, source: int) -> bool:
        return all(weights[source] != 0 for weights in (self.proportion, self.repeat, self.choose) if weights)

    def quotas(self, sizes: Sequence[int]) -> list[int]:
        """How many samples an epoch draws from each source."""
        if self.repeat is None and self.choose is None:
            return apportion(self.epoch_size or sum(sizes), self.proportion or sizes)
        nothing = [None] * len(sizes)
        return [
            choose if choose is not None else int(Fraction(str(1 if repeat is None else repeat)) * size)
            for size, repeat, choose in zip(sizes, self.repeat or nothing, self.choose or nothing, strict=True)
        ]
