"""Computes the digests by which a state recognises its order. They are part of the state format."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from numbers import Number

import numpy as np

from ..order.hashing import short_digest
from ..order.order import Bucket, Order, Part
from .tables import BuiltTable

_NOT_DIGESTED = ("seed", "shuffle", "label")  # a state holds the first two as they are, and no order reads a label


def order_digest(order: Order) -> str:
    """Return a digest of every field of the order, of its buckets and of their parts."""
    state = hashlib.blake2b(digest_size=8)
    for piece in _encoded(order):
        state.update(piece)
    return state.hexdigest()


def _encoded(value: object) -> Iterator[bytes | memoryview]:
    """Yield the bytes of `value`. Fields count by position and not at their default, so a class may gain new ones."""
    if isinstance(value, Number | str | None):
        yield f"{value},".encode()
    elif isinstance(value, np.ndarray):
        yield f"{value.shape}".encode()
        yield np.ascontiguousarray(value, "<f8" if value.dtype.kind == "f" else "<i8").data
    elif is_dataclass(value):
        if isinstance(value, Part) and value.rows is not None and np.array_equal(value.rows, np.arange(value.size)):
            value = replace(value, rows=None)  # the same rows, as when `by` names a column with one value
        given = {}
        for number, field in enumerate(fields(value)):
            item = getattr(value, field.name)
            if field.name not in _NOT_DIGESTED and (isinstance(item, np.ndarray) or item != field.default):
                given[number] = item
        yield from _encoded(given)
    elif isinstance(value, Mapping | Sequence):
        yield b"["
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _encoded(item)
        yield b"]"
    else:
        raise TypeError(f"an order cannot hold a {type(value).__name__}, which has no digest")


def buckets_digest(buckets: Sequence[Bucket]) -> str:
    """Return a digest of which rows are in which bucket and shard, which states of all versions have."""
    state = hashlib.blake2b(digest_size=8)
    for number, bucket in enumerate(buckets):
        for part in bucket.parts:
            state.update(np.array([number, part.source, part.size], "<i8").tobytes())
            for array in (part.rows if len(buckets) > 1 or part.stratum else None, part.shards):
                state.update(b"" if array is None else array.astype("<i8").tobytes())
    return state.hexdigest()


def origin_digests(tables: Sequence[BuiltTable], names: Sequence[str | None]) -> list[str | None]:
    """Return a digest of each source's origin, or None if its name, keys or contents tell it from the others.

    Only as much of a path's end counts as tells such sources apart, so that they can move together.
    """
    alike = defaultdict(list)
    for number, (built, name) in enumerate(zip(tables, names, strict=True)):
        alike[name, built.digests, built.contents].append(number)
    found: list[str | None] = [None] * len(tables)
    for numbers in alike.values():
        paths = [tuple(tables[number].table.origin_name().split("/")) for number in numbers]
        if (distinct := len(set(paths))) > 1:
            depth = 1
            while len({path[-depth:] for path in paths}) < distinct:
                depth += 1
            for number, path in zip(numbers, paths, strict=True):
                found[number] = short_digest(path[-depth:])[:8]
    return found
