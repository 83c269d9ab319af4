"""Divides the rows of tables into the buckets that `order/` works on."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ..core.table import Table
from ..errors import RecipeError
from ..order.hashing import Ints
from ..order.order import Bucket, Part
from ..order.quotas import apportion
from .sources import PlannedSource
from .strata import Strata

Label = tuple[str | None, ...]

_CACHE_OVERHEAD = 64  # bytes that the cache adds to a shard, rounded up


def make_buckets(
    sources: Sequence[PlannedSource],
    quotas: Sequence[int],
    by: Sequence[str] = (),
    window: int | None = None,
    apart: Sequence[str] = (),
    strata: Sequence[Strata | None] = (),
) -> list[Bucket]:
    """Return the buckets, sorted by the text of their values. That order is part of the state format."""
    parts: dict[Label, list[Part]] = {}
    values: dict[Label, tuple[Any, ...]] = {}
    # A column that only other sources have divides nothing in this one.
    optional = {name for source in sources for name in source.table.names} & {*apart, *(by if "stream" in by else ())}
    for number, (source, quota) in enumerate(zip(sources, quotas, strict=True)):
        if not quota:
            continue
        table = source.table
        for name in optional - set(table.names):
            table = table.with_column(name, pa.nulls(len(table), pa.string()))
        weighted = strata[number] if strata else None
        groups: list[tuple[Label, int, Ints | None]] = []
        for label, rows in _groups(table, number, [*by, *apart]).items():
            groups += [(label, *group) for group in weighted.split(rows)] if weighted else [(label, 0, rows)]
        sizes = [len(table) if rows is None else len(rows) for *_, rows in groups]
        if quota < len(groups):
            raise RecipeError(
                f"an epoch draws {quota} samples from {table.origin_name()}, which has {len(groups)} "
                f"{'groups of one bucket, weight and class' if weighted else 'buckets'}, so some would never be seen. "
                "Raise its weight or epoch_size."
            )
        edges = _shard_edges(table, [rows for *_, rows in groups]) if window else [None] * len(groups)
        weights = [size * (weighted.weights[x[1]] if weighted else 1) for x, size in zip(groups, sizes, strict=True)]
        counts = apportion(quota, weights)
        columns = [None if _is_source(table, name) else table.column(name) for name in by]
        for (label, stratum, rows), size, count, shards in zip(groups, sizes, counts, edges, strict=True):
            if label not in values:
                row = 0 if rows is None else int(rows[0])
                values[label] = tuple(number if column is None else _value(column, row) for column in columns)
            parts.setdefault(label, []).append(Part(number, size, count, rows, shards, stratum))
    if window:
        _require_room(sources, [part for group in parts.values() for part in group], window)
    labels = sorted(parts, key=lambda label: [(text is None, text or "") for text in label])
    return [Bucket(values[label], parts[label]) for label in labels]


def _is_source(table: Table, name: str) -> bool:
    return name == "stream" and name not in table.names


def _value(column: pa.Array, row: int) -> Any:
    value = column[row].as_py()
    return tuple(value) if isinstance(value, list) else value


def _groups(table: Table, source: int, by: Sequence[str]) -> dict[Label, Ints | None]:
    """Group the rows by their values of `by`, in the order of each group's first row."""
    coded = {name: table.codes(name) for name in by if not _is_source(table, name)}

    def label(row: int) -> Label:
        return tuple(coded[name][1][coded[name][0][row]] if name in coded else f"{source:06}" for name in by)

    if not coded:
        return {label(0): None}
    order = np.lexsort([codes for codes, _ in coded.values()])
    changes = np.any([np.diff(codes[order]) != 0 for codes, _ in coded.values()], axis=0)
    groups = sorted(np.split(order, np.flatnonzero(changes) + 1), key=lambda rows: rows[0])
    return {label(rows[0]): rows for rows in groups}


def _shard_edges(table: Table, groups: Sequence[Ints | None]) -> list[Ints | None]:
    if table.shards is None:
        raise RecipeError(f"shuffle(window=...) needs shards, and {table.origin_name()} has none. Leave window out.")
    edges: list[Ints | None] = []
    seen: set[int] = set()
    for rows in groups:
        starts, codes, names = table.shard_runs(rows)
        if shared := seen.intersection(codes.tolist()):
            raise RecipeError(
                f"shuffle(window=...) needs each shard in one bucket, and {names[min(shared)]} of "
                f"{table.origin_name()} is in several, so it would be fetched again for each. "
                "Bucket by stream and give a shard's samples one weight, or leave window out."
            )
        seen.update(codes.tolist())
        edges.append(np.append(starts, len(table) if rows is None else len(rows)))
    return edges


def _require_room(sources: Sequence[PlannedSource], parts: Sequence[Part], window: int) -> None:
    """Raise unless each cache can hold a window for every part that uses it, since all are open at once."""
    shards, needed, users = Counter[int](), Counter[str](), {}
    for part in parts:
        shards[part.source] += 0 if part.shards is None else min(window, len(part.shards) - 1)
    for number, source in enumerate(sources):
        largest = sorted(source.table.cached_bytes, reverse=True)[: shards[number]]
        if room := sum(size + _CACHE_OVERHEAD for size in largest if size):
            needed[source.storage.cache_dir] += room
            users[number] = source.storage
    for storage in users.values():
        storage.require_room(
            needed[storage.cache_dir], f"a shuffle window of {window} shards for each source and bucket"
        )
