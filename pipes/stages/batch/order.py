"""The order stages. They only declare; `order/` does the work."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ...core.arguments import as_list
from ...core.settings import Packing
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

    All ranks take a step's samples from one bucket. With `per_rank`, each takes a whole batch of any bucket instead,
    which suits many ranks and small buckets: only an epoch's last step needs padding.
    """

    size: int | None = None
    _: KW_ONLY
    by: Fields | None = None
    sizes: Mapping[Any, int] | Callable[[Any], int] | None = None
    drop_last: bool | None = None
    apart: Fields | None = None
    per_rank: bool | None = None

    def __post_init__(self) -> None:
        self.require(self.size is None or self.size > 0, "the size must be at least 1")

    def order_settings(self) -> Mapping[str, Any]:
        return {name: getattr(self, name) for name in ("size", "by", "sizes", "drop_last", "apart", "per_rank")}


@dataclass(frozen=True)
class Pack(OrderStage):
    """Join samples of different shapes into one sequence of at most `max_tokens` on each rank, in place of `batch`.

    `pack(32768, "shape", fields={"z": (1, 2, 2), "text": None})` gives `z` as `[tokens, channels * 4]`, with
    `z_cu_seqlens`, `z_max_seqlen` and `z_grid`, and joins `text` as it is.

    `length` is a table column with each sample's tokens, or with the shape of the first of `fields`. `fields` maps
    each field to join to its patch size, or to null if its first dimension counts tokens already; by default that is
    every tensor. The other fields are collated as usual. `pad_to` appends zeros up to a multiple of that many tokens.
    With `by`, the samples of a pack agree in those columns. `drop_last` leaves out a last step that lacks a pack for
    some rank.
    """

    max_tokens: int
    length: str = "tokens"
    _: KW_ONLY
    fields: Fields | Mapping[str, Sequence[int] | None] | None = None
    pad_to: int = 1
    by: Fields | None = None
    drop_last: bool | None = None

    def __post_init__(self) -> None:
        self.require(self.max_tokens > 0 and self.pad_to > 0, "max_tokens and pad_to must be at least 1")
        self.require(self.max_tokens % self.pad_to == 0, "max_tokens must be a multiple of pad_to")
        self.require(self.fields is None or self.fields, "name the fields to join")
        for patch in self.fields.values() if isinstance(self.fields, Mapping) else ():
            self.require(patch is None or min(patch, default=0) > 0, "a patch has sizes from 1 up, such as (1, 2, 2)")

    def order_settings(self) -> Mapping[str, Any]:
        fields = self.fields if isinstance(self.fields, Mapping | None) else dict.fromkeys(as_list(self.fields))
        packing = Packing(self.max_tokens, self.length, fields, self.pad_to, as_list(self.by))
        return {"packing": packing, "drop_last": self.drop_last}
