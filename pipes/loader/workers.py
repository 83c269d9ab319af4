"""The trainer's side of torchdata's workers. This file alone relies on the inside of its iterators."""

import pickle
from collections.abc import Callable, Iterator
from multiprocessing.util import Finalize
from typing import Any

import torch

from ..errors import RecipeError
from .job import Job, Result, Task
from .parcel import Parcel
from .pool import Memory


class Feed:
    """The private sampler. It can be cut short, so that an abandoned pass ends after what is in flight."""

    def __init__(self) -> None:
        self.tasks: Iterator[Task] = iter(())

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> Task:
        return next(self.tasks)


class Workers:
    def __init__(self, job: Job, count: int) -> None:
        self.job, self.count = job, count
        self.feed = Feed()
        self._iterator: Any = None
        self._stop: Finalize[None] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Workers, (self.job, self.count)

    def start(self, loader: Any, tasks: Iterator[Task]) -> None:
        self._drain()
        self.feed.tasks = tasks
        try:
            if self._iterator is not None:
                self._iterator._reset(loader)
                return
            self.job.use(Memory.if_possible(self.count))
            self._iterator = _pickling(loader._get_iterator)
        except BaseException:
            self.stop()
            raise
        if self.count:  # with a priority, it runs at exit before multiprocessing waits for its children
            self._stop = Finalize(self, _kill, (self._iterator,), exitpriority=10)

    def next(self) -> Result:
        try:
            result: Result = next(self._iterator)
        except StopIteration:
            raise
        except BaseException:  # a dead worker, a timeout or an interrupt: what is in flight is unknown
            self.stop()
            raise
        if isinstance(result.batch, Parcel):
            assert self.job.memory is not None
            result.batch = result.batch.open(self.job.memory)
        return result

    def _drain(self) -> None:
        """Take what is in flight, which frees its slots."""
        self.feed.tasks = iter(())
        if self._iterator is None or not self.count:
            return
        if not self._iterator._persistent_workers or not all(w.is_alive() for w in self._iterator._workers):
            self.stop()
            return
        try:
            while True:
                self.next()
        except (StopIteration, RuntimeError):  # after a failure `next` has stopped them, and new ones start
            return

    def stop(self) -> None:
        if self._stop is not None:
            self._stop()
        self._iterator = self._stop = None
        self.job.use(None)


def _pickling(start: Callable[[], Any]) -> Any:
    try:
        return start()
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        if not any(text in str(error) for text in ("pickle", "local object")):
            raise
        raise RecipeError(
            f"the pipe cannot be sent to workers that are not forked: {error}. "
            "Define functions and stages at the top level of a module, not as lambdas."
        ) from None


def _kill(iterator: Any) -> None:
    """Workers hold nothing that needs saving, and asking them to stop can wait on a lock that a dead one held."""
    iterator._shutdown = True
    if iterator._worker_pids_set:
        iterator._worker_pids_set = False
        torch._C._remove_worker_pids(id(iterator))
    for worker in iterator._workers:
        worker.kill()
    for worker in iterator._workers:
        worker.join()
    for queue in (*iterator._index_queues, iterator._worker_result_queue):
        queue.cancel_join_thread()
        queue.close()
