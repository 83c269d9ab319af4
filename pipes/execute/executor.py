"""Where work runs. An executor takes tasks and gives their results in order."""

import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..tensors.timing import Cost, recording
from .shared_memory import Allocate, Memory, Pool, allocate_unshared

Work = Callable[[Any, Allocate], Any]  # of a task, and of where its tensors should lie


@dataclass
class Result:
    """An error is a value here: it waits until its task is due, and torchdata would rebuild a raised one from text."""

    value: Any = None
    error: Exception | None = None
    costs: dict[str, Cost] | None = None
    warnings: Sequence[str] = ()  # a worker's, for the trainer to give


PostProcess = Callable[
    [Any, Any], Any
]  # of a task and its value: what to do with that in this process, as early as can be


class Executor(ABC):
    @abstractmethod
    def start(self, tasks: Iterator[Any], then: PostProcess | None = None) -> None:
        """Go on with these tasks, and forget the earlier ones."""

    @abstractmethod
    def next(self) -> tuple[Any, Result]:
        """The next task with its result. After it has raised, call `start`."""

    @abstractmethod
    def stop(self) -> None:
        """Give back processes and memory. Results stay valid."""


def attempt(work: Work, task: Any, pool: Pool | None, profile: bool) -> Result:
    result = Result(costs={} if profile else None)
    try:
        with recording(result.costs):
            result.value = work(task, pool.allocate if pool else allocate_unshared)
    except Exception as error:
        result.error = error
    finally:
        if pool is not None:
            pool.leases.clear()
    return result


def followed(task: Any, result: Result, then: PostProcess | None) -> Result:
    if then is not None and result.error is None:
        try:
            with recording(result.costs):
                result.value = then(task, result.value)
        except Exception as error:
            result.value, result.error = None, error
    return result


class InlineExecutor(Executor):
    """Does each task in this process, when its result is asked for."""

    def __init__(self, work: Work, profile: bool = False) -> None:
        self._work, self._profile = work, profile
        self._tasks: Iterator[Any] = iter(())
        self._then: PostProcess | None = None
        self._pool: Pool | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return InlineExecutor, (self._work, self._profile)

    def start(self, tasks: Iterator[Any], then: PostProcess | None = None) -> None:
        self._tasks, self._then = tasks, then
        if self._pool is None and (memory := Memory.if_possible(0)):
            self._pool = Pool(memory, 0)
            weakref.finalize(self._pool, memory.retire).atexit = False

    def next(self) -> tuple[Any, Result]:
        task = next(self._tasks)
        return task, followed(task, attempt(self._work, task, self._pool, self._profile), self._then)

    def stop(self) -> None:
        if self._pool is not None:
            self._pool.memory.retire()  # now, though a traceback may keep the pool
        self._pool = None


def cores() -> int:
    """This rank's share of those that the process may use."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return count // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
