"""Samples' keys as 64-bit numbers, by which two versions of the data are compared. Part of the ledger's format."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from ..core.identity import hash_texts, portable_text
from ..core.shards import ShardRows
from ..core.table import NAME, RECORD, TEXT, Mask, Table
from ..order.hashing import Ints, Words, words
from ..storage.signatures import unsigned_column

_SAMPLE = 2048  # hashes from which an overlap is estimated


@dataclass(frozen=True)
class KeyHashes:
    """Consecutive rows of one file are one entry, so shards cost next to nothing."""

    names: Words
    firsts: Ints | None = None  # None where samples are not rows of files
    lengths: Ints | None = None
    contents: Words | None = None  # the content digest of each entry's shard, or 0 where it is unknown

    @classmethod
    def of(cls, table: Table) -> "KeyHashes":
        keys = cls._of_keys(table)
        if not table.contents:
            return keys
        shards = hash_texts(pa.array(list(table.contents), TEXT)).tolist()
        digests = dict(zip(shards, table.contents.values(), strict=True))
        return replace(keys, contents=np.array([digests.get(name) or 0 for name in keys.names.tolist()], np.uint64))

    def shards(self) -> set[tuple[int, int]]:
        """Return the hash of each shard's name with its content digest."""
        contents = np.zeros_like(self.names) if self.contents is None else self.contents
        return set() if self.lengths is None else set(zip(self.names.tolist(), contents.tolist(), strict=True))

    def apart_from(self, shards: set[tuple[int, int]]) -> "KeyHashes":
        """Give other hashes to the shards that have been written again, so that they count as removed."""
        if self.contents is None:
            return self
        names = {name for name, _ in shards}
        is_same = [
            not content or name not in names or (name, content) in shards or (name, 0) in shards
            for name, content in zip(self.names.tolist(), self.contents.tolist(), strict=True)
        ]
        return replace(self, names=np.where(is_same, self.names, words(self.names, self.contents)))

    @classmethod
    def _of_keys(cls, table: Table) -> "KeyHashes":
        has_keys = RECORD in table.data.column_names
        if table.identifying:  # its positions only number the records, and shift when one is removed
            hashes = np.zeros(len(table), np.uint64)
            for name in table.identifying:
                texts = portable_text(table, name)
                hashes = words(hashes, hash_texts(unsigned_column(texts) if has_keys else texts))
            return cls(hashes)
        if isinstance(table.data, ShardRows):
            starts, codes, shards = table.shard_runs()
            return cls(hash_texts(pa.array(shards, TEXT))[codes], 0 * starts, np.diff(starts, append=len(table)))
        column, rows = table.stored(RECORD if has_keys else NAME), table.row_numbers()
        is_coded = pa.types.is_dictionary(column.type)
        names = hash_texts(column.dictionary)[column.indices.to_numpy()] if is_coded else hash_texts(column)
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
