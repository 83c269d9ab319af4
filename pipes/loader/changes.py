"""Carries what an epoch has delivered over to changed data, by the samples' keys."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..messages import format_count
from ..order.hashing import Ints, short_digest
from ..order.lags import part_lags, row_lags
from ..order.segment import Counts, SourceProgress, parts_by_stratum, remaining_samples, rows_of
from ..plan import Plan
from ..plan.mixing import weights_text
from ..stored.key_hashes import HashIndex
from ..stored.ledger import Ledger
from ..stored.rules import CARRIED_LAGS, order_under
from ..stored.segments import SegmentFile
from ..stored.snapshots import Snapshot, source_entry
from ..stored.state import SavedState
from .matching import SourceIdentity, matches


def write_snapshots(ledger: Ledger, plan: Plan) -> None:
    """Record the plan's data in the ledger, also as older rules see it."""
    for variant in [plan, *plan.older_variants()]:
        _snapshot_of(variant).write(ledger, variant.fingerprint, [built.table for built in variant.tables])


def _snapshot_of(plan: Plan) -> Snapshot:
    named = zip(plan.chain.names(), plan.tables, strict=True)
    sources = [source_entry(name, built.table, built.digests, built.contents) for name, built in named]
    settings = short_digest([weights_text(plan.chain), plan.chain.order.by])
    return Snapshot(sources, plan.order.buckets, settings, plan.order.curve)


@dataclass
class _OldSource(SourceIdentity):
    """An old source. After its `live` rows come those that were seen and then removed, as they may return."""

    live: int
    count: Counts
    missed: Counts
    lags: Ints


