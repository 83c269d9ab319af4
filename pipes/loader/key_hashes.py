"""Samples' keys as 64-bit numbers, by which two versions of the data are compared. Part of the ledger's format."""

from dataclasses import dataclass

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
        if self.firsts is None or self.lengths is None:
            return self.names
        rows = np.repeat(self.firsts - (np.cumsum(self.lengths) - self.lengths), self.lengths)
        return words(self.files(), rows + np.arange(len(rows)))


class HashIndex:
    """Rows by their hash. Those with equal ones are told apart by their order."""

    def __init__(self, hashes: Words) -> None:
        ordered, rows = _sorted(hashes)
        if len(again := np.flatnonzero(ordered[1:] == ordered[:-1]) + 1):
            hashes = hashes.copy()
            hashes[rows[again]] = words(ordered[again], again - np.searchsorted(ordered, ordered[again]))
            ordered, rows = _sorted(hashes)
        self.hashes, self.rows = ordered, rows

    def __len__(self) -> int:
        return len(self.hashes)

    def common(self, other: "HashIndex") -> tuple[Ints, Ints]:
        """The rows, here and there, that both have."""
        found, places = other.find(self.hashes)
        return self.rows[found], other.rows[places[found]]

    def overlap(self, other: "HashIndex") -> float:
        """About how many hashes both have."""
        small, large = sorted((self, other), key=len)
        return float(large.find(small.hashes[:_SAMPLE])[0].mean()) * len(small) if len(small) else 0

    def find(self, hashes: Words) -> tuple[Mask, Ints]:
        """Whether each is among its `hashes`, and where."""
        own = self.hashes
        places = np.searchsorted(own, hashes).clip(max=len(own) - 1)
        return own[places] == hashes if len(own) else np.zeros(len(hashes), bool), places


def _sorted(hashes: Words) -> tuple[Words, Ints]:
    """And a stable `argsort`. It is several times quicker to sort numbers whose last bits hold their row."""
    bits = np.uint64(len(hashes).bit_length())
    both = hashes >> bits << bits | np.arange(len(hashes), dtype=np.uint64)
    both.sort()
    rows = (both & ((np.uint64(1) << bits) - np.uint64(1))).view(np.int64)
    ordered = hashes[rows]
    both >>= bits
    tied = np.flatnonzero(both[1:] == both[:-1])
    tied = np.union1d(tied, tied + 1)
    order = tied[np.argsort(ordered[tied], kind="stable")]
    ordered[tied], rows[tied] = ordered[order], rows[order]
    return ordered, rows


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
