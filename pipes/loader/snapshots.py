"""What the ledger keeps of one version of the data: enough to rebuild its order, and its samples' key hashes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..order.order import Bucket, Part
from ..plan.plan import Plan, short_digest
from ..plan.tables import weights_text
from ..stored.key_hashes import KeyHashes
from .ledger import Ledger, LedgerEntry

_CURE = "remove what is left of it and build a loader with ledger= on the data as it was"
_SINCE_FORMAT_2 = ("records", "names")


@dataclass(frozen=True)
class Snapshot:
    sources: Sequence[Mapping[str, Any]]  # each one's "name", "origin", "size", and the file with its "keys"
    buckets: Sequence[Bucket]
    settings: str  # a digest of the arguments that decide weights and buckets
    keys: Sequence[KeyHashes]


def keep(ledger: Ledger, plan: Plan) -> None:
    """Write what is missing of the plan's snapshot, also under the names that states of older releases ask for."""
    for variant in [plan, *plan.older_variants()]:
        for built, source in zip(variant.tables, _sources(variant), strict=True):
            if not ledger.has(source["keys"]):  # versions that differ only in weights or buckets share this file
                arrays = {name: x for name, x in vars(KeyHashes.of(built.table)).items() if x is not None}
                ledger.write(source["keys"], LedgerEntry(None, arrays))
        for unknown in ((), ("contents",), ("contents", *_SINCE_FORMAT_2)):
            if not ledger.has(name := _name(variant.fingerprint | dict.fromkeys(unknown))):
                ledger.write(name, _entry(variant))


def of_plan(ledger: Ledger, plan: Plan) -> Snapshot:
    sources = _sources(plan)
    return Snapshot(sources, plan.order.buckets, _settings(plan), _keys(ledger, sources))


def of_state(ledger: Ledger, fingerprint: Mapping[str, Any]) -> Snapshot:
    facts, arrays = ledger.read(_name(fingerprint), _CURE)
    rows = {}  # for each source: those of each of its parts in turn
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
    return Snapshot(facts["sources"], buckets, facts["settings"], _keys(ledger, facts["sources"]))


def _entry(plan: Plan) -> LedgerEntry:
    arrays: dict[str, Any] = {}
    sources, buckets = _sources(plan), plan.order.buckets
    counts = [0] * len(sources)
    for number, bucket in enumerate(buckets):
        for place, part in enumerate(bucket.parts):
            if part.shards is not None:
                arrays[f"shards {number} {place}"] = np.diff(part.shards)
            if part.size < (size := sources[part.source]["size"]):
                counts[part.source] += 1  # a row that is in no part keeps 0
                if (name := f"parts {part.source}") not in arrays:
                    arrays[name] = np.zeros(size, np.int32)
                arrays[name][part.rows] = counts[part.source]
    listed = [[[part.source, part.size, part.quota, part.stratum] for part in bucket.parts] for bucket in buckets]
    return LedgerEntry({"sources": sources, "buckets": listed, "settings": _settings(plan)}, arrays)


def _name(fingerprint: Mapping[str, Any]) -> str:
    parts = [fingerprint.get(x) for x in ("samples", "keys", "buckets", "weights", *_SINCE_FORMAT_2)]
    return f"data-{short_digest([*parts, *filter(None, [fingerprint.get('contents')])])}"


def _sources(plan: Plan) -> list[dict[str, Any]]:
    return [
        {"name": name, "origin": x.table.where_from(), "size": size, "keys": f"keys-{short_digest(digests)}"}
        for x, name in zip(plan.tables, plan.chain.names(), strict=True)
        for size in [len(x.table)]
        for digests in [[*x.digests, size, *filter(None, [x.contents])]]
    ]


def _settings(plan: Plan) -> str:
    return short_digest([weights_text(plan.chain), plan.chain.order.by])


def _keys(ledger: Ledger, sources: Sequence[Mapping[str, Any]]) -> list[KeyHashes]:
    found = []
    for source in sources:
        arrays = ledger.read(source["keys"], _CURE).arrays
        kinds: dict[str, Any] = {"names": np.uint64, "firsts": np.int64, "lengths": np.int64, "contents": np.uint64}
        found.append(KeyHashes(**{name: array.astype(kinds[name], copy=False) for name, array in arrays.items()}))
    return found
