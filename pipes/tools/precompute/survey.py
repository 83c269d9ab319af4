"""Works out which samples need encoding, why, and which of them belong to this rank."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ...core.table import KEY, TEXT
from ...loader.ranks import World
from ...order.hashing import Ints
from ...storage import Storage, paths
from ...stored.fingerprints import version_of
from ...stored.precomputed import FILES, FINGERPRINT, OUTDATED, PrecomputedFolder, places_in
from ...stored.precomputed_0_2 import comparable_keys
from ...stored.report import Problem
from ...stored.result_fields import top_names
from ...stored.sample_list import ListMetadata, first_variants
from .inputs import Inputs


@dataclass
class PrecomputeReport:
    """The outcome of `precompute`. The counts up to `superseded` cover all ranks, as of this rank's start."""

    samples: int
    stored: int  # samples that had their results already, for all of their variants
    todo: dict[str, int]  # results to compute, by the reason; samples with one fingerprint count once
    removed: int  # samples that the last run had, and this one does not
    superseded: int  # stored results that no sample needs
    rank: int
    world_size: int
    share: int  # this rank's part of `todo`
    computed: int = 0  # results that this rank committed, without the constants
    problems: list[Problem] = field(default_factory=list)  # the bad samples that this rank found
    pruned: int = 0  # results that `prune` removed
    interrupted: bool = False  # by a SIGTERM that the program's handler survived
    constants: list[str] = field(default_factory=list)  # those that this rank has to encode
    changes: list[str] = field(default_factory=list)  # what differs in the encoder and functions under this version


class Survey(NamedTuple):
    report: PrecomputeReport
    rows: Ints  # of the sample list, for this rank to encode
    fields: Sequence[str] | None  # of the stored results
    listed: int  # the samples of the last run
    unlisted: int  # those of them that this pipe neither has nor excludes by name


def with_outdated(inputs: Inputs, folder: PrecomputedFolder) -> Inputs:
    """Mark the samples whose result was made from a further file that has changed since."""
    recorded = folder.results.texts(FILES, folder.results.find(inputs.samples[FINGERPRINT]))
    is_outdated, rows = np.zeros(len(recorded), bool), np.flatnonzero(recorded.is_valid())
    sources, _ = inputs.locate(rows)
    for number, given in enumerate(inputs.given):
        if given and len(part := rows[sources == number]):
            files = [json.loads(text) for text in recorded.take(part).to_pylist()]
            names, storage = list({name for versions in files for name in versions}), given.used.source.storage
            found = storage.each(partial(_version_now, storage), [paths.join(given.base, name) for name in names])
            now = dict(zip(names, found, strict=True))
            is_outdated[part] = [any(now[x] not in (None, old) for x, old in versions.items()) for versions in files]
    if not is_outdated.any():
        return inputs
    marks = recorded.take(pa.array(np.arange(len(recorded)), mask=~is_outdated))
    return replace(inputs, samples=inputs.samples.append_column(OUTDATED, marks))


def _version_now(storage: Storage, path: str) -> str | None:
    """Return None if even the file's folder is absent, as another machine's cache of models is."""
    version = version_of(storage, path)
    return version if version or storage.is_folder(paths.parent(path)) else None


def survey(inputs: Inputs, folder: PrecomputedFolder, is_listed: bool, world: World) -> Survey:
    """Find the work without asking other ranks."""
    results, samples, constants = folder.results, inputs.samples, inputs.metadata.constants
    found = results.find_current(samples)
    lacking, stored = np.flatnonzero(found < 0), found[found >= 0]
    fingerprints = samples[FINGERPRINT].take(lacking)
    todo = lacking[places_in(fingerprints, fingerprints) == np.arange(len(lacking))]  # the first of equal ones
    rows = todo[_owners(inputs.cells(FINGERPRINT, todo), world) == world.rank]
    before = samples if is_listed else folder.last_list
    listed, removed, unlisted = 0, 0, 0
    if before is not None and not is_listed:
        keys = before[KEY].take(first_variants(before, ListMetadata.of(before).axes))
        gone = keys.filter(places_in(keys, comparable_keys(samples, before)) < 0)
        excluded = pa.array(list({*inputs.metadata.refused} - {*inputs.metadata.unreadable}), TEXT)
        listed, removed, unlisted = len(keys), len(gone), int((places_in(gone, excluded) < 0).sum())
    of_constants = results.find(pa.array(list(constants.values()), TEXT))
    superseded = len(results.rows) - int(
        np.count_nonzero(np.bincount(np.append(stored, of_constants[of_constants >= 0])))
    )
    reasons = _reasons(inputs, todo, folder, before, is_listed) if len(todo) else {}
    count = int(inputs.offsets[-1])
    complete = count - len(np.unique(inputs.owners[lacking]))
    report = PrecomputeReport(count, complete, reasons, removed, superseded, *world, len(rows))
    report.problems += inputs.problems
    is_ours = (of_constants < 0) & (_owners(list(constants.values()), world) == world.rank)
    report.constants += [name for name, wanted in zip(constants, is_ours, strict=True) if wanted]
    return Survey(report, rows, next(map(top_names, results.fields(stored)), None), listed, unlisted)


def _owners(fingerprints: Sequence[str], world: World) -> Ints:
    return np.array([int(fingerprint[:12], 16) for fingerprint in fingerprints], np.int64) % world.size


def _reasons(
    inputs: Inputs, todo: Ints, folder: PrecomputedFolder, before: pa.Table | None, is_listed: bool
) -> dict[str, int]:
    """Count the results to compute, each under the first reason that applies."""
    if before is None:
        return {"new": len(todo)}
    earlier = inputs.metadata if is_listed else ListMetadata.of(before)
    fingerprints = inputs.samples[FINGERPRINT].take(todo)
    is_outdated = folder.results.find(fingerprints) >= 0
    masks: dict[str, Any] = {
        "failed before": (places_in(fingerprints, pa.array(folder.bad, TEXT)) >= 0) & ~is_outdated,
        "unfinished": (places_in(fingerprints, before[FINGERPRINT]) >= 0) & ~is_outdated,
        "new": places_in(comparable_keys(inputs.samples, before).take(todo), before[KEY]) < 0,
        "other version": earlier.version != inputs.metadata.version,
        "other stages": earlier.stages != inputs.metadata.stages,
        "changed": True,
    }
    firsts = np.argmax([np.broadcast_to(mask, len(todo)) for mask in masks.values()], axis=0)
    return {reason: count for reason, count in zip(masks, np.bincount(firsts).tolist(), strict=False) if count}
