"""The executor with worker processes. This file alone relies on the inside of torchdata."""

import os
import pickle
import signal
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from multiprocessing.connection import wait
from multiprocessing.util import Finalize
from typing import Any

import torch
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.stateful_dataloader import _StatefulMultiProcessingDataLoaderIter

from ..errors import RecipeError, WorkerError
from .executor import Executor, Result, Work
from .packed_batch import PackedBatch
from .shared_memory import Memory
from .worker import BatchDataset

_SERVER_GONE = 255  # multiprocessing's exit code for the children of a fork server that has died


class Terminated(WorkerError):
    """By a SIGTERM that came before the worker could guard against it, or that ended its fork server."""


@dataclass
class WorkerOptions:
    """torch's, and the `seed` of the workers' global generators. They count when workers start."""

    count: int
    prefetch_factor: int | None = None
    timeout: float = 0
    context: Any = None
    init: Callable[[int], None] | None = None
    seed: int = 0


class _Feed:
    """torchdata's sampler, and the one record of what is in flight."""

    def __init__(self) -> None:
        self.waiting: Iterator[Any] = iter(())
        self.in_flight: deque[Any] = deque()

    def __iter__(self) -> "_Feed":
        return self

    def __next__(self) -> Any:
        self.in_flight.append(next(self.waiting))
        return self.in_flight[-1]


class ProcessExecutor(Executor):
    """Workers start when the first result is asked for, and go with `stop` or with this object."""

    def __init__(self, work: Work, options: WorkerOptions, profile: bool = False) -> None:
        self._work, self.options, self._profile = work, options, profile
        self._feed = _Feed()
        self._processes: WorkerProcesses | None = None
        self._memory: Memory | None = None
        self._kill: Callable[[], object] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessExecutor, (self._work, self.options, self._profile)

    def start(self, tasks: Iterator[Any]) -> None:
        self._feed.waiting = iter(())
        with suppress(Terminated):  # new workers start
            while self._processes is not None and self._feed.in_flight:
                self._receive()  # which frees its slots
        self._feed.waiting, self._feed.in_flight = tasks, deque()
        if self._processes is not None:
            with self._stopping_on_failure():
                self._processes.refill()

    def next(self) -> tuple[Any, Result]:
        try:
            return self._receive()
        except Terminated:  # the trainer is being preempted, and needs this batch to get to its checkpoint
            self._feed.waiting, self._feed.in_flight = chain(self._feed.in_flight, self._feed.waiting), deque()
            return self._receive()

    def stop(self) -> None:
        if self._kill is not None:
            self._kill()
        self._processes = self._memory = self._kill = None

    def _receive(self) -> tuple[Any, Result]:
        with self._stopping_on_failure():
            result: Result = next(self._launch() if self._processes is None else self._processes)
            if self._memory is not None and isinstance(result.value, PackedBatch):
                result.value = result.value.open(self._memory)
            return self._feed.in_flight.popleft(), result

    @contextmanager
    def _stopping_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:  # a dead worker, a timeout or an interrupt: what is in flight is unknown
            self.stop()
            raise

    def _launch(self) -> "WorkerProcesses":
        options, self._memory = self.options, Memory.if_possible(self.options.count)
        dataset = BatchDataset(self._work, self._memory, self._profile, options.init)
        loader = StatefulDataLoader.__new__(StatefulDataLoader)
        construct(
            loader,
            dataset,
            sampler=self._feed,
            collate_fn=_as_it_is,
            num_workers=options.count,
            prefetch_factor=options.prefetch_factor,
            persistent_workers=True,
            timeout=options.timeout,
            multiprocessing_context=options.context,
            worker_init_fn=dataset.start,
            generator=torch.Generator().manual_seed(options.seed),  # else it draws from the global one
        )
        self._processes = WorkerProcesses()
        # With a priority, it runs at exit before multiprocessing waits for its children.
        self._kill = Finalize(self, self._processes.kill, exitpriority=10)
        try:
            # torch draws the workers' seed on the default device, and forked workers would inherit that device.
            with nullcontext() if torch.empty(0).is_cpu else torch.device("cpu"):
                self._processes.launch(loader)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            if not any(text in str(error) for text in ("pickle", "local object")):
                raise
            raise RecipeError(
                f"the pipe cannot be sent to workers that are not forked: {error}. "
                "Define functions and stages at the top level of a module, not as lambdas."
            ) from None
        return self._processes


