"""The trainer's side of the workers: starting, reusing and stopping them."""

import pickle
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import chain
from multiprocessing.util import Finalize
from typing import Any

import torch

from ..errors import RecipeError
from ..execute.executor import Job, Result, Task
from ..execute.packed_batch import PackedBatch
from ..execute.processes import Crew, Terminated
from ..execute.shared_memory import Memory
from ..order.hashing import key_of


class Feed:
    """The private sampler. It can be cut short, so that an abandoned pass ends after what is in flight."""

    def __init__(self) -> None:
        self.tasks: Iterator[Task] = iter(())
        self.in_flight: deque[Task] = deque()

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> Task:
        self.in_flight.append(next(self.tasks))
        return self.in_flight[-1]


class Workers:
    def __init__(self, job: Job, count: int) -> None:
        self.job, self.count = job, count
        self.feed = Feed()
        self._iterator: Any = None
        self._stop: Finalize[None] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Workers, (self.job, self.count)

    def start(self, loader: Any, tasks: Iterator[Task]) -> None:
        self._loader = weakref.ref(loader)  # so that the workers go as soon as it does
        if not loader.persistent_workers and self.count:
            self.stop()
        self.feed.tasks = iter(())
        while self.feed.in_flight and self.count and self._iterator is not None:
            try:
                self._receive()  # which frees its slots
            except (Terminated, StopIteration):  # new ones start
                break
        self.feed.tasks, self.feed.in_flight = tasks, deque()
        self._begun = False

    def next(self) -> Result:
        try:
            return self._next()
        except Terminated:  # the trainer is being preempted, and needs this batch to get to its checkpoint
            self.feed.tasks, self.feed.in_flight = chain(self.feed.in_flight, self.feed.tasks), deque()
            return self._next()

    def _next(self) -> Result:
        if not self._begun or self._iterator is None:
            # torch draws the workers' seed on the default device, and forked workers would inherit that device.
            with nullcontext() if torch.empty(0).is_cpu else torch.device("cpu"):
                self._guarded(self._begin)
        return self._receive()

    def _begin(self) -> None:
        loader: Any = self._loader()
        if self._iterator is not None:
            if self.count:
                self._iterator.refill()
        elif self.count:
            self.job.use(Memory.if_possible(self.count))
            # It seeds the workers' global generators, which must not repeat on another rank or after a resume.
            loader.generator.manual_seed(key_of(loader.seed, loader.rank, loader.epoch, loader.step))
            self._iterator = Crew()
            # With a priority, it runs at exit before multiprocessing waits for its children.
            self._stop = Finalize(self, self._iterator.kill, exitpriority=10)
            _launch(self._iterator, loader)
        else:
            self.job.use(Memory.if_possible(0))
            self._iterator = loader._get_iterator()
        self._begun = True

    def _receive(self) -> Result:
        result: Result = self._guarded(self._iterator.__next__)
        self.feed.in_flight.popleft()
        if isinstance(result.batch, PackedBatch):
            assert self.job.memory is not None
            result.batch = result.batch.open(self.job.memory)
        return result

    def _guarded(self, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except BaseException:  # a dead worker, a timeout or an interrupt: what is in flight is unknown
            self.stop()
            raise

    def stop(self) -> None:
        if self._stop is not None:
            self._stop()
        self._iterator = self._stop = None
        self.job.use(None)


def _launch(crew: Crew, loader: Any) -> None:
    try:
        crew.launch(loader)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        if not any(text in str(error) for text in ("pickle", "local object")):
            raise
        raise RecipeError(
            f"the pipe cannot be sent to workers that are not forked: {error}. "
            "Define functions and stages at the top level of a module, not as lambdas."
        ) from None
