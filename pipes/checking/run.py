"""The check, shared out between workers and ranks."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, get_worker_info

from ..config.load import Config, load_parts
from ..core.arguments import as_list
from ..errors import RecipeError, StateError, portable
from ..execute.executor import as_it_is
from ..execute.trainer_stages import fold_cast
from ..messages import suggest
from ..order.hashing import Ints
from ..pipe import Pipe
from ..plan.buckets import make_buckets
from ..plan.tables import Stream, streams_of
from ..progress import progress
from ..stages.batch.collate import Collate
from ..stages.sample.values import Cast
from .report import Report
from .sample import Settings, examine
from .tables import already_excluded, checked_tables
from .tally import Tally

MAX_WORKERS = 16  # unless more are asked for
MAX_TASK = 256  # samples
PATIENCE = timedelta(days=1)  # of a rank that has done its share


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

    `quick` reads only headers. `latents` names the field to take statistics of, where it is not found by itself.
    `num_workers` defaults to this process's share of the cores. If torch.distributed is initialised, all ranks
    must call this: they share the work and get the same report, unless `distributed` is false.
    """
    if isinstance(source, Pipe):
        pipe, options = source, overrides
        if unknown := sorted(set(overrides) - {"seed"}):
            raise RecipeError(f"{', '.join(unknown)}: these options are for recipes. Chain their stages on the pipe.")
    else:
        pipe, options = load_parts(source, overrides)
    if num_workers is not None and num_workers < 0:
        raise RecipeError("num_workers starts at 0.")
    chain = pipe._chain
    tables, problems = checked_tables(chain)
    if not problems and not any(map(len, tables.tables)):
        raise RecipeError("the pipe has no samples. Check its filters, split and exclude.")
    dtypes = fold_cast(chain.after)[0]  # those of `to_device`, which can overflow too
    if isinstance(dtypes, Mapping):  # the masks of padding do not exist yet
        dtypes = {name: dtype for name, dtype in dtypes.items() if not name.endswith("_mask")}
    cast = Cast(dtypes)
    streams = [replace(stream, stages=[*stream.stages, (cast, None)]) for stream in streams_of(chain, tables)]
    shared = distributed and dist.is_available() and dist.is_initialized()
    tasks = _tasks(streams, as_list(chain.batch.by))
    if shared:  # in stretches, so that a shard is mostly fetched by one rank
        rank, size = dist.get_rank(), dist.get_world_size()
        tasks = tasks[len(tasks) * rank // size : len(tasks) * (rank + 1) // size]
    settings = Settings(chain.collate or Collate(), quick, options.get("seed", 0), latents)
    tally = _work(_Job(streams, tasks, settings), _cores() if num_workers is None else num_workers)
    report = (_gathered(tally, [table.digest() for table in tables.tables]) if shared else tally).report(tables.tables)
    fields = [count.field for count in report.shapes]
    if latents and fields and not (quick or report.stats or report.problems):
        raise RecipeError(f"there is no floating-point field {latents!r}. {suggest(latents, fields)}")
    report.excluded = already_excluded(chain)
    known = {(problem.kind, problem.file) for problem in report.excluded if problem.key is None}
    report.problems[:0] = [problem for problem in problems if problem.key or (problem.kind, problem.file) not in known]
    report.problems.sort(key=lambda problem: (problem.kind, problem.source))
    return report


class _Task(NamedTuple):
    bucket: int
    stream: int
    rows: Ints | range


def _tasks(streams: Sequence[Stream], by: Sequence[str]) -> list[_Task]:
    """Every row once, whatever its weight."""
    sizes = [len(stream.table) for stream in streams]
    step = min(max(sum(sizes) // MAX_TASK, 1), MAX_TASK)
    return [
        _Task(number, part.stream, (range(part.size) if part.rows is None else part.rows)[start : start + step])
        for number, bucket in enumerate(make_buckets(streams, sizes, by))
        for part in bucket.parts
        for start in range(0, part.size, step)
    ]


@dataclass
class _Job(Dataset[Tally]):
    streams: Sequence[Stream]
    tasks: Sequence[_Task]
    settings: Settings

    def __len__(self) -> int:
        return len(self.tasks)

    def __getitem__(self, index: int) -> Tally:
        bucket, number, own = self.tasks[index]
        stream, rows, tally = self.streams[number], [int(row) for row in own], Tally()
        like = next(iter(stream.table.files(rows[0]).values()), "")
        try:
            found = stream.storage.each(lambda row: examine(stream, number, row, self.settings), rows, like)
        except Exception as error:  # as a value, so that it keeps its type and reaches every rank
            return Tally(error=portable(error) if get_worker_info() or dist.is_initialized() else error)
        for row, key, findings in zip(rows, stream.table.keys(np.array(rows)), found, strict=True):
            tally.note(bucket, number, row, key, findings)
        return tally


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), MAX_WORKERS)


def _work(job: _Job, workers: int) -> Tally:
    workers, total = min(workers, len(job)), Tally()
    results = DataLoader(
        job,
        batch_size=None,
        collate_fn=as_it_is,
        num_workers=workers if workers > 1 else 0,
        prefetch_factor=8 if workers > 1 else None,  # results are small, and one slow sample should stall nobody
        generator=torch.Generator(),  # else it draws from the global one
    )
    with progress("Checking", sum(len(task.rows) for task in job.tasks)) as advance:
        for tally in results:
            total.add(tally)
            advance(tally.samples)
            if total.error is not None:
                break
    return total


def _gathered(own: Tally, digests: list[str]) -> Tally:
    group: Any = dist.new_group(backend="gloo", timeout=PATIENCE)
    parts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(parts, (digests, own), group)
    dist.destroy_process_group(group)
    total = Tally()
    for rank, (seen, tally) in enumerate(parts):
        if seen != parts[0][0]:
            raise StateError(f"rank {rank} and rank 0 see different samples. Every rank needs the same files.")
        total.add(tally)
    return total
