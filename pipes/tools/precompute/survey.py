"""What there is to do, why, and which of it falls to this rank."""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from ...core.table import KEY, POSITION, TEXT
from ...loader.ranks import World
from ...order.hashing import Ints
from ...stored import precomputed as layout
from ...stored.precomputed import FINGERPRINT, PrecomputedFolder, places_in
from ..check.report import Problem
from .inputs import Inputs


@dataclass
class PrecomputeReport:
    """Up to `superseded`, the figures are for all ranks, as this one found them at its start."""

    samples: int
    stored: int  # samples that had their result already
    todo: dict[str, int]  # results to compute, by the reason; samples with one fingerprint count once
    removed: int  # samples that the last run had, and this one has not
    superseded: int  # stored results that no sample needs
    rank: int
    world_size: int
    share: int  # of `todo`, for this rank
    computed: int = 0  # results that this rank committed
    problems: list[Problem] = field(default_factory=list)  # the bad samples that this rank met
    pruned: int = 0  # results
    interrupted: bool = False  # by a SIGTERM that the program's own handler survived


def survey(
    inputs: Inputs, folder: PrecomputedFolder, is_listed: bool, world: World
) -> tuple[PrecomputeReport, Ints, Collection[str] | None]:
    """The report so far, this rank's rows, and the fields of the results that are there. It asks no other rank."""
    found = folder.results.find(inputs.samples[FINGERPRINT])
    lacking, stored = np.flatnonzero(found < 0), found[found >= 0]
    fingerprints = inputs.samples[FINGERPRINT].take(lacking)
    todo = lacking[places_in(fingerprints, fingerprints) == np.arange(len(lacking))]  # the first of equal ones
    owners = np.array([int(x[:12], 16) for x in inputs.cells(FINGERPRINT, todo)], np.int64) % world.size
    own = todo[owners == world.rank]
    before = inputs.samples if is_listed else folder.samples() if folder.sample_lists else None
    removed = 0 if before is None or is_listed else int((places_in(before[KEY], _keys_as(before, inputs)) < 0).sum())
    superseded = len(folder.results.rows) - int(np.count_nonzero(np.bincount(stored)))
    reasons = _reasons(inputs, todo, folder, before, is_listed) if len(todo) else {}
    report = PrecomputeReport(len(found), len(stored), reasons, removed, superseded, *world, len(own))
    report.problems += inputs.problems
    return report, own, next(iter(folder.results.fields(stored)), None)


def _keys_as(before: pa.Table, inputs: Inputs) -> pa.ChunkedArray:
    """Return the samples' keys as the earlier list spells them. Release 0.2 listed records by position."""
    is_old = before is not inputs.samples and "rules" not in layout.about(before)
    by_position = is_old and POSITION in inputs.samples.column_names
    return inputs.samples[POSITION if by_position else KEY]


def _reasons(
    inputs: Inputs, todo: Ints, folder: PrecomputedFolder, before: pa.Table | None, is_listed: bool
) -> dict[str, int]:
    """Each result counts under the first reason that holds."""
    if before is None:
        return {"new": len(todo)}
    then, fingerprints = inputs.about if is_listed else layout.about(before), inputs.samples[FINGERPRINT].take(todo)
    masks = {
        "failed before": places_in(fingerprints, pa.array(folder.bad, TEXT)) >= 0,
        "unfinished": places_in(fingerprints, before[FINGERPRINT]) >= 0,
        "new": places_in(_keys_as(before, inputs).take(todo), before[KEY]) < 0,
        "other version": then["version"] != inputs.about["version"],
        "other stages": then["stages"] != inputs.about["stages"],
        "changed": True,
    }
    firsts = np.argmax([np.broadcast_to(mask, len(todo)) for mask in masks.values()], axis=0)
    return {reason: count for reason, count in zip(masks, np.bincount(firsts).tolist(), strict=False) if count}
