"""Defines the `Executor` interface, which runs tasks and returns their results in order, and `InlineExecutor`."""

import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..tensors.timing import Cost, recording
from .shared_memory import Allocate, BatchMemory, SlotPool, allocate_unshared

Work = Callable[[Any, Allocate], Any]  # takes a task, and the function that allocates its tensors
PostProcess = Callable[[Any, Any], Any]  # runs in this process on each task and its value, as soon as that arrives


@dataclass
class TaskOutcome:
    """Holds a task's value or error.

    Errors are returned and not raised, so that each one reaches the trainer at its step and with its attributes.
    torchdata would make a new exception from a raised one's text.
    """

    value: Any = None
    error: Exception | None = None
    costs: dict[str, Cost] | None = None
    warnings: Sequence[str] = ()  # issued in a worker, to be repeated in the trainer

    def call(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Store the value or the error of a call, and add its costs."""
        try:
            with recording(self.costs):
                self.value = function(*arguments)
        except Exception as error:
            self.value, self.error = None, error


class Executor(ABC):
    @abstractmethod
    def start(self, tasks: Iterator[Any], post_process: PostProcess | None = None) -> None:
        """Replace the pending tasks with `tasks`."""

    @abstractmethod
    def next(self) -> tuple[Any, TaskOutcome]:
        """Return the next task with its outcome, or raise StopIteration. After any exception, call `start`."""

    @abstractmethod
    def stop(self) -> None:
        """Release processes and memory. Results stay valid."""


def run_task(work: Work, task: Any, pool: SlotPool | None, profile: bool) -> TaskOutcome:
    outcome = TaskOutcome(costs={} if profile else None)
    try:
        outcome.call(work, task, pool.allocate if pool else allocate_unshared)
    finally:
        if pool is not None:
            pool.end_batch()
    return outcome


def post_processed(task: Any, outcome: TaskOutcome, post_process: PostProcess | None) -> TaskOutcome:
    if post_process is not None and outcome.error is None:
        outcome.call(post_process, task, outcome.value)
    return outcome


class InlineExecutor(Executor):
    """Runs each task in this process, when its result is requested."""

    def __init__(self, work: Work, profile: bool = False) -> None:
        self._work, self._profile = work, profile
        self._tasks: Iterator[Any] = iter(())
        self._post_process: PostProcess | None = None
        self._pool: SlotPool | None = None

    def start(self, tasks: Iterator[Any], post_process: PostProcess | None = None) -> None:
        self._tasks, self._post_process = tasks, post_process
        # The memory is private here. Recycling it still pays, because each batch avoids the page faults of new memory.
        if self._pool is None and (memory := BatchMemory.if_possible(workers=0)):
            self._pool = SlotPool(memory, worker=0)
            weakref.finalize(self._pool, memory.retire).atexit = False  # at exit, the system frees it anyway

    def next(self) -> tuple[Any, TaskOutcome]:
        task = next(self._tasks)
        outcome = run_task(self._work, task, self._pool, self._profile)
        return task, post_processed(task, outcome, self._post_process)

    def stop(self) -> None:
        if self._pool is not None:
            self._pool.memory.retire()  # explicitly, because a traceback may keep the pool alive
        self._pool = None


def cores() -> int:
    """Return this rank's share of the cores that the process may use. It is 0 if there are more ranks than cores."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return count // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
