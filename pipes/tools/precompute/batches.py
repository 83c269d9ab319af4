"""Batches of exactly the samples that this rank has to do: none is repeated, and none stands in for a bad one."""

import multiprocessing
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ...core.arguments import as_list
from ...core.rows import SampleIndices
from ...errors import SampleError
from ...execute.executor import InlineExecutor, cores
from ...execute.processes import ProcessExecutor, WorkerOptions
from ...execute.runner import BatchResult, Runner, Task
from ...execute.shared_memory import Allocate, allocate_unshared
from ...execute.trainer_stages import TrainerStages
from ...order.hashing import Ints
from ...order.schedule import Step
from ...plan.buckets import batch_sizes, make_buckets
from .inputs import Inputs

MAX_WORKERS = 8  # unless more are asked for


class InputBatch(NamedTuple):
    values: Any  # None if every sample is bad
    rows: Ints  # of its samples, among the inputs
    bad: Sequence[tuple[int, SampleError]]


@dataclass(frozen=True)
class _Work:
    runner: Runner
    picks: SampleIndices  # all of this rank's

    def __call__(self, task: Task, allocate: Allocate) -> tuple[Any, dict[int, SampleError]]:
        """The batch, and the bad samples that it lacks, by their position."""
        places = list(task.positions)
        try:
            return self.runner.batch(self.picks.only(places), allocate), {}
        except SampleError as error:
            bad = {places[0]: error} if len(places) == 1 else self._faults(places)
        good = [place for place in places if place not in bad]
        return self.runner.batch(self.picks.only(good), allocate) if good else None, bad

    def _faults(self, places: Sequence[int]) -> dict[int, SampleError]:
        found = {}
        for place in places:
            try:
                self.runner.batch(self.picks.only([place]), allocate_unshared)
            except SampleError as error:
                found[place] = error
        return found


def default_workers() -> int:
    return 0 if multiprocessing.current_process().daemon else min(max(cores(), 1), MAX_WORKERS)


def batches(inputs: Inputs, todo: Ints, workers: WorkerOptions) -> Generator[InputBatch, None, None]:
    """Of the rows `todo`, a bucket at a time, in the table's order. Close it to stop the workers."""
    rows, tasks = _tasks(inputs, todo)
    plan, stages = inputs.plan, TrainerStages(inputs.plan)
    runner = replace(Runner.of(plan), sources=inputs.sources)
    work = _Work(runner, SampleIndices(plan.seed, 0, 0, np.arange(len(rows)), *inputs.locate(rows), by_key=True))
    workers = replace(workers, count=min(workers.count, len(tasks)))
    executor = ProcessExecutor(work, workers) if workers.count else InlineExecutor(work)
    where = stages.resolve()

    def begin(task: Task, value: tuple[Any, Any]) -> tuple[Any, Any]:
        return value[0] if value[0] is None else stages.begin(where, task, BatchResult(value[0], [], 0)), value[1]

    executor.start(iter(tasks), begin)
    try:
        for _ in tasks:
            task, result = executor.next()
            if result.error is not None:
                raise result.error
            begun, bad = result.value
            values = begun and stages.finish(where, task, begun[0].batch, begun[1])
            good = rows[[place for place in task.positions if place not in bad]]
            yield InputBatch(values, good, [(int(rows[place]), error) for place, error in bad.items()])
    finally:
        executor.stop()


def _tasks(inputs: Inputs, todo: Ints) -> tuple[Ints, list[Task]]:
    """`todo` in the order of the work, and the batches, as stretches of that. The weights of a mix play no part."""
    plan, told = inputs.plan, inputs.plan.chain.order
    wanted = np.zeros(len(inputs.samples), bool)
    wanted[todo] = True
    buckets = make_buckets(plan.sources, np.diff(inputs.edges).tolist(), as_list(told.by), apart=as_list(told.apart))
    ordered, tasks, start = [], [], 0
    for number, (bucket, size) in enumerate(zip(buckets, batch_sizes(told, buckets), strict=True)):
        parts = [(np.arange(x.size) if x.rows is None else x.rows) + inputs.edges[x.source] for x in bucket.parts]
        ordered += [own[wanted[own]] for own in parts]
        end = start + sum(map(len, ordered[-len(parts) :]))
        tasks += [Task(0, Step(number, first, min(size, end - first))) for first in range(start, end, size)]
        start = end
    return np.concatenate(ordered), tasks
