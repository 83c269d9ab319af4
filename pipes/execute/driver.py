"""The batch driver, which turns tasks into finished batches for the loader, `check` and `precompute`."""

import multiprocessing
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ..errors import SampleError
from ..tensors.timing import Cost, recording
from .executor import Executor, InlineExecutor, Work, cores
from .processes import ProcessExecutor, WorkerOptions
from .shared_memory import allocate_unshared
from .trainer_stages import Devices, TrainerStages


class FinishedBatch(NamedTuple):
    """The `BatchResult` of a task after the trainer's stages, and what it cost."""

    task: Any
    batch: Any
    bad: Sequence[SampleError]
    replaced: int
    skipped: Mapping[int, SampleError] | None
    extras: Mapping[int, Any] | None
    costs: dict[str, Cost] | None  # by stage, if the driver profiles
    wait_seconds: float


class BatchDriver:
    """Runs `work` on each task, in worker processes or in this one, and then runs `stages` on each batch."""

    def __init__(self, work: Work, stages: TrainerStages | None = None, profile: bool = False) -> None:
        self._work, self._stages, self._profile = work, stages, profile
        self._whole_work = work if stages is None else stages.in_workers(work)
        self._executor: Executor | None = None
        self._devices = Devices(None, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchDriver, (self._work, self._stages, self._profile)  # a copy starts its own workers

    def start(self, tasks: Iterator[Any], options: WorkerOptions) -> None:
        """Replace the pending tasks with `tasks`. Workers that are already running are kept."""
        if isinstance(self._executor, ProcessExecutor):
            self._executor.options = options
        elif options.count:
            self._executor = ProcessExecutor(self._whole_work, options, self._profile)
        elif self._executor is None:
            self._executor = InlineExecutor(self._whole_work, self._profile)
        post_process = None
        if self._stages is not None:
            self._devices = self._stages.resolve()
            # A thread holds this callback. If it referred to the driver, the workers would never be collected.
            post_process = partial(self._stages.begin, self._devices)
        self._executor.start(tasks, post_process)

    def next(self) -> FinishedBatch:
        """Return the batch of the next task, or raise its error. After an error, call `start` again."""
        assert self._executor is not None, "call start first"
        start = time.perf_counter()
        task, outcome = self._executor.next()
        if outcome.error is not None:
            raise outcome.error
        waited = time.perf_counter() - start
        if self._stages is None:
            result, batch = outcome.value, outcome.value.batch
        else:
            result, copied = outcome.value
            with recording(outcome.costs):
                batch = self._stages.finish(self._devices, task, result.batch, copied)
        return FinishedBatch(
            task, batch, result.bad, result.replaced, result.skipped, result.extras, outcome.costs, waited
        )

    def stop(self) -> None:
        """Release the workers and their memory. Batches stay valid."""
        if self._executor is not None:
            self._executor.stop()

    def run(self, tasks: Sequence[Any], options: WorkerOptions) -> Generator[FinishedBatch, None, None]:
        """Yield the batches of `tasks` in order. The workers stop when the generator ends or is closed."""
        self.start(iter(tasks), replace(options, count=min(options.count, len(tasks))))
        try:
            for _ in tasks:
                yield self.next()
        finally:
            self.stop()

    def make(self, task: Any) -> Any:
        """Return the batch of one task, made in this process. Pending tasks are not affected."""
        assert self._stages is not None
        devices = self._stages.resolve()
        result, copied = self._stages.begin(devices, task, self._whole_work(task, allocate_unshared))
        return self._stages.finish(devices, task, result.batch, copied)


def default_workers(limit: int) -> int:
    """Return this rank's share of the cores, up to `limit`. A daemon process cannot have children, so it gets 0."""
    return 0 if multiprocessing.current_process().daemon else min(max(cores(), 1), limit)
