"""Works out which samples need encoding, why, and which of them belong to this rank."""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from ...core.table import KEY, TEXT
from ...loader.ranks import World
from ...order.hashing import Ints
from ...stored import precomputed as layout
from ...stored.precomputed import FINGERPRINT, PrecomputedFolder, places_in
from ...stored.precomputed_0_2 import comparable_keys
from ...stored.report import Problem
from .inputs import Inputs


@dataclass
class PrecomputeReport:
    """The outcome of `precompute`. The counts up to `superseded` cover all ranks, as of this rank's start."""

    samples: int
    stored: int  # samples that had their result already
    todo: dict[str, int]  # results to compute, by the reason; samples with one fingerprint count once
    removed: int  # samples that the last run had, and this one does not
    superseded: int  # stored results that no sample needs
    rank: int
    world_size: int
    share: int  # this rank's part of `todo`
    computed: int = 0  # results that this rank committed
    problems: list[Problem] = field(default_factory=list)  # the bad samples that this rank found
    pruned: int = 0  # results that `prune` removed
    interrupted: bool = False  # by a SIGTERM that the program's handler survived


def survey(
    inputs: Inputs, folder: PrecomputedFolder, is_listed: bool, world: World
) -> tuple[PrecomputeReport, Ints, Collection[str] | None]:
    """Return the report so far, this rank's rows and the fields of the stored results, without asking other ranks."""
    found = folder.results.find(inputs.samples[FINGERPRINT])
    lacking, stored = np.flatnonzero(found < 0), found[found >= 0]
    fingerprints = inputs.samples[FINGERPRINT].take(lacking)
    todo = lacking[places_in(fingerprints, fingerprints) == np.arange(len(lacking))]  # the first of equal ones
    owners = np.array([int(x[:12], 16) for x in inputs.cells(FINGERPRINT, todo)], np.int64) % world.size
    rows = todo[owners == world.rank]
    before, removed = inputs.samples if is_listed else None, 0
    if folder.sample_lists and not is_listed:
        before = folder.samples()
        removed = int((places_in(before[KEY], comparable_keys(inputs.samples, before)) < 0).sum())
    superseded = len(folder.results.rows) - int(np.count_nonzero(np.bincount(stored)))
    reasons = _reasons(inputs, todo, folder, before, is_listed) if len(todo) else {}
    report = PrecomputeReport(len(found), len(stored), reasons, removed, superseded, *world, len(rows))
    report.problems += inputs.problems
    return report, rows, next(iter(folder.results.fields(stored)), None)


def _reasons(
    inputs: Inputs, todo: Ints, folder: PrecomputedFolder, before: pa.Table | None, is_listed: bool
) -> dict[str, int]:
    """Count the results to compute, each under the first reason that applies."""
    if before is None:
        return {"new": len(todo)}
    earlier = inputs.about if is_listed else layout.about(before)
    fingerprints = inputs.samples[FINGERPRINT].take(todo)
    masks = {
        "failed before": places_in(fingerprints, pa.array(folder.bad, TEXT)) >= 0,
        "unfinished": places_in(fingerprints, before[FINGERPRINT]) >= 0,
        "new": places_in(comparable_keys(inputs.samples, before).take(todo), before[KEY]) < 0,
        "other version": earlier["version"] != inputs.about["version"],
        "other stages": earlier["stages"] != inputs.about["stages"],
        "changed": True,
    }
    firsts = np.argmax([np.broadcast_to(mask, len(todo)) for mask in masks.values()], axis=0)
    return {reason: count for reason, count in zip(masks, np.bincount(firsts).tolist(), strict=False) if count}
