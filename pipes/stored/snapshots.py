"""Reads and writes the ledger's snapshots. One holds the order and the key hashes of one version of the data."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from ..core.table import Table
from ..order.curve import Curve
from ..order.hashing import short_digest
from ..order.order import Bucket, Part
from .key_hashes import KeyHashes
from .ledger import Ledger, LedgerEntry

_FIX = "remove what is left of it and build a loader with ledger= on the data as it was"
_SINCE_FORMAT_2 = ("records", "names")
_SINCE_FORMAT_3 = ("contents", "order", "origins")


def source_entry(name: str | None, table: Table, digests: Sequence[object], contents: object) -> dict[str, Any]:
    """Return what a snapshot records of a source. "keys" names the file with its key hashes."""
    digest = short_digest([*digests, len(table), *filter(None, [contents])])
    return {"name": name, "origin": table.origin_name(), "size": len(table), "keys": f"keys-{digest}"}


@dataclass(frozen=True)
class Snapshot:
    sources: Sequence[Mapping[str, Any]]  # from `source_entry`
    buckets: Sequence[Bucket]
    settings: str  # a digest of the arguments that decide weights and buckets
    curve: Curve | None

    def write(self, ledger: Ledger, fingerprint: Mapping[str, Any], tables: Sequence[Table]) -> None:
        """Write the files that are missing or damaged, and links under the names that older states ask for."""
        for table, source in zip(tables, self.sources, strict=True):
            if not ledger.has(source["keys"]):  # versions that differ only in weights or buckets share this file
                arrays = {name: array for name, array in vars(KeyHashes.of(table)).items() if array is not None}
                ledger.write(source["keys"], LedgerEntry(None, arrays))
        if not ledger.has(name := _file_name(fingerprint)):
            ledger.write(name, self._entry())
        for unknown in (("contents",), _SINCE_FORMAT_3, (*_SINCE_FORMAT_3, *_SINCE_FORMAT_2)):
            if (alias := _file_name({**fingerprint, **dict.fromkeys(unknown)})) != name:
                ledger.write(alias, LedgerEntry({"same_as": name}, {}))

    @classmethod
    def read(cls, ledger: Ledger, fingerprint: Mapping[str, Any]) -> "Snapshot":
        facts, arrays = ledger.read(_file_name(fingerprint), _FIX)
        if "same_as" in facts:
            facts, arrays = ledger.read(facts["same_as"], _FIX)
        rows = {}  # for each source, an iterator over the rows of its parts
        for source in range(len(facts["sources"])):
            if (codes := arrays.get(f"parts {source}")) is not None:
                rows[source] = iter(np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes)))[1:])
        buckets = []
        for number, listed in enumerate(facts["buckets"]):
            parts = []
            for place, (source, size, quota, stratum) in enumerate(listed):
                sizes = arrays.get(f"shards {number} {place}")
                shards = None if sizes is None else np.append(0, np.cumsum(sizes, dtype=np.int64))
                parts.append(Part(source, size, quota, next(rows[source]) if source in rows else None, shards, stratum))
            buckets.append(Bucket((), parts))
        return cls(facts["sources"], buckets, facts["settings"], Curve(**facts["curve"]) if "curve" in facts else None)

    def read_keys(self, ledger: Ledger) -> list[KeyHashes]:
        dtypes: dict[str, Any] = {"names": np.uint64, "firsts": np.int64, "lengths": np.int64, "contents": np.uint64}
        found = []
        for source in self.sources:
            arrays = ledger.read(source["keys"], _FIX).arrays
            found.append(KeyHashes(**{name: array.astype(dtypes[name], copy=False) for name, array in arrays.items()}))
        return found

    def _entry(self) -> LedgerEntry:
        arrays: dict[str, Any] = {}
        counts = Counter[int]()
        for number, bucket in enumerate(self.buckets):
            for place, part in enumerate(bucket.parts):
                if part.shards is not None:
                    arrays[f"shards {number} {place}"] = np.diff(part.shards)
                if part.size < (size := self.sources[part.source]["size"]):
                    counts[part.source] += 1  # a row that is in no part keeps 0
                    if (name := f"parts {part.source}") not in arrays:
                        arrays[name] = np.zeros(size, np.int32)
                    arrays[name][part.rows] = counts[part.source]
        listed = [[[x.source, x.size, x.quota, x.stratum] for x in bucket.parts] for bucket in self.buckets]
        facts = {"sources": self.sources, "buckets": listed, "settings": self.settings}
        return LedgerEntry(facts | ({"curve": asdict(self.curve)} if self.curve else {}), arrays)


def _file_name(fingerprint: Mapping[str, Any]) -> str:
    parts = [fingerprint.get(name) for name in ("samples", "keys", "buckets", "weights", *_SINCE_FORMAT_2)]
    return f"data-{short_digest([*parts, *filter(None, map(fingerprint.get, _SINCE_FORMAT_3))])}"
