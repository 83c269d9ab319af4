"""Counts and reports what a loader delivers, drops and replaces. None of it is part of the state."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..errors import SampleError, warn
from ..order.schedule import Schedule
from ..tensors.timing import Cost

log = logging.getLogger("latentpipes")

_WARN_ABOVE = 0.01  # the fraction of an epoch that may be padded or dropped without a warning


@dataclass
class Stats:
    """A loader's counters on this rank."""

    steps: int = 0
    samples: int = 0  # delivered, padding included
    padded: int = 0  # repeats that kept this rank in step
    dropped: int = 0  # left out of finished epochs by drop_last or strict=False, on all ranks together
    missing: int = 0  # left out at start by missing="drop"
    replaced: int = 0  # times that a bad sample was replaced
    errors: int = 0  # distinct bad samples
    bad_files: dict[str, str] = field(default_factory=dict)  # the first cause for each
    stages: dict[str, Cost] = field(default_factory=dict)  # with profile=True: summed over workers
    wait_seconds: float = 0.0  # spent waiting for batches, including the start of workers


def count_bad_samples(
    stats: Stats, seen: set[tuple[int, str | None]], errors: Sequence[SampleError], limit: int | None
) -> None:
    """Add `errors` to the distinct bad samples in `seen`, and raise if there are more than `limit`."""
    for error in errors:
        seen.add((error.source, error.key))
        if (file := str(error.file)) not in stats.bad_files:
            stats.bad_files[file] = error.cause
            log.warning("Replacing a bad sample: %s", error)
    stats.errors = len(seen)
    if errors and limit is not None and stats.errors > limit:
        last = errors[-1]
        cause = (
            f"{last.cause} That makes {stats.errors:,} bad samples, more than max_errors={limit:,}. "
            "Run `latentpipes check` to list them all."
        )
        raise SampleError(cause, file=last.file, kind=last.kind, key=last.key, stage=last.stage)


def warn_of_losses(schedule: Schedule, accumulate: int) -> None:
    """Warn if an epoch drops or repeats many samples."""
    samples, dropped, unseen = sum(schedule.totals), schedule.dropped(), schedule.unseen()
    if unseen or dropped > _WARN_ABOVE * samples:
        message = f"drop_last leaves out {dropped:,} of {samples:,} samples each epoch ({dropped / samples:.1%})."
        if unseen:
            message += f" {unseen:,} of the {len(schedule.totals):,} buckets never fill a step, and so are never seen."
        warn(message + schedule.advice())
    if (padded := schedule.padded()) > _WARN_ABOVE * samples:
        ranks = schedule.world_size
        goal = f"keep {ranks} ranks in step" if accumulate == 1 else f"give every optimizer step {ranks} batches"
        warn(
            f"To {goal}, each epoch repeats {padded:,} samples on top of its "
            f"{samples:,} ({padded / samples:.1%}).{schedule.advice()}"
        )


def add_costs(stats: Stats, costs: dict[str, Cost]) -> None:
    for name, cost in costs.items():
        total = stats.stages.setdefault(name, Cost())
        total.seconds += cost.seconds
        total.bytes += cost.bytes
