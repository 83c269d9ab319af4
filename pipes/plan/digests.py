"""Computes the digests by which a state recognises its order. They are part of the state format."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from numbers import Number
from typing import Any

import numpy as np

from ..order.hashing import short_digest
from ..order.order import Bucket, Order, Part
from .tables import BuiltTable

_NOT_DIGESTED = ("seed", "shuffle", "label")  # a state holds the first two as they are, and no order reads a label


def order_digest(order: Order) -> str:
    """Return a digest of every field of the order, of its buckets and of their parts."""
    state = hashlib.blake2b(digest_size=8)
    _write(order, state.update)
    return state.hexdigest()


def _write(value: Any, write: Callable[[bytes | memoryview], None]) -> None:
    """Write the bytes of `value`. A field counts by position, and not at its default, so a class may gain new ones."""
    if isinstance(value, int):
        write(b"%d," % value)
    elif isinstance(value, np.ndarray):
        write(f"{value.shape}".encode())
        write(np.ascontiguousarray(value, "<f8" if value.dtype.kind == "f" else "<i8").data)
    elif is_dataclass(value):
        write(b"{")
        for number, field in enumerate(fields(value)):
            item = None if field.name == "rows" and _has_first_rows(value) else getattr(value, field.name)
            if field.name not in _NOT_DIGESTED and (isinstance(item, np.ndarray) or item != field.default):
                write(b"%d:" % number)
                _write(item, write)
        write(b"}")
    elif isinstance(value, Number | str | None):
        write(f"{value},".encode())
    elif isinstance(value, Mapping | Sequence):
        write(b"[")
        for item in value.items() if isinstance(value, Mapping) else value:
            _write(item, write)
        write(b"]")
    else:
        raise TypeError(f"an order cannot hold a {type(value).__name__}, which has no digest")


def _has_first_rows(part: Any) -> bool:
    """Return whether a part has the rows 0, 1, 2 and so on, which None means too. A part's rows are sorted."""
    return isinstance(part, Part) and part.rows is not None and part.rows[-1] == part.size - 1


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
    has_contents = all(built.contents is not None for built in tables)  # otherwise a state compares none of them
    for number, (built, name) in enumerate(zip(tables, names, strict=True)):
        alike[name, built.digests, has_contents and built.contents].append(number)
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
