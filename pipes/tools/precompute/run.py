"""Implements `precompute`: finds the work, does this rank's share of it, and reports."""

import operator
from collections.abc import Callable, Mapping
from contextlib import closing, nullcontext
from typing import Any

import torch

from ...core.functions import as_function
from ...core.stage import Device, DeviceStage, Source
from ...core.table import KEY
from ...errors import RecipeError, SampleError, warn
from ...execute import devices
from ...execute.driver import default_workers
from ...execute.processes import WorkerOptions
from ...messages import format_count
from ...pipe import Pipe
from ...plan.chain import Chain
from ...progress import progress
from ...storage import paths
from ...storage.cache.folder import parse_limit
from ...stored.precomputed import FINGERPRINT, REPORT, PrecomputedFolder
from ...stored.prune import prune_folder
from ...stored.report import format_problems
from ...stored.sample_list import SampleList
from ...stored.shard_writer import ShardWriter
from .bad_samples import record_bad, write_report
from .batches import InputBatch, batches
from .encoder import Encoder
from .inputs import Inputs, read_inputs
from .launch import Termination, find_world
from .survey import PrecomputeReport, survey

MAX_WORKERS = 8  # the limit of the default


def precompute(
    pipe: Pipe,
    encoder: Callable[..., Any] | str,
    output: paths.PathLike,
    *,
    version: str,
    dry_run: bool = False,
    prune: bool = False,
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

    The encoder takes a batch and returns a dict of tensors with the batch first, or of lists of tensors. It is a
    function, a module, a class that is built once there is work, or the `module:name` of one. `version` names it:
    change that when its results would change. `lp.recipes.precomputed` reads the output.

    `dry_run` only reports, and `prune` ends by removing superseded results. Batches go to `device`, unless the pipe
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
    inputs = read_inputs(pipe, version, operator.index(seed), folder)
    listed = SampleList(inputs.samples, inputs.about)
    report, rows, fields = survey(inputs, folder, listed.is_current(folder), world)
    if dry_run:
        return report

    _limit_errors(report, max_errors)
    earlier = len(folder.samples()) if prune and folder.sample_lists else 0
    if earlier - len(inputs.samples) > max(1, earlier / 10):
        raise RecipeError(
            f"{folder} lists {earlier:,} samples and this pipe has only {len(inputs.samples):,}, so prune "
            "would delete the results of the others. If you mean to drop them, run once without prune, then with it."
        )
    listed.publish(folder)
    count = default_workers(MAX_WORKERS) if num_workers is None else num_workers
    workers = WorkerOptions(count, prefetch_factor, timeout, multiprocessing_context)
    with Termination() as termination, torch.cuda.device(target) if target.type == "cuda" else nullcontext():
        if len(rows):
            encode = Encoder(as_function(encoder), target, fields)
            with (
                ShardWriter(folder, encode.forms, size, shard_seconds) as writer,
                closing(batches(inputs, rows, workers)) as input_batches,
                progress("Encoding" + f", rank {world.rank}" * (world.size > 1), len(rows)) as advance,
                termination.interruptible(),
            ):
                for batch in input_batches:
                    for row, error in _store(inputs, batch, encode, writer).items():
                        report.problems.append(record_bad(folder, inputs, row, error))
                    if termination.requested or _too_many(report, max_errors):
                        break
                    advance(len(batch.rows) + len(batch.bad))
            report.computed = writer.committed
        report.interrupted = termination.requested
        write_report(folder, inputs)
    _limit_errors(report, max_errors)
    if report.problems:
        skipped = format_count(len(report.problems), "bad sample")
        warn(f"Skipped {skipped}; see {folder}/{REPORT}:{format_problems(report.problems)}")
    if prune and not report.interrupted:
        report.pruned = prune_folder(folder.refreshed(), inputs.samples[FINGERPRINT], size)
    return report


def _store(inputs: Inputs, batch: InputBatch, encode: Encoder, writer: ShardWriter) -> dict[int, SampleError]:
    """Encode and store one batch, and return its bad samples by row."""
    bad = dict(batch.bad)
    if len(batch.rows):
        groups, errors = encode(batch.values, inputs.cells(KEY, batch.rows), inputs.cells(FINGERPRINT, batch.rows))
        for group in groups:
            writer.add(group)
        bad |= {int(batch.rows[place]): error for place, error in errors.items()}
    writer.poll()
    return bad


def _too_many(report: PrecomputeReport, max_errors: int | None) -> bool:
    return max_errors is not None and len(report.problems) > max_errors


def _limit_errors(report: PrecomputeReport, max_errors: int | None) -> None:
    if _too_many(report, max_errors):
        raise SampleError(
            f"{format_count(len(report.problems), 'sample')} cannot be used, which is more than "
            f"max_errors={max_errors}. Fix or exclude them, or raise max_errors. "
            f"What was encoded is kept.{format_problems(report.problems)}"
        )
