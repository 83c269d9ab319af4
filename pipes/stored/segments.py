"""Reads and writes the ledger's segment files, which record what an epoch had delivered when its data changed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..order.hashing import Words
from ..order.order import Order
from ..order.segment import Counts, SourceProgress, segment_of
from .ledger import Ledger, LedgerEntry


class RemovedSamples(NamedTuple):
    """The samples of one source that were seen in this epoch and then removed. They may be added again."""

    identity: dict[str, Any]  # the "name" and "origin" of a removed source; empty if the source still exists
    hashes: Words = np.zeros(0, np.uint64)
    times_seen: Counts = np.zeros(0, np.int32)


@dataclass(frozen=True)
class SegmentFile:
    epoch: int
    step: int
    number: int  # of the change within its epoch, from 1
    progress: Sequence[SourceProgress]  # for each source
    counts_passes: Sequence[bool]  # for each source
    remaining: Sequence[int]  # the samples still to come from each stratum of each source
    removed: Sequence[RemovedSamples]  # for each source, and then for each removed source

    def order(self, whole: Order, epoch: int) -> Order:
        """Return the order of the rest of the epoch, given that of a whole epoch of the new data."""
        return segment_of(whole, self.number, epoch, self.progress, self.remaining, self.counts_passes)

    def write(self, ledger: Ledger) -> str:
        """Add the file to the ledger, and return its name."""
        arrays: dict[str, Any] = {}
        for source, progress in enumerate(self.progress):
            arrays |= {f"count {source}": progress.count, f"missed {source}": progress.missed}
        for source, removed in enumerate(self.removed):
            if len(removed.hashes):
                arrays |= {f"gone {source}": removed.hashes, f"gone count {source}": removed.times_seen}
        facts: dict[str, Any] = {"epoch": self.epoch, "step": self.step, "number": self.number}
        facts["sources"] = [removed.identity for removed in self.removed]
        facts |= {"owes": self.counts_passes, "rests": self.remaining}
        return ledger.add(LedgerEntry(facts, arrays), "segment")

    @classmethod
    def read(cls, ledger: Ledger, name: str) -> "SegmentFile":
        facts, arrays = ledger.read(name, "resume from a checkpoint that was saved before the change")

        def array(kind: str, source: int, dtype: type = np.int32) -> Any:
            return np.array(arrays.get(f"{kind} {source}", []), dtype)

        progress = [SourceProgress(array("count", n), array("missed", n)) for n in range(len(facts["owes"]))]
        removed = [
            RemovedSamples(identity, array("gone", n, np.uint64), array("gone count", n))
            for n, identity in enumerate(facts["sources"])
        ]
        return cls(facts["epoch"], facts["step"], facts["number"], progress, facts["owes"], facts["rests"], removed)
