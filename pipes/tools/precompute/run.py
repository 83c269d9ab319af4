"""Implements `precompute`: finds the work, does this rank's share of it, and reports."""

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Literal

import numpy as np
import torch

from ...core.arguments import as_list
from ...core.functions import as_function
from ...core.stage import Device, DeviceStage, Source
from ...core.table import KEY
from ...errors import RecipeError, SampleError, warn
from ...execute import devices
from ...execute.driver import default_workers
from ...execute.processes import WorkerOptions
from ...formats.registry import FORMATS
from ...messages import format_count, format_list
from ...output import remove
from ...pipe import Pipe
from ...plan.chain import Chain
from ...storage import paths
from ...storage.cache.folder import parse_limit
from ...stored.precomputed import REPORT, SHARDS, PrecomputedFolder
from ...stored.prune import prune_folder
from ...stored.report import format_problems
from ...stored.sample_list import SampleList
from ...stored.shard_writer import ShardWriter
from ...tracebacks import short_tracebacks
from .bad_samples import recorded_problems, write_report
from .changes import ChangeCheck
from .encoder import Encoder
from .encoding import Encoding
from .inputs import Inputs, read_inputs, require_variants
from .launch import Termination, find_world
from .survey import PrecomputeReport, Survey, survey, with_outdated

MAX_WORKERS = 8  # the limit of the default


@short_tracebacks
def precompute(
    pipe: Pipe,
    encoder: Callable[..., Any] | str,
    output: paths.PathLike,
    *,
    version: str,
    encoder_args: Mapping[str, Any] | None = None,
    keep: str | Sequence[str] = (),
    constants: Mapping[str, Any] | None = None,
    dry_run: bool = False,
    prune: bool | Literal["only"] = False,
    accept_changes: bool = False,
    accept_removals: bool = False,
    device: Device = "auto",
    num_workers: int | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    seed: int = 0,
    max_errors: int | None = 100,
    shard_size: int | str = "512MB",
    shard_seconds: float = 300,
    storage_options: Mapping[str, Any] | None = None,
    prefetch_factor: int | None = None,
    timeout: float = 0,
    multiprocessing_context: Any = None,
) -> PrecomputeReport:
    """Store `encoder` of each sample of `pipe` in the folder or URL `output`, unless it is there already.

    The encoder takes a batch and returns a dict of tensors with the batch first, of lists with a tensor, number or None
    for each sample, or of such dicts. It is a function, a module, a class that is built once there is work, or the
    `module:name` of one, and it gets `encoder_args`. `keep` names fields to store without encoding them, and
    `constants` has named inputs such as the empty prompt. `lp.recipes.precomputed` reads the output.

    `version` names the encoder: change it when the results would change. A run stops if the encoder or a function
    differs under the same version, unless it has `accept_changes`, and if it would drop over a tenth of the samples,
    unless it has `accept_removals`. `dry_run` only reports. `prune` ends by removing superseded results, and
    `prune="only"` encodes nothing before that.

    Batches go to `device`, unless the pipe
    has `to_device`. A shard closes at `shard_size` bytes or after `shard_seconds`. Each rank skips up to `max_errors`
    bad samples. `storage_options` default to the pipe's. `num_workers` defaults to this rank's share of the cores, up
    to 8. The other arguments are those of `Loader`.
    """
    if not isinstance(pipe, Pipe):
        raise RecipeError(f"precompute takes a Pipe, not {type(pipe).__name__}. Use lp.from_dataset(dataset).")
    if not isinstance(version, str) or not version:
        raise RecipeError(f"version must be a string that names the encoder, such as 'wan2.1-vae', not {version!r}.")
    if min(num_workers or 0, max_errors or 0, shard_seconds, timeout) < 0 or prefetch_factor == 0:
        raise RecipeError("num_workers, max_errors, shard_seconds and timeout start at 0, prefetch_factor at 1.")
    if prune not in (False, True, "only"):
        raise RecipeError(f"prune must be true, false or 'only', not {prune!r}.")
    world, size = find_world(rank, world_size), parse_limit(shard_size, "shard_size")
    if prune and world.size > 1:
        raise RecipeError("prune would remove what other ranks are writing. Run it in one process, after them.")
    encoder = encoder if dry_run else as_function(encoder)  # a wrong name fails before the long work
    moves = [stage for stage in pipe.stages if isinstance(stage, DeviceStage) and stage.moves]
    target = devices.resolve(None if dry_run else moves[0].device if moves else device) or torch.device("cpu")
    if not moves and target.type != "cpu":
        pipe = pipe.pin().to_device(target)

    chain = Chain(pipe.stages)
    while not isinstance(chain.source, Source):
        chain = chain.inner[0]
    folder = PrecomputedFolder(chain.source.storage.changed(storage_options, None, None), output)
    folder.require_empty_or_marked()
    folder = folder.refreshed()
    damaged = folder.skip_damaged_shards()
    keep, arguments = as_list(keep), dict(encoder_args or {})
    inputs = with_outdated(read_inputs(pipe, version, operator.index(seed), folder, keep, constants), folder)
    require_variants(inputs)
    listed = SampleList(inputs.samples, inputs.metadata)
    work = survey(inputs, folder, listed.is_current(folder), world)
    changes, report = ChangeCheck(folder, version, accept_changes), work.report
    for subject, functions in inputs.functions.items():
        changes.add(subject, functions)
    changes.add(
        "formats", {f"format {x}": y for x, y in FORMATS.items() if not y.__module__.startswith("latentpipes.")}
    )
    if not isinstance(encoder, str):
        changes.add("encoder", {"encoder": encoder, "encoder_args": arguments})
    report.changes = changes.changes
    if dry_run:
        return report

    _limit_errors(report, max_errors)
    changes.require_unchanged()
    if not accept_removals:
        _limit_removals(folder, work)
    for name in damaged:  # without its index, a shard is what a killed run leaves behind
        remove(folder.storage, folder.path(SHARDS, f"{name}.parquet"))
    if damaged:
        warn(f"These shards in {folder}/{SHARDS} are damaged, and are made again: {format_list(damaged, 5)}")
    if prune == "only":  # first, because the disk may have no room for the list
        report.pruned = _prune(folder, inputs, size)
    listed.publish(folder)
    if report.stored or report.changes:  # otherwise with the first result, so that a faulty encoder can be corrected
        changes.save()
    count = default_workers(MAX_WORKERS) if num_workers is None else num_workers
    workers = WorkerOptions(count, prefetch_factor, timeout, multiprocessing_context)
    expected = work.fields and [name for name in work.fields if name not in keep]
    encode = Encoder(as_function(encoder), arguments, target, expected, changes)
    with Termination() as termination, torch.cuda.device(target) if target.type == "cuda" else nullcontext():
        encoding = Encoding(folder, inputs, encode, changes, report, termination, max_errors)
        if constants and prune != "only":
            encoding.constants(constants, ShardWriter(folder, size))
        if len(work.rows) and prune != "only" and not termination.requested:
            encoding.samples(work.rows, keep, ShardWriter(folder, size, shard_seconds), workers)
        report.interrupted = termination.requested
        write_report(folder, inputs)
    _limit_errors(report, max_errors)
    if report.problems:
        skipped = format_count(len(report.problems), "bad sample")
        warn(f"Skipped {skipped}; see {folder}/{REPORT}:{format_problems(report.problems)}")
    if prune and prune != "only" and not report.interrupted:
        report.pruned = _prune(folder, inputs, size)
    return report


