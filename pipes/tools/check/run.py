"""Implements `check`, and shares its work between workers and ranks."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist

from ...config.load import Config, pipe_and_options
from ...core.arguments import as_list
from ...core.stage import OrderSettings
from ...errors import RecipeError, StateError
from ...execute.driver import BatchDriver, default_workers
from ...execute.executor import Work
from ...execute.processes import WorkerOptions
from ...execute.runner import BatchResult
from ...execute.shared_memory import Allocate
from ...execute.worker import picklable_error
from ...messages import suggest
from ...order.hashing import Ints
from ...pipe import STAGES, Pipe
from ...plan.buckets import make_buckets
from ...plan.sources import PlannedSource, PlannedStage
from ...progress import progress
from ...tracebacks import short_tracebacks
from .report import Report
from .sample import CheckSettings, examine
from .tables import already_excluded, checked_plan, with_content
from .tally import Tally

MAX_WORKERS = 16  # the limit of the default
MAX_TASK = 256  # samples per task
RANK_TIMEOUT = timedelta(days=1)  # how long a rank that has finished waits for the others


@short_tracebacks
def check(
    source: Pipe | Config,
    /,
    *,
    quick: bool = False,
    latents: str | None = None,
    num_workers: int | None = None,
    distributed: bool = True,
    **overrides: Any,
) -> Report:
    """Read every sample of a pipe, or of what `load_recipe` takes, once, and report every problem.

    `quick` reads only headers. `latents` names the field to take statistics of, if it is not detected.
    `num_workers` defaults to this process's share of the cores. If torch.distributed is initialised, all ranks
    must call this: they share the work and get the same report, unless `distributed` is false.
    """
    pipe, options = pipe_and_options(source, overrides, ["seed"])
    if num_workers is not None and num_workers < 0:
        raise RecipeError("num_workers starts at 0.")
    plan, problems = checked_plan(pipe, options.get("seed", 0))
    tables = [built.table for built in plan.tables]
    if not problems and not any(map(len, tables)):
        raise RecipeError("the pipe has no samples. Check its filters, split and exclude.")
    dtypes = plan.after_collate[0]  # the cast of `to_device` can overflow too
    if isinstance(dtypes, Mapping):  # the masks of padding do not exist yet
        dtypes = {name: dtype for name, dtype in dtypes.items() if not name.endswith("_mask")}
    cast = PlannedStage(STAGES["cast"](dtypes).with_batching(plan.chain.batching))
    sources = [replace(planned, stages=[*planned.stages, cast]) for planned in plan.sources]
    shared = distributed and dist.is_available() and dist.is_initialized()
    tasks = _tasks(sources, plan.chain.order)
    if shared:  # contiguous ranges, so that a shard is mostly fetched by one rank
        rank, size = dist.get_rank(), dist.get_world_size()
        tasks = tasks[len(tasks) * rank // size : len(tasks) * (rank + 1) // size]
    work = partial(_examine, sources, CheckSettings(plan.chain.checked_collation, quick, plan.seed, latents))
    tally = _run_tasks(work, tasks, default_workers(MAX_WORKERS) if num_workers is None else num_workers)
    report = (_merge_ranks(tally, [table.digest() for table in tables]) if shared else tally).report(tables)
    fields = [count.field for count in report.shapes]
    if latents and fields and not (quick or report.stats or report.problems):
        raise RecipeError(f"there is no floating-point field {latents!r}. {suggest(latents, fields)}")
    report.excluded = already_excluded(plan)
    known = {(problem.kind, problem.file) for problem in report.excluded if problem.key is None}
    report.problems[:0] = [problem for problem in problems if problem.key or (problem.kind, problem.file) not in known]
    report.problems = [with_content(problem, tables) for problem in report.problems]
    report.problems.sort(key=lambda problem: (problem.kind, problem.source))
    return report


class _CheckTask(NamedTuple):
    bucket: int
    source: int
    rows: Ints | range


def _tasks(sources: Sequence[PlannedSource], order: OrderSettings) -> list[_CheckTask]:
    """Return tasks that cover every row once, whatever its weight."""
    sizes = [len(source.table) for source in sources]
    step = min(max(sum(sizes) // MAX_TASK, 1), MAX_TASK)
    return [
        _CheckTask(number, part.source, (range(part.size) if part.rows is None else part.rows)[start : start + step])
        for number, bucket in enumerate(make_buckets(sources, sizes, as_list(order.by), apart=as_list(order.apart)))
        for part in bucket.parts
        for start in range(0, part.size, step)
    ]


def _examine(sources: Sequence[PlannedSource], settings: CheckSettings, task: _CheckTask, _: Allocate) -> BatchResult:
    source, rows, tally = sources[task.source], [int(row) for row in task.rows], Tally()
    found = source.storage.each(lambda row: examine(source, task.source, row, settings), rows)
    for row, key, findings in zip(rows, source.table.keys(np.array(rows)), found, strict=True):
        tally.record(task.bucket, task.source, row, key, findings)
    return BatchResult(tally)


def _run_tasks(work: Work, tasks: Sequence[_CheckTask], workers: int) -> Tally:
    """Run this rank's tasks. An error is returned in the tally, so that it reaches every rank."""
    count = workers if min(workers, len(tasks)) > 1 else 0  # one worker is no faster than this process
    options = WorkerOptions(count, prefetch_factor=8)  # results are small, and a slow sample should stall no worker
    total = Tally()
    try:
        with (
            closing(BatchDriver(work).run(tasks, options)) as results,
            progress("Checking", sum(len(task.rows) for task in tasks)) as advance,
        ):
            for result in results:
                total.add(result.batch)
                advance(result.batch.samples)
    except Exception as error:
        return Tally(error=picklable_error(error) if dist.is_initialized() else error)
    return total


def _all_gather(local: Any) -> list[Any]:
    """Return what `all_gather_object` would, by sending the values up a tree of the ranks and down again.

    A collective runs on a thread of the group, which needs the GIL to free its tensors, while torch 2.4 holds the GIL
    as it waits for that thread to end. Sending and receiving use no such thread.
    """
    group: Any = dist.new_group(backend="gloo", timeout=RANK_TIMEOUT)

    def receive(sender: int) -> Any:
        dist.recv_object_list(box := [None], sender, group)
        return box[0]

    rank, size = dist.get_rank(), dist.get_world_size()
    parent, children = (rank - 1) // 2, range(size)[2 * rank + 1 : 2 * rank + 3]
    parts = {rank: local}
    for child in children:
        parts |= receive(child)
    if rank:
        dist.send_object_list([parts], parent, group)
        parts = receive(parent)
    for child in children:
        dist.send_object_list([parts], child, group)
    dist.destroy_process_group(group)
    return [parts[number] for number in range(size)]


def _merge_ranks(local: Tally, digests: list[str]) -> Tally:
    parts, total = _all_gather((digests, local)), Tally()
    for rank, (seen, tally) in enumerate(parts):
        if seen != parts[0][0]:
            raise StateError(f"rank {rank} and rank 0 see different samples. Every rank needs the same files.")
        total.add(tally)
    return total
