"""Batches exactly the samples that this rank has to encode. None is repeated, and a bad one is skipped."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...core.arguments import as_list
from ...core.rows import SampleIndices
from ...errors import SampleError
from ...execute.driver import BatchDriver
from ...execute.processes import WorkerOptions
from ...execute.runner import BatchResult, Runner, Task
from ...execute.shared_memory import Allocate
from ...execute.trainer_stages import TrainerStages
from ...order.hashing import Ints
from ...order.schedule import PositionRange
from ...plan.buckets import make_buckets
from ...plan.sizes import batch_sizes
from .inputs import Inputs


class InputBatch(NamedTuple):
    values: Any  # None if every sample is bad
    rows: Ints  # the rows of its good samples in `Inputs.samples`
    bad: dict[int, SampleError]  # by row


def batches(inputs: Inputs, todo: Ints, workers: WorkerOptions) -> Generator[InputBatch, None, None]:
    """Yield the rows `todo` in batches, a bucket at a time, in the table's order. Close it to stop the workers."""
    plan = inputs.plan
    rows, tasks = _tasks(inputs, todo)
    runner = replace(Runner.of(plan), sources=inputs.sources, on_error="skip")
    picks = SampleIndices(plan.seed, 0, 0, np.arange(len(rows)), *inputs.locate(rows), by_key=True)
    driver = BatchDriver(partial(_make_batch, runner, picks), TrainerStages(plan))
    with closing(driver.run(tasks, workers)) as results:
        for result in results:
            skipped = result.skipped or {}
            good = rows[[position for position in result.task.positions if position not in skipped]]
            yield InputBatch(result.batch, good, {int(rows[position]): error for position, error in skipped.items()})


def _make_batch(runner: Runner, picks: SampleIndices, task: Task, allocate: Allocate) -> BatchResult:
    return runner.batch(picks.only(list(task.positions)), allocate)


def _tasks(inputs: Inputs, todo: Ints) -> tuple[Ints, list[Task]]:
    """Return `todo` sorted by bucket, and one task for each batch of it. The weights of a mix are ignored."""
    plan, order = inputs.plan, inputs.plan.chain.order
    wanted = np.zeros(len(inputs.samples), bool)
    wanted[todo] = True
    offsets = inputs.offsets
    buckets = make_buckets(plan.sources, np.diff(offsets).tolist(), as_list(order.by), apart=as_list(order.apart))
    ordered, tasks, start = [], [], 0
    for number, (bucket, size) in enumerate(zip(buckets, batch_sizes(order, buckets, plan.sources), strict=True)):
        parts = [(np.arange(x.size) if x.rows is None else x.rows) + offsets[x.source] for x in bucket.parts]
        ordered += [part_rows[wanted[part_rows]] for part_rows in parts]
        end = start + sum(map(len, ordered[-len(parts) :]))
        tasks += [Task(0, PositionRange(number, first, min(size, end - first))) for first in range(start, end, size)]
        start = end
    return np.concatenate(ordered), tasks
