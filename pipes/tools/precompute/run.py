"""`precompute`: find what there is to do, do this rank's share, and report."""

import operator
from collections.abc import Callable, Mapping
from contextlib import closing, nullcontext
from typing import Any

import torch

from ...core.importing import as_function
from ...core.stage import Device, DeviceStage, Source
from ...core.table import KEY
from ...errors import RecipeError, SampleError, warn
from ...execute import devices
from ...execute.driver import default_workers
from ...execute.processes import WorkerOptions
from ...messages import format_count, format_list
from ...pipe import Pipe
from ...plan.chain import Chain
from ...progress import progress
from ...storage import paths
from ...storage.cache.folder import parse_limit
from ...stored.precomputed import FINGERPRINT, REPORT, PrecomputedFolder
from .batches import InputBatch, batches
from .encoder import Encoder
from .folder import SampleList, anew, note_bad, refuse_other_things, write_report
from .inputs import Inputs, read_inputs
from .launch import Termination, find_world
from .prune import prune_folder
from .shards import ResultGroup, ShardWriter
from .survey import PrecomputeReport, survey
from .upgrade import refuse_changed_defaults, with_old_results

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
    change that when it would give other results. `lp.recipes.precomputed` reads the output.

    `dry_run` only reports, and `prune` ends by removing superseded results. Batches go to `device`, unless the pipe
    has `to_device`. A shard closes at `shard_size` bytes or after `shard_seconds`. Each rank skips up to `max_errors`
    bad samples. `storage_options` default to the pipe's. `num_workers` defaults to this rank's share of the cores, up
    to 8. The other arguments are those of `Loader`.
    """
    if not isinstance(pipe, Pipe):
        raise RecipeError(f"precompute takes a Pipe, not {type(pipe).__name__}. Use lp.from_dataset(dataset).")
    if not isinstance(version, str) or not version:
        raise RecipeError(f"version must be a text that names the encoder, such as 'wan2.1-vae', not {version!r}.")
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
    refuse_other_things(folder)
    inputs = read_inputs(pipe, version, operator.index(seed))
    refuse_changed_defaults(inputs, folder := anew(folder))
    listed = SampleList(inputs := with_old_results(inputs, folder))
    report, own, fields = survey(inputs, folder, listed.is_current(folder), world)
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
        if len(own):
            encode = Encoder(as_function(encoder), target, fields)
            with (
                ShardWriter(folder, encode.forms, size, shard_seconds) as writer,
                closing(batches(inputs, own, workers)) as flow,
                progress("Encoding" + f", rank {world.rank}" * (world.size > 1), len(own)) as advance,
                termination.interruptible(),
            ):
                for batch in flow:
                    for row, error in _store(inputs, batch, encode, writer):
                        report.problems.append(note_bad(folder, inputs, row, error))
                    if termination.asked or _too_many(report, max_errors):
                        break
                    advance(len(batch.rows) + len(batch.bad))
            report.computed = writer.committed
        report.interrupted = termination.asked
        write_report(folder, inputs)
    _limit_errors(report, max_errors)
    if report.problems:
        warn(f"Skipped {format_count(len(report.problems), 'bad sample')}; see {folder}/{REPORT}:{_listing(report)}")
    if prune and not report.interrupted:
        report.pruned = prune_folder(anew(folder), inputs.samples[FINGERPRINT], size)
    return report


def _store(inputs: Inputs, batch: InputBatch, encode: Encoder, writer: ShardWriter) -> list[tuple[int, SampleError]]:
    """Returns the bad samples, by their rows."""
    bad = list(batch.bad.items())
    if len(batch.rows):
        keys, fingerprints = inputs.cells(KEY, batch.rows), inputs.cells(FINGERPRINT, batch.rows)
        results, faults = encode(batch.values, keys)
        for places, tensors in results:
            writer.add(ResultGroup([keys[x] for x in places], [fingerprints[x] for x in places], tensors))
        bad += [(int(batch.rows[place]), error) for place, error in faults.items()]
    writer.look_at_clock()
    return bad


def _too_many(report: PrecomputeReport, max_errors: int | None) -> bool:
    return max_errors is not None and len(report.problems) > max_errors


def _limit_errors(report: PrecomputeReport, max_errors: int | None) -> None:
    if _too_many(report, max_errors):
        raise SampleError(
            f"{format_count(len(report.problems), 'sample')} cannot be used, which is more than "
            f"max_errors={max_errors}. "
            f"Mend or exclude them, or raise max_errors. What was encoded is kept.{_listing(report)}"
        )


def _listing(report: PrecomputeReport) -> str:
    return "\n  " + format_list([f"{problem.file}: {problem.message}" for problem in report.problems], 5, "\n  ")
