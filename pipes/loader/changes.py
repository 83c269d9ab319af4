"""Going on after the data has changed: what the epoch has delivered, carried over to the new data by key."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..messages import format_count
from ..order.order import Order
from ..order.segment import Counts, Seen, rests_of, rows_of, segment_of, units_of
from ..plan.plan import Plan
from ..plan.tables import budgets_of
from ..stored.key_hashes import HashIndex
from . import snapshots
from .ledger import Ledger, LedgerEntry
from .matching import Known, matches
from .position import Segment
from .state import SavedState

_CURE = "resume from a checkpoint that was saved before the change"


@dataclass
class _Old(Known):
    """A source's rows, and after them the removed ones that this epoch has had, in case they come back."""

    live: int
    count: Counts
    missed: Counts


class Change:
    """From the data of a saved state to that of `plan`."""

    def __init__(self, ledger: Ledger, saved: SavedState, plan: Plan) -> None:
        self._ledger, self._saved, self._plan = ledger, saved, plan
        self._before, self._after = snapshots.of_state(ledger, saved.data), snapshots.of_plan(ledger, plan)
        shards = set[tuple[int, int]]().union(*(keys.shards() for keys in self._after.keys))
        apart = [keys.apart_from(shards) for keys in self._before.keys]
        self.has_rewritten_shards = any(
            (a.names != b.names).any() for a, b in zip(apart, self._before.keys, strict=True)
        )
        self._before = replace(self._before, keys=apart)
        self._old = self._history()
        self.delivered = sum(int(source.count.sum()) for source in self._old)
        self._new = [
            Known(source["name"], source["origin"], HashIndex(keys.hashes()))
            for source, keys in zip(self._after.sources, self._after.keys, strict=True)
        ]
        self._matches = list(matches(self._old, self._new))
        self._gone = [np.ones(len(source.index), bool) for source in self._old]
        for match in self._matches:
            self._gone[match.old][match.old_rows] = False
        self.removed = sum(int(gone[: x.live].sum()) for gone, x in zip(self._gone, self._old, strict=True))
        self.added = plan.fingerprint["samples"] - saved.data["samples"] + self.removed

    def lost_files(self) -> int | None:
        """How many files have lost samples. None if more has changed than that."""
        before, after, now = self._before, self._after, self._plan.fingerprint
        others = ("seed", "shuffle", "window", "fixed_epoch", "names")
        if self.added or not self.removed or any(self._saved.data.get(x, now.get(x)) != now.get(x) for x in others):
            return None
        if before.settings != after.settings or bool(self._saved.data["packs"]) != bool(now["packs"]):
            return None
        files = [keys.files() for keys in before.keys]
        return sum(len(np.unique(own[gone[: len(own)]])) for own, gone in zip(files, self._gone, strict=False))

    def __str__(self) -> str:
        kept = sum(match.is_same and match.old < len(self._before.sources) for match in self._matches)
        return (
            f"{format_count(self.added, 'sample')} added and {self.removed:,} removed; "
            f"{format_count(len(self._new) - kept, 'source')} added and {len(self._before.sources) - kept} removed; "
            f"{format_count(len(self._after.buckets), 'bucket')} where there were {len(self._before.buckets):,}"
        )

    def write(self) -> str:
        """Put the new segment in the ledger. Returns its name."""
        seen, budgets = self._seen(), list(budgets_of(self._plan.chain))
        arrays: dict[str, Any] = {
            f"{x} {n}": getattr(own, x) for n, own in enumerate(seen) for x in ("count", "missed")
        }
        heirs = {match.old: match.new for match in self._matches if match.is_same}
        sources: list[dict[str, Any]] = [{} for _ in seen]
        for number, old in enumerate(self._old):
            places = np.flatnonzero((self._gone[number] & (old.count > 0))[old.index.rows])
            if len(rows := old.index.rows[places]):
                place = heirs.get(number, len(sources))
                if number not in heirs:
                    sources.append({"name": old.name, "origin": old.origin})
                arrays |= {f"gone {place}": old.index.hashes[places], f"gone count {place}": old.count[rows]}
        cursor = self._saved.state.cursor
        facts = {"epoch": cursor.epoch, "step": cursor.step, "number": cursor.segment + 1, "sources": sources}
        facts |= {"owes": [budget is None for budget in budgets]}
        facts |= {"rests": rests_of(self._plan.order, seen, budgets, self.delivered)}
        return self._ledger.add(LedgerEntry(facts, arrays), "segment")

    def _history(self) -> list[_Old]:
        """The old sources, with all that the epoch has had of them."""
        saved, before = self._saved, self._before
        data, cursor, sizes = saved.data, saved.state.cursor, [source["size"] for source in before.sources]
        order = Order(before.buckets, data["seed"], data["shuffle"], data["window"], saved.rules)
        epoch = cursor.epoch if data["fixed_epoch"] is None else data["fixed_epoch"]
        entry = LedgerEntry({"sources": [{}] * len(sizes)}, {})
        if saved.segment is not None:
            entry = self._ledger.read(saved.segment, _CURE)
            order = _order(order, epoch, entry)
        drawn, nothing, found = order.drawn(epoch, cursor.done, sizes), np.zeros(0, np.int64), []
        for number, facts in enumerate(entry.facts["sources"]):
            is_live = number < len(sizes)
            facts, own = (facts | before.sources[number], drawn[number]) if is_live else (facts, nothing)
            gone = entry.arrays.get(f"gone {number}", nothing).astype(np.uint64)
            hashes = np.append(before.keys[number].hashes(), gone) if is_live else gone
            count, missed = (np.zeros(len(hashes), np.int32) for _ in range(2))
            count[: len(own)] = own + entry.arrays.get(f"count {number}", 0)
            count[len(own) :] = entry.arrays.get(f"gone count {number}", 0)
            if (earlier := entry.arrays.get(f"missed {number}")) is not None:
                missed[: len(own)] = earlier
            found.append(_Old(facts["name"], facts["origin"], HashIndex(hashes), len(own), count, missed))
        return found

    def _seen(self) -> list[Seen]:
        seen = [Seen(np.zeros(len(x.index), np.int32), np.zeros(len(x.index), np.int32), 0) for x in self._new]
        stayed = [np.zeros(len(source.index), bool) for source in self._new]
        for match in self._matches:
            old, new, rows = self._old[match.old], seen[match.new], match.new_rows
            new.count[rows] = old.count[match.old_rows]
            if old.missed.any():
                new.missed[rows] = old.missed[match.old_rows]
            stayed[match.new][rows] = match.old_rows < old.live
            if match.is_same:
                new.gave += int(old.count[self._gone[match.old]].sum())
        for own in seen:
            own.gave += int(own.count.sum())
        for (source, _), parts in units_of(self._plan.order).items():  # new rows join the pass that is under way
            own, among = seen[source], rows_of(parts)
            count, missed, kept = own.count[among], own.missed[among], stayed[source][among]
            over = -(-int((count + missed).sum(where=kept)) // max(int(kept.sum()), 1)) - 1
            if over > 0:
                own.missed[among] = np.where(kept, missed, (over - count).clip(0))
        return seen


def read_segment(ledger: Ledger, name: str, plan: Plan) -> Segment:
    entry = ledger.read(name, _CURE)
    epoch, step = entry.facts["epoch"], entry.facts["step"]
    return Segment(name, epoch, step, plan, _order(plan.order, plan.epoch_of(epoch), entry))


def _order(whole: Order, epoch: int, entry: LedgerEntry) -> Order:
    facts: Mapping[str, Any] = entry.facts
    seen: Sequence[Seen] = [
        Seen(entry.arrays[f"count {n}"].astype(np.int32), entry.arrays[f"missed {n}"].astype(np.int32), 0)
        for n in range(len(facts["owes"]))
    ]
    return segment_of(whole, facts["number"], epoch, seen, facts["rests"], facts["owes"])
