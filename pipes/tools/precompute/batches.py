"""Batches exactly the samples that this rank has to encode. None is repeated, and a bad one is skipped."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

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
from ...stored.sample_list import axis_indices
from .inputs import Inputs
from .watch import SampleExtras, WatchedRunner, watching_batch_functions

_MANY_BATCHES = 8  # a bucket with more has its first one made early, which tells the size of its results


class InputBatch(NamedTuple):
    values: Any  # None if every sample is bad
    rows: Ints  # the rows of its good samples in `Inputs.samples`
    bad: dict[int, SampleError]  # by row
    extras: list[SampleExtras]  # of the good samples
    bucket: int


class Batches:
    """The rows `todo` in batches, a bucket at a time and in the table's order. The weights of a mix are ignored."""

    def __init__(self, inputs: Inputs, todo: Ints) -> None:
        plan, order, offsets = inputs.plan, inputs.plan.chain.order, inputs.offsets
        buckets = make_buckets(plan.sources, np.diff(offsets).tolist(), as_list(order.by), apart=as_list(order.apart))
        bucket_of = np.zeros(offsets[-1], np.int64)
        for number, bucket in enumerate(buckets):
            for part in bucket.parts:
                bucket_of[(np.arange(part.size) if part.rows is None else part.rows) + offsets[part.source]] = number
        numbers = bucket_of[inputs.owners[todo]]
        self._inputs, self._rows = inputs, todo[np.argsort(numbers, kind="stable")]
        self.counts: list[int] = np.bincount(numbers, minlength=len(buckets)).tolist()  # of each bucket
        early, later, start = [], [], 0
        for number, size in enumerate(batch_sizes(order, buckets, plan.sources)):
            end = start + self.counts[number]
            tasks = [Task(0, PositionRange(number, first, min(size, end - first))) for first in range(start, end, size)]
            early += [tasks.pop(0)] if len(tasks) > _MANY_BATCHES else []
            later += tasks
            start = end
        self._tasks = early + later

    def run(self, workers: WorkerOptions, keep: Sequence[str]) -> Generator[InputBatch, None, None]:
        """Yield the batches. Close it to stop the workers."""
        inputs, plan, rows = self._inputs, self._inputs.plan, self._rows
        runner = replace(WatchedRunner.of(plan), sources=inputs.sources, on_error="skip")
        runner = replace(cast(WatchedRunner, runner), inputs=inputs.given, keep=keep)
        picks = SampleIndices(plan.seed, 0, 0, np.arange(len(rows)), *inputs.locate(rows), by_key=True)
        picks.variants = {axis: axis_indices(inputs.samples, axis)[rows] for axis in inputs.metadata.axes}
        driver = BatchDriver(partial(_make_batch, runner, picks), TrainerStages(plan))
        with closing(driver.run(self._tasks, workers)) as results:
            for task in self._tasks:
                with watching_batch_functions(inputs.given):
                    result = next(results)
                skipped, extras = result.skipped or {}, result.extras or {}
                good = [position for position in task.positions if position not in skipped]
                bad = {int(rows[position]): error for position, error in skipped.items()}
                found = [extras[position] for position in good]
                yield InputBatch(result.batch, rows[good], bad, found, task.step.bucket)


def _make_batch(runner: Runner, picks: SampleIndices, task: Task, allocate: Allocate) -> BatchResult:
    return runner.batch(picks.only(list(task.positions)), allocate)
