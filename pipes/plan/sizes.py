"""Finds how many samples of each bucket fit a batch or a pack."""

import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from ..core.arguments import as_list, conform
from ..core.stage import OrderSettings
from ..core.table import Table
from ..core.tokens import Packing, patch_grid
from ..errors import RecipeError
from ..messages import format_list, suggest
from ..order.order import Bucket, Part
from .sources import PlannedSource


def label_text(value: Any) -> str:
    """Format a bucket's value as `batch(sizes=)` spells it, such as "16x60x90,video"."""
    items = value if isinstance(value, tuple | list) else (value,)
    return ",".join("x".join(map(str, item)) if isinstance(item, tuple | list) else str(item) for item in items)


def batch_sizes(batch: OrderSettings, buckets: Sequence[Bucket], sources: Sequence[PlannedSource]) -> list[int]:
    """Return the batch size of each bucket, on one rank."""
    if batch.budget is not None or batch.cost is not None:
        return _sizes_within_budget(batch, buckets, sources)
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


def _sizes_within_budget(
    batch: OrderSettings, buckets: Sequence[Bucket], sources: Sequence[PlannedSource]
) -> list[int]:
    if batch.budget is None or batch.cost is None:
        raise RecipeError(
            "batch: budget and cost work only together. Give the most that a batch may cost as budget, and the table "
            "column with each sample's cost as cost."
        )
    used = {part.source for bucket in buckets for part in bucket.parts}
    columns = {source: _CostColumn(sources[source].table, batch.cost) for source in used}
    sizes = []
    for bucket in buckets:
        costs = {cost: row for part in bucket.parts for cost, row in columns[part.source].costs_in(part)}
        if len(costs) > 1:
            examples = [
                f"{table.key(row)} of {table.origin_name()} costs {float(x):g}" for x, (table, row) in costs.items()
            ]
            raise RecipeError(
                f"batch: the samples of one bucket must have the same {batch.cost!r}, but {examples[0]} and "
                f"{examples[1]}. Add {batch.cost!r} to `by`, or use pack."
            )
        sizes.append(max(Fraction(str(batch.budget)) // next(iter(costs)), 1))
    return sizes


class _CostColumn:
    """The column of one source that `batch(cost=)` names."""

    def __init__(self, table: Table, name: str) -> None:
        if not table.has(name):
            raise RecipeError(
                f"batch: the table of {table.origin_name()} has no column {name!r} to use as cost. Add it with derive "
                f"or probe. {suggest(name, table.names)}"
            )
        self._table, self._name = table, name
        self._codes, self._texts = table.codes(name)

    def costs_in(self, part: Part) -> Iterator[tuple[Fraction, tuple[Table, int]]]:
        """Yield the cost of each distinct value in `part`, with the first row that has it."""
        codes, places = np.unique(self._codes if part.rows is None else self._codes[part.rows], return_index=True)
        for code, row in zip(codes.tolist(), part.at(places).tolist(), strict=True):
            text = self._texts[code]
            try:  # fractions are exact, so that ten costs of 0.1 fit a budget of 1
                factors = [Fraction(size) for size in (text or "").split("x")]
            except (ValueError, ZeroDivisionError):
                factors = []
            if min(factors, default=0) <= 0:
                found = f"no {self._name!r}" if text is None else f"the {self._name!r} {text}"
                raise RecipeError(
                    f"batch: {self._table.key(row)} of {self._table.origin_name()} has {found}, and a cost must be a "
                    "positive number or a shape. Correct it, or filter such samples out."
                )
            yield math.prod(factors, start=Fraction(1)), (self._table, row)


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