class DataChange:
    """The difference between the data of a saved state and that of `plan`."""

    def __init__(self, ledger: Ledger, saved: SavedState, plan: Plan) -> None:
        self._ledger, self._saved, self._plan = ledger, saved, plan
        self._before, self._after = Snapshot.read(ledger, saved.data), _snapshot_of(plan)
        old_keys, new_keys = self._before.read_keys(ledger), self._after.read_keys(ledger)
        shards = {shard for keys in new_keys for shard in keys.shards()}
        self._old_keys = [keys.rehash_rewritten(shards) for keys in old_keys]
        self.has_rewritten_shards = any(
            (a.names != b.names).any() for a, b in zip(old_keys, self._old_keys, strict=True)
        )
        self._old = self._old_sources()
        self.delivered = sum(int(source.count.sum()) for source in self._old)
        self._new = [
            SourceIdentity(source["name"], source["origin"], HashIndex(keys.hashes()))
            for source, keys in zip(self._after.sources, new_keys, strict=True)
        ]
        self._matches = list(matches(self._old, self._new))
        self._gone = [np.ones(len(source.index), bool) for source in self._old]
        for match in self._matches:
            self._gone[match.old][match.old_rows] = False
        self.removed = sum(int(gone[: old.live].sum()) for gone, old in zip(self._gone, self._old, strict=True))
        self.added = plan.fingerprint["samples"] - saved.data["samples"] + self.removed

    def lost_files(self) -> int:
        """Return the number of files that have lost samples, or 0 if anything else has changed too."""
        old, new = self._saved.data, self._plan.fingerprint
        settings = ("seed", "shuffle", "window", "fixed_epoch", "names")
        if self.added or not self.removed or any(old.get(name, new.get(name)) != new.get(name) for name in settings):
            return 0
        if self._before.settings != self._after.settings or bool(old["packs"]) != bool(new["packs"]):
            return 0
        files = [keys.files() for keys in self._old_keys]
        return sum(len(np.unique(names[gone[: len(names)]])) for names, gone in zip(files, self._gone, strict=False))

    def __str__(self) -> str:
        kept = sum(match.is_same and match.old < len(self._before.sources) for match in self._matches)
        return (
            f"{format_count(self.added, 'sample')} added and {self.removed:,} removed; "
            f"{format_count(len(self._new) - kept, 'source')} added and {len(self._before.sources) - kept} removed; "
            f"{format_count(len(self._after.buckets), 'bucket')} where there were {len(self._before.buckets):,}"
        )

    def write(self) -> str:
        """Add the new segment to the ledger, and return its name."""
        successors = {match.old: match.new for match in self._matches if match.is_same}
        sources: list[dict[str, Any]] = [{} for _ in self._new]
        removed = {}
        for number, old in enumerate(self._old):
            places = np.flatnonzero((self._gone[number] & (old.count > 0))[old.index.rows])
            if len(places):
                source = successors.get(number, len(sources))
                removed[source] = old.index.hashes[places], old.count[old.index.rows[places]]
                if number not in successors:
                    sources.append({"name": old.name, "origin": old.origin})
        cursor, progress, budgets = (
            self._saved.state.cursor,
            self._progress(),
            [share.budget for share in self._plan.shares],
        )
        counts_passes = [budget is None for budget in budgets]
        remaining = remaining_samples(self._plan.order, progress, budgets, self.delivered)
        place = cursor.epoch, cursor.step, cursor.segment + 1
        lags = self._lags() if self._plan.rules >= CARRIED_LAGS or self._plan.order.curve else None
        file = SegmentFile(*place, progress, counts_passes, remaining, sources, removed, lags, self.delivered)
        return file.write(self._ledger)

    def _lags(self) -> list[int]:
        """Return how far each new part is behind its share. The lag of removed rows stays with their source."""
        lags = [np.zeros(len(source.index), np.int64) for source in self._new]
        for match in self._matches:
            old, new = self._old[match.old].lags, lags[match.new]
            new[match.new_rows] += old[match.old_rows]
            if match.is_same and len(new):
                new += old[self._gone[match.old]].sum() // len(new)
        return part_lags(self._plan.order, lags)

    def _old_sources(self) -> list[_OldSource]:
        """Return the old sources, with how often the epoch has delivered each of their rows."""
        saved, sources = self._saved, self._before.sources
        data, cursor = saved.data, saved.state.cursor
        whole = order_under(saved.rules, self._before.buckets, data["seed"], data["shuffle"], data["window"])
        whole = replace(whole, curve=self._before.curve)
        epoch = cursor.epoch if data["fixed_epoch"] is None else data["fixed_epoch"]
        earlier = None if saved.segment is None else SegmentFile.read(self._ledger, saved.segment)
        order = earlier.order(whole, epoch) if earlier else whole
        drawn = order.drawn(epoch, cursor.done, [source["size"] for source in sources])
        live_lags = row_lags(whole, order, earlier.lags if earlier else None, drawn)
        removed, removed_sources = (earlier.removed, earlier.sources[len(sources) :]) if earlier else ({}, [])
        found = []
        for number, source in enumerate([*sources, *removed_sources]):
            hashes, count = removed.get(number, (np.zeros(0, np.uint64), np.zeros(0, np.int32)))
            live = source.get("size", 0)
            lags = np.zeros(live + len(count), np.int64)
            if number < len(sources):
                lags[:live] = live_lags[number]
                hashes = np.append(self._old_keys[number].hashes(), hashes)
                count = np.append(drawn[number].astype(np.int32), count)
            missed = np.zeros_like(count)
            if earlier and number < len(sources):
                count[:live] += earlier.progress[number].count
                missed[:live] = earlier.progress[number].missed
            found.append(_OldSource(source["name"], source["origin"], HashIndex(hashes), live, count, missed, lags))
        return found

    def _progress(self) -> list[SourceProgress]:
        """Return what the epoch has delivered of each new source."""
        sizes = [len(source.index) for source in self._new]
        progress = [SourceProgress(np.zeros(size, np.int32), np.zeros(size, np.int32)) for size in sizes]
        existed = [np.zeros(size, bool) for size in sizes]
        for match in self._matches:
            old, new, rows = self._old[match.old], progress[match.new], match.new_rows
            new.count[rows] = old.count[match.old_rows]
            if old.missed.any():
                new.missed[rows] = old.missed[match.old_rows]
            existed[match.new][rows] = match.old_rows < old.live
            if match.is_same:
                new.removed += int(old.count[self._gone[match.old]].sum())
        for (source, _), parts in parts_by_stratum(self._plan.order).items():  # new rows join the current pass
            new, stratum = progress[source], rows_of(parts)
            count, missed, kept = new.count[stratum], new.missed[stratum], existed[source][stratum]
            finished_passes = -(-int((count + missed).sum(where=kept)) // max(int(kept.sum()), 1)) - 1
            if finished_passes > 0:
                new.missed[stratum] = np.where(kept, missed, (finished_passes - count).clip(0))
        return progress