def construct(loader: Any, dataset: Any, **options: Any) -> None:
    """Run the constructor of `StatefulDataLoader`, whose last line calls a function that torch is retiring."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*set_vital")
        try:
            StatefulDataLoader.__init__(loader, dataset, batch_size=None, snapshot_every_n_steps=None, **options)
        except AttributeError as error:
            if "set_vital" not in str(error):
                raise


def _as_it_is(result: Any) -> Any:
    return result


class WorkerProcesses(_StatefulMultiProcessingDataLoaderIter):  # type: ignore[misc]
    """torchdata's iterator, but a failure shows only where a batch is awaited, and at once.

    torch raises from a SIGCHLD handler instead, which may be halfway through an optimizer step or a checkpoint,
    and which never hears of a fork server's children.
    """

    def __init__(self) -> None:
        """Apart from `launch`, so that the workers can be stopped when that fails."""
        self._workers: list[Any] = []
        self._index_queues: list[Any] = []
        self._worker_result_queue: Any = None
        self._worker_pids_set = False

    def launch(self, loader: Any) -> None:
        loader.check_worker_number_rationality()
        super().__init__(loader, None)

    def _reset(self, loader: Any, first_iter: bool = False, prime_prefetch: bool = True) -> None:
        if first_iter:
            self._unwatch()
            for queue in self._index_queues:
                queue.put = partial(_put_now, queue)
            self._reader = self._worker_result_queue._reader
            if os.name == "posix":  # a worker that dies halfway through a message would block a read for ever
                os.set_blocking(self._reader.fileno(), False)
                self._reader._recv = partial(self._reader._recv, read=self._read)
        super()._reset(loader, first_iter, prime_prefetch)

    def refill(self) -> None:
        """Start on the sampler's new tasks. Nothing is in flight, and workers have no state to reset."""
        for _ in range(self._prefetch_factor * self._num_workers):
            self._try_put_index()

    def __next__(self) -> Any:
        return self._next_data()  # torch's wrapper for its profiler costs more than a small batch's bookkeeping

    def _get_data(self) -> Any:
        self._deadline = time.monotonic() + self._timeout
        if os.name != "posix":
            self._await_bytes()
        return self._worker_result_queue.get()

    def _read(self, descriptor: int, size: int) -> bytes:
        while True:
            try:
                return os.read(descriptor, size)
            except BlockingIOError:
                pass  # the wait stands outside, so that its errors are not chained to this one
            self._await_bytes()

    def _await_bytes(self) -> None:
        while True:
            # A program that a stage started can keep a dead worker's sentinel open, so look each second as well.
            left = self._deadline - time.monotonic() if self._timeout else 1
            ready = wait([self._reader, *(worker.sentinel for worker in self._workers)], max(0, min(left, 1)))
            if ready == [self._reader]:
                return
            for number, worker in enumerate(self._workers):
                if worker.sentinel in ready:
                    worker.join(1)
                if worker.exitcode is not None:
                    raise _death(number, worker)
            if left <= 0:
                raise WorkerError(
                    f"the loader timed out: no batch came from its workers in {self._timeout} seconds. "
                    "Check the storage and your own stages, or raise timeout."
                )

    def kill(self) -> None:
        """Workers hold nothing that needs saving, and asking them to stop can wait on a lock that a dead one held."""
        self._unwatch()
        for worker in self._workers:
            worker.kill()
        for worker in self._workers:
            worker.join()
        for queue in self._index_queues:
            queue.put = None  # which refers to the queue
            queue._reader.close()
            queue._writer.close()
        if self._worker_result_queue is not None:
            self._worker_result_queue._reader.close()
            self._worker_result_queue._writer.close()
        self.__dict__.clear()  # a traceback may keep this object, which must not keep descriptors and semaphores

    def _shutdown_workers(self) -> None:
        """That is left to `kill`."""

    def _unwatch(self) -> None:
        if self._worker_pids_set:
            self._worker_pids_set = False
            torch._C._remove_worker_pids(id(self))


def _put_now(queue: Any, task: object) -> None:
    """Without the queue's thread, which would have to win the GIL from the trainer. Tasks are tiny and few."""
    queue._sem.acquire()
    queue._writer.send_bytes(pickle.dumps(task))


def _death(number: int, worker: Any) -> WorkerError:
    code = worker.exitcode
    how = f"exit code {code}" if code >= 0 else next((s.name for s in signal.Signals if s == -code), f"signal {-code}")
    advice = "Run with num_workers=0 to see the cause."
    if how == "SIGKILL":
        advice = "If memory ran out, lower num_workers or prefetch_factor."
    kind = Terminated if code in (-signal.SIGTERM, _SERVER_GONE) else WorkerError
    return kind(
        f"worker {number} (pid {worker.pid}) exited unexpectedly, with {how}. {advice} No batch is lost: "
        "state_dict() is right, and iterating again starts new workers."
    )
