"""Hashes samples' keys to 64 bits, to compare two versions of the data. The hashes are part of the ledger's format."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from ..core.identity import hash_texts, portable_text
from ..core.shards import ShardRows
from ..core.table import ITEM, NAME, RECORD, TEXT, Mask, Table
from ..order.hashing import Ints, Words, words
from ..storage.signatures import unsigned_column

_SAMPLE = 2048  # hashes from which an overlap is estimated


@dataclass(frozen=True)
class KeyHashes:
    """The key hashes of one source. Consecutive rows of a file share one entry, so shards take little space."""

    names: Words
    firsts: Ints | None = None  # None where samples are not rows of files
    lengths: Ints | None = None
    contents: Words | None = None  # the content digest of each entry's shard, or 0 where it is unknown

    @classmethod
    def of(cls, table: Table) -> "KeyHashes":
        keys = cls._of_keys(table)
        if table.has(ITEM):
            items = words(keys.hashes(), hash_texts(table.stored(ITEM)))
            as_rows = (items >> np.uint64(2)).view(np.int64)  # so that a rewritten shard is still noticed
            keys = cls(items) if keys.lengths is None else cls(keys.files(), as_rows, np.ones_like(as_rows))
        if not table.contents:
            return keys
        shards = hash_texts(pa.array(list(table.contents), TEXT)).tolist()
        digests = dict(zip(shards, table.contents.values(), strict=True))
        return replace(keys, contents=np.array([digests.get(name) or 0 for name in keys.names.tolist()], np.uint64))

    def shards(self) -> set[tuple[int, int]]:
        """Return the hash of each shard's name with its content digest."""
        contents = np.zeros_like(self.names) if self.contents is None else self.contents
        return set() if self.lengths is None else set(zip(self.names.tolist(), contents.tolist(), strict=True))

    def rehash_rewritten(self, shards: set[tuple[int, int]]) -> "KeyHashes":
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
        has_keys = table.has(RECORD)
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
        """Return the hash of each row's key without its row number."""
        return self.names if self.lengths is None else np.repeat(self.names, self.lengths)

    def hashes(self) -> Words:
        if self.firsts is None or self.lengths is None:
            return self.names
        rows = np.repeat(self.firsts - (np.cumsum(self.lengths) - self.lengths), self.lengths)
        return words(self.files(), rows + np.arange(len(rows)))


class HashIndex:
    """Finds rows by their hash. Rows with equal hashes are distinguished by their order."""

    def __init__(self, hashes: Words) -> None:
        ordered, rows = _sorted(hashes)
        if len(duplicates := np.flatnonzero(ordered[1:] == ordered[:-1]) + 1):
            hashes = hashes.copy()
            hashes[rows[duplicates]] = words(
                ordered[duplicates], duplicates - np.searchsorted(ordered, ordered[duplicates])
            )
            ordered, rows = _sorted(hashes)
        self.hashes, self.rows = ordered, rows

    def __len__(self) -> int:
        return len(self.hashes)

    @property
    def sample(self) -> Words:
        """The smallest hashes, which are a random sample of the keys."""
        return self.hashes[:_SAMPLE]

    def common(self, other: "HashIndex") -> tuple[Ints, Ints]:
        """Return the rows of this index and of `other` whose hashes are in both."""
        found, places = other.find(self.hashes)
        return self.rows[found], other.rows[places[found]]

    def overlap(self, other: "HashIndex") -> float:
        """Estimate the number of hashes that are in both indexes."""
        small, large = sorted((self, other), key=len)
        return float(large.find(small.sample)[0].mean()) * len(small) if len(small) else 0

    def find(self, hashes: Words) -> tuple[Mask, Ints]:
        """Return whether each of `hashes` is in the index, and its place in `self.hashes`."""
        places = np.searchsorted(self.hashes, hashes).clip(max=len(self) - 1)
        found = self.hashes[places] == hashes if len(self) else np.zeros(len(hashes), bool)
        return found, places


def _sorted(hashes: Words) -> tuple[Words, Ints]:
    """Return the sorted hashes and their rows. Sorting with the row in the low bits is much faster than `argsort`."""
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