def _prune(folder: PrecomputedFolder, inputs: Inputs, shard_size: int) -> int:
    """Prune the folder, but spare the samples that could not be read, which may only be out of reach for now."""
    folder = folder.refreshed()
    failed = [row for row, problem in recorded_problems(folder, inputs).items() if problem.kind != "not_finite"]
    rows = np.append(inputs.lacks_files(), np.array(failed, np.int64))
    unread = {*inputs.metadata.unreadable, *inputs.cells(KEY, rows)}
    return prune_folder(folder, inputs.samples, inputs.metadata.constants.values(), unread, shard_size)


def _limit_removals(folder: PrecomputedFolder, work: Survey) -> None:
    if work.unlisted > work.listed / 10:
        raise RecipeError(
            f"{folder} lists {format_count(work.listed, 'sample')}, and this pipe lacks {work.unlisted:,} of them, so "
            "readers would lose those. Use another output for a trial, split when you read, and check that the data "
            "can be reached. If you deleted, moved or renamed them, pass accept_removals=True."
            + format_problems(work.report.problems)
        )


def _limit_errors(report: PrecomputeReport, max_errors: int | None) -> None:
    if max_errors is not None and len(report.problems) > max_errors:
        raise SampleError(
            f"{format_count(len(report.problems), 'sample')} cannot be used, which is more than "
            f"max_errors={max_errors}. Fix or exclude them, or raise max_errors. "
            f"What was encoded is kept.{format_problems(report.problems)}"
        )
