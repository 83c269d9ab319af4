"""Finds how many samples of each bucket fit a batch or a pack."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..core.arguments import as_list, conform
from ..core.stage import OrderSettings
from ..core.tokens import Packing, patch_grid
from ..errors import RecipeError
from ..messages import format_list
from ..order.order import Bucket
from .sources import PlannedSource


def label_text(value: Any) -> str:
    """Format a bucket's value as `batch(sizes=)` spells it, such as "16x60x90,video"."""
    items = value if isinstance(value, tuple | list) else (value,)
    return ",".join("x".join(map(str, item)) if isinstance(item, tuple | list) else str(item) for item in items)


def batch_sizes(batch: OrderSettings, buckets: Sequence[Bucket], sources: Sequence[PlannedSource]) -> list[int]:
    """Return the batch size of each bucket, on one rank."""
    default, single = batch.size or 1, len(as_list(batch.by)) == 1
    if batch.sizes is None:
        return [default] * len(buckets)
    if not batch.by:
        raise RecipeError("batch: sizes needs buckets; give `by`.")
    if isinstance(batch.sizes, Mapping):
        given = {label_text((key,) if single else key).replace(", ", ","): size for key, size in batch.sizes.items()}
        labels = [label_text(bucket.label) for bucket in buckets]
        if given and not set(given) & set(labels):  # a split or a limit may well lack some of them
            raise RecipeError(
                f"batch: sizes names {format_list(list(given))}, but the buckets are {format_list(labels)}. Name those."
            )
        sizes = [given.get(label, default) for label in labels]
    else:
        sizes = [batch.sizes(bucket.label[0] if single else bucket.label) for bucket in buckets]
    checked: list[int] = conform(sizes, list[int], "batch: sizes")
    if min(checked, default=1) < 1:
        raise RecipeError("batch: every size must be at least 1.")
    return checked


def token_counts(packing: Packing, buckets: Sequence[Bucket], sources: Sequence[PlannedSource]) -> list[int]:
    """Return the tokens of a sample in each bucket, from the length or shape that ends the bucket's label."""
    patch, counts = next(iter((packing.fields or {}).values()), None), []
    for bucket in buckets:
        value, part = bucket.label[-1], bucket.parts[0]
        count = math.prod(patch_grid(value, patch) or [0]) if isinstance(value, tuple) else value
        if not isinstance(count, int | float) or not 0 < count <= packing.max_tokens or count % 1:
            table = sources[part.source].table
            fault = f"is neither a number of tokens nor a shape that divides into patches of {patch}. Correct it"
            if isinstance(count, int | float) and count > packing.max_tokens:
                fault = f"makes {count:,} tokens, more than max_tokens={packing.max_tokens:,}. Raise that"
            raise RecipeError(
                f"pack: {table.keys(part.at(np.zeros(1, np.int64)))[0]} of {table.origin_name()} has the "
                f"{packing.length!r} {label_text((value,))}, which {fault}, or filter such samples out."
            )
        counts.append(int(count))
    return counts
