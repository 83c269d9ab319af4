"""Samples' keys as 64-bit numbers, by which two versions of the data are compared. Part of the ledger's format."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..core.shards import ShardRows
from ..core.table import CHUNK, NAME, TEXT, Mask, Table
from ..errors import RecipeError
from ..order.hashing import Ints, Words, words

_SAMPLE = 2048  # hashes from which an overlap is estimated


@dataclass(frozen=True)
class Keys:
    """Consecutive rows of one file are one entry, so shards cost next to nothing."""

    names: Words
    firsts: Ints | None = None  # None where samples are not rows of files
    lengths: Ints | None = None

    @classmethod
    def of(cls, table: Table) -> "Keys":
        if table.identifying:  # its keys only number the records, and shift when one is removed
            hashes = np.zeros(len(table), np.uint64)
            for name in table.identifying:
                hashes = words(hashes, _hashed(_contents(table, name)))
            return cls(hashes)
        if isinstance(table.data, ShardRows):
            starts, codes, shards = table.shard_runs()
            return cls(_hashed(pa.array(shards, TEXT))[codes], 0 * starts, np.diff(starts, append=len(table)))
        column, rows = table.stored(NAME), table.row_numbers()
        is_coded = pa.types.is_dictionary(column.type)
        names = _hashed(column.dictionary)[column.indices.to_numpy()] if is_coded else _hashed(column)
        if rows is None or not len(rows):
            return cls(names)
        starts = np.flatnonzero(np.append(True, (names[1:] != names[:-1]) | (rows[1:] != rows[:-1] + 1)))
        return cls(names[starts], rows[starts].astype(np.int64), np.diff(starts, append=len(rows)))

    def files(self) -> Words:
        """For each row, the hash of its key without the row's number."""
        return self.names if self.lengths is None else np.repeat(self.names, self.lengths)

    def hashes(self) -> Words:
        """One for each row. Rows with one key are told apart by their order."""
        hashes = self.files()
        if self.firsts is not None and self.lengths is not None:
            shifts = self.firsts - (np.cumsum(self.lengths) - self.lengths)
            hashes = words(hashes, np.arange(len(hashes)) + np.repeat(shifts, self.lengths))
        ordered = np.sort(hashes)
        if len(again := np.flatnonzero(ordered[1:] == ordered[:-1]) + 1):
            hashes, rows = hashes.copy(), np.argsort(hashes, kind="stable")[again]
            hashes[rows] = words(ordered[again], again - np.searchsorted(ordered, ordered[again]))
        return hashes


class HashIndex:
    def __init__(self, hashes: Words) -> None:
        self.hashes = hashes

    def __len__(self) -> int:
        return len(self.hashes)

    @cached_property
    def sorted(self) -> tuple[Words, Ints]:
        """The hashes, and where each came from."""
        order = np.argsort(self.hashes)
        return self.hashes[order], order

    def common(self, other: "HashIndex") -> tuple[Ints, Ints]:
        """The places, here and there, of the hashes that both have."""
        found, places = other.find(self.sorted[0])
        return self.sorted[1][found], other.sorted[1][places[found]]

    def overlap(self, other: "HashIndex") -> float:
        """About how many hashes both have."""
        small, large = sorted((self, other), key=len)
        return float(large.find(small.sorted[0][:_SAMPLE])[0].mean()) * len(small) if len(small) else 0

    def find(self, hashes: Words) -> tuple[Mask, Ints]:
        """Whether each is here, and where in `sorted`."""
        own = self.sorted[0]
        places = np.searchsorted(own, hashes).clip(max=len(own) - 1)
        return own[places] == hashes if len(own) else np.zeros(len(hashes), bool), places


def _contents(table: Table, name: str) -> pa.Array:
    """A column as text that stays the same when a manifest moves with its data."""
    try:
        return pc.replace_substring(table.text(name), f"{table.origin}/", "", max_replacements=1)
    except RecipeError:
        return pa.array(map(str, table.column(name).to_pylist()), TEXT)


def _hashed(column: pa.Array) -> Words:
    """Each text's length, with eight bytes at a time stirred into it."""
    found = [np.empty(0, np.uint64)]
    for first in range(0, len(column), CHUNK):
        part = column[first : first + CHUNK].cast(TEXT).fill_null("")
        _, offsets, data = part.buffers()
        edges = np.frombuffer(offsets, np.int64, len(part) + 1, 8 * part.offset)
        text = bytes(memoryview(data or b"")[edges[0] : edges[-1]]) + bytes(8)
        eights: Words = np.ndarray(len(text) - 7, "<u8", text, strides=(1,))  # one that starts at each byte
        lengths = np.diff(edges)
        hashes, rows, done = words(0, lengths), np.arange(len(part)), 0
        while len(rows := rows[lengths[rows] > done]):
            beyond = (8 * np.maximum(done + 8 - lengths[rows], 0)).view(np.uint64)
            hashes[rows] = words(hashes[rows], eights[edges[rows] - edges[0] + done] << beyond >> beyond)
            done += 8
        found.append(hashes)
    return np.concatenate(found)
