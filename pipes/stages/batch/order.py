"""The order stages. They only declare; `order/` does the work."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ...core.stage import Fields, OrderStage


@dataclass(frozen=True)
class Shuffle(OrderStage):
    """A new order each epoch, from the loader's seed.

    With `window`, shards come in random order and the rows of that many at a time are mixed, so that a cache
    much smaller than the data fetches each shard about once an epoch.
    """

    window: int | None = None

    def __post_init__(self) -> None:
        self.require(self.window is None or self.window > 0, "the window must be at least 1")

    def order_settings(self) -> Mapping[str, Any]:
        return {"shuffle": True, "window": self.window}


@dataclass(frozen=True)
class Batch(OrderStage):
    """`size` samples (default 1) a batch on each rank. `drop_last` leaves out a bucket's short last step.

    With `by`, the samples of a batch agree in those table columns; "stream" is the source in a mix. `sizes`
    gives buckets their own size: a mapping from a bucket's value (a shape as a tuple or "16x60x90"; for several
    columns a tuple, or texts joined by commas), or a function of that value. You can call `batch` twice:
    `.batch(by="shape").batch(8)` keeps the buckets and sets the size. The columns `apart` divide buckets
    further, without being part of their value.
    """

    size: int | None = None
    _: KW_ONLY
    by: Fields | None = None
    sizes: Mapping[Any, int] | Callable[[Any], int] | None = None
    drop_last: bool | None = None
    apart: Fields | None = None

    def __post_init__(self) -> None:
        self.require(self.size is None or self.size > 0, "the size must be at least 1")

    def order_settings(self) -> Mapping[str, Any]:
        return {"size": self.size, "by": self.by, "sizes": self.sizes, "drop_last": self.drop_last, "apart": self.apart}
