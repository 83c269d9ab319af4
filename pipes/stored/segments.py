"""Reads and writes the ledger's segment files, which record what an epoch had delivered when its data changed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..order.hashing import Words
from ..order.order import Order
from ..order.segment import Counts, SourceProgress, segment_of
from .ledger import Ledger, LedgerEntry


@dataclass(frozen=True)
class SegmentFile:
    epoch: int
    step: int
    number: int  # of the change within its epoch, from 1
    progress: Sequence[SourceProgress]  # for each source
    counts_passes: Sequence[bool]  # for each source
    remaining: Sequence[int]  # the samples still to come from each stratum of each source
    sources: Sequence[Mapping[str, Any]]  # {} for each source, then the "name" and "origin" of each removed one
    removed: Mapping[int, tuple[Words, Counts]]  # by source: hashes and counts of the samples seen and then removed
    lags: Sequence[int] | None  # for each part of each bucket; None under rules that do not carry them over
    delivered: int  # the samples of the epoch so far

    def order(self, whole: Order, epoch: int) -> Order:
        """Return the order of the rest of the epoch, given that of a whole epoch of the new data."""
        rest = self.progress, self.remaining, self.counts_passes, self.lags, self.delivered
        return segment_of(whole, self.number, epoch, *rest)

    def write(self, ledger: Ledger) -> str:
        """Add the file to the ledger, and return its name."""
        arrays: dict[str, Any] = {}
        for source, progress in enumerate(self.progress):
            arrays |= {f"count {source}": progress.count, f"missed {source}": progress.missed}
        for source, (hashes, count) in self.removed.items():
            arrays |= {f"gone {source}": hashes, f"gone count {source}": count}
        facts = {"epoch": self.epoch, "step": self.step, "number": self.number, "sources": self.sources}
        facts |= {"owes": self.counts_passes, "rests": self.remaining}
        if self.lags is not None:
            facts |= {"lags": self.lags, "delivered": self.delivered}
        return ledger.add(LedgerEntry(facts, arrays), "segment")

    @classmethod
    def read(cls, ledger: Ledger, name: str) -> "SegmentFile":
        facts, arrays = ledger.read(name, "resume from a checkpoint that was saved before the change")
        progress = [
            SourceProgress(arrays[f"count {source}"].astype(np.int32), arrays[f"missed {source}"].astype(np.int32))
            for source in range(len(facts["owes"]))
        ]
        removed = {
            source: (arrays[f"gone {source}"].astype(np.uint64), arrays[f"gone count {source}"].astype(np.int32))
            for source in range(len(facts["sources"]))
            if f"gone {source}" in arrays
        }
        place = facts["epoch"], facts["step"], facts["number"]
        carried = facts.get("lags"), facts.get("delivered", 0)
        return cls(*place, progress, facts["owes"], facts["rests"], facts["sources"], removed, *carried)
