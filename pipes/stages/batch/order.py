"""The stages that order and group samples. They only hold settings, which `order/` applies."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ...core.arguments import as_list
from ...core.stage import Fields, OrderStage
from ...core.tokens import Packing


@dataclass(frozen=True)
class Shuffle(OrderStage):
    """Give each epoch a new order, from the loader's seed.

        pipe.shuffle()

    Args:
        window: take the shards in random order, and mix the rows of only this many at a time. A cache much smaller than
            the data then fetches each shard about once an epoch.
    """

    window: int | None = None

    def __post_init__(self) -> None:
        self.require(self.window is None or self.window > 0, "the window must be at least 1")

    def order_settings(self) -> Mapping[str, Any]:
        return {"shuffle": True, "window": self.window}


@dataclass(frozen=True)
class Batch(OrderStage):
    """Set the batch size, and which samples may share a batch.

        pipe.batch(8)
        pipe.batch(8, by="shape", sizes={"16x21x60x104": 1}, per_rank=True)
        pipe.batch(by="shape", budget=32768, cost="tokens")

    Args:
        size: the batch size on each rank; 1 if unset
        by: the table columns in which a batch's samples must agree. Each value is a bucket. "stream" is the source in a
            mix.
        sizes: a size for some buckets: a mapping from a bucket's value, or a function of that value. Write a shape as a
            tuple or as "16x60x90", and several columns as a tuple or as texts joined by commas.
        drop_last: leave out each bucket's short last step
        apart: columns that divide buckets further, without being part of their value
        per_rank: let each rank take a whole batch of any bucket, which suits many ranks and small buckets. With false,
            all ranks take a step's samples from one bucket. If unset, a new run uses it where buckets would otherwise
            repeat or drop over 5% of an epoch, and a resumed run keeps its choice.
        budget: instead of `size` and `sizes`, what a batch may cost on each rank. A bucket's batch size is
            `budget // cost`, and at least 1.
        cost: the table column with each sample's cost, such as its tokens. A shape costs the product of its sizes.
            The samples of a bucket must have the same cost.

    You can call `batch` twice: `.batch(by="shape").batch(8)` keeps the buckets and sets the size.
    """

    size: int | None = None
    _: KW_ONLY
    by: Fields | None = None
    sizes: Mapping[Any, int] | Callable[[Any], int] | None = None
    drop_last: bool | None = None
    apart: Fields | None = None
    per_rank: bool | None = None
    budget: float | None = None
    cost: str | None = None

    def __post_init__(self) -> None:
        self.require(self.size is None or self.size > 0, "the size must be at least 1")
        self.require(self.budget is None or 0 < self.budget < math.inf, "the budget must be a positive number")

    def order_settings(self) -> Mapping[str, Any]:
        names = "size", "by", "sizes", "drop_last", "apart", "per_rank", "budget", "cost"
        return {name: getattr(self, name) for name in names}


@dataclass(frozen=True)
class Pack(OrderStage):
    """Join samples of different shapes into one sequence on each rank, instead of `batch`.

        pipe.pack(32768, "shape", fields={"z": (1, 2, 2), "text": None})

    This gives `z` as `[tokens, channels * 4]`, with `z_cu_seqlens`, `z_max_seqlen` and `z_grid`. It joins `text` as it
    is, with `text_cu_seqlens` and `text_max_seqlen`.

    Args:
        max_tokens: the most tokens that a pack may hold
        length: the table column with each sample's tokens, or with the shape of the first of `fields`
        fields: the fields to join, each with its patch size, or with null if its first dimension counts tokens already.
            By default that is every tensor. The other fields are collated as usual. A sample is bad if its first field
            has more tokens than `length` says; by default, if some tensor has more and none has exactly that many.
        pad_to: append zeros up to a multiple of this many tokens
        by: the columns in which a pack's samples must agree
        drop_last: leave out a last step that lacks a pack for some rank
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
