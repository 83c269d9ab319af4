"""What a loader has counted on this rank. None of it is part of the state."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..errors import SampleError
from ..tensors.timing import Cost

log = logging.getLogger("latentpipes")


@dataclass
class Stats:
    steps: int = 0
    samples: int = 0  # delivered, padding included
    padded: int = 0  # repeats that kept this rank in step
    dropped: int = 0  # left out of finished epochs by drop_last or strict=False, on all ranks together
    missing: int = 0  # left out at start by missing="drop"
    replaced: int = 0  # times that a sample stood in for a bad one
    errors: int = 0  # distinct bad samples
    bad_files: dict[str, str] = field(default_factory=dict)  # the first cause for each
    stages: dict[str, Cost] = field(default_factory=dict)  # with profile=True: summed over workers
    wait_seconds: float = 0.0  # that the trainer spent waiting for batches, the start of workers included


def note_bad(stats: Stats, seen: set[tuple[int, str | None]], errors: Sequence[SampleError], most: int | None) -> None:
    for error in errors:
        seen.add((error.source, error.key))
        if (file := str(error.file)) not in stats.bad_files:
            stats.bad_files[file] = error.cause
            log.warning("Replacing a bad sample: %s", error)
    stats.errors = len(seen)
    if errors and most is not None and stats.errors > most:
        last = errors[-1]
        cause = (
            f"{last.cause} That makes {stats.errors:,} bad samples, more than max_errors={most:,}. "
            "Run `latentpipes check` to list them all."
        )
        raise SampleError(cause, file=last.file, kind=last.kind, key=last.key, stage=last.stage)


def add_costs(stats: Stats, costs: dict[str, Cost]) -> None:
    for name, cost in costs.items():
        total = stats.stages.setdefault(name, Cost())
        total.seconds += cost.seconds
        total.bytes += cost.bytes
