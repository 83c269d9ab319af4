"""Runs tasks in torchdata's worker processes. This is the only file that uses torchdata's internals."""

import errno
import gc
import math
import multiprocessing
import os
import pickle
import queue
import signal
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from multiprocessing.connection import wait
from multiprocessing.util import Finalize
from typing import Any

import torch
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.stateful_dataloader import _StatefulMultiProcessingDataLoaderIter

from ..errors import RecipeError, WorkerError, warn
from .executor import Executor, PostProcess, TaskOutcome, Work, post_processed
from .notebooks import require_importable
from .prefetcher import Prefetcher
from .serialized_batch import SerializedBatch
from .shared_memory import BatchMemory
from .worker import BatchDataset

_EXHAUSTED = {errno.EMFILE: "-n", errno.ENFILE: "-n", errno.EAGAIN: "-u", errno.ENOMEM: "-v"}
_SERVER_GONE = 255  # multiprocessing's exit code for the children of a fork server that has died


class WorkerTerminated(WorkerError):
    """A SIGTERM killed a worker before it had installed its handler, or killed its fork server."""


@dataclass
class WorkerOptions:
    """Holds DataLoader's options and the `seed` of the workers' global generators. They apply when workers start."""

    count: int
    prefetch_factor: int | None = None
    timeout: float = 0
    context: Any = None
    init: Callable[[int], None] | None = None
    seed: int = 0


class _TaskSampler:
    """Gives tasks to torchdata's workers, and is the only record of which tasks are in flight."""

    def __init__(self) -> None:
        self.waiting: Iterator[Any] = iter(())
        self.in_flight: deque[Any] = deque()

    def __iter__(self) -> "_TaskSampler":
        return self

    def __next__(self) -> Any:
        self.in_flight.append(next(self.waiting))
        return self.in_flight[-1]


class ProcessExecutor(Executor):
    """Starts workers when the first result is requested, and ends them on `stop` or when it is collected."""

    def __init__(self, work: Work, options: WorkerOptions, profile: bool = False) -> None:
        self._work, self.options, self._profile = work, options, profile
        self._sampler = _TaskSampler()
        self._post_process: PostProcess | None = None
        self._processes: WorkerProcesses | None = None
        self._kill: Callable[[], object] | None = None
        self._emitted_warnings: set[str] = set()

    def start(self, tasks: Iterator[Any], post_process: PostProcess | None = None) -> None:
        self._sampler.waiting = iter(())
        if self._processes is not None and self._processes.trainer != os.getpid():  # this is a forked copy
            self.stop()
        with suppress(WorkerTerminated):  # new workers will be started
            while self._processes is not None and self._take() is not None:  # discard results to free their slots
                pass
        self._sampler.waiting, self._sampler.in_flight, self._post_process = tasks, deque(), post_process
        if self._processes is not None:
            with self._stopping_on_failure():
                self._processes.refill()
                self._processes.receive(self._sampler, post_process)

    def next(self) -> tuple[Any, TaskOutcome]:
        try:
            taken = self._take()
        except WorkerTerminated:  # the trainer is being preempted, and needs this batch to get to its checkpoint
            self._sampler.waiting = chain(self._sampler.in_flight, self._sampler.waiting)
            self._sampler.in_flight = deque()
            taken = self._take()
        assert taken is not None, "there is no task left"
        for message in taken[1].warnings:
            if message not in self._emitted_warnings:
                self._emitted_warnings.add(message)
                warn(message)
        return taken

    def stop(self) -> None:
        if self._kill is not None:
            self._kill()
        self._processes = self._kill = None

    def _take(self) -> tuple[Any, TaskOutcome] | None:
        """Return the next task with its outcome, or None after the last task."""
        with self._stopping_on_failure():
            return (self._launch() if self._processes is None else self._processes).take(self.options.timeout)

    @contextmanager
    def _stopping_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # a dead worker, a timeout or an interrupt: what is in flight is unknown
            self.stop()
            if isinstance(error, OSError) and error.errno in _EXHAUSTED:
                raise WorkerError(
                    f"the loader's {self.options.count} workers cannot run: {error.strerror}. Lower num_workers, or "
                    f"raise the limit (`ulimit {_EXHAUSTED[error.errno]}`). No batch is lost."
                ) from None
            raise

    def _launch(self) -> "WorkerProcesses":
        options, memory = self.options, BatchMemory.if_possible(self.options.count)
        dataset = BatchDataset(self._work, memory, self._profile, options.init)
        loader = StatefulDataLoader.__new__(StatefulDataLoader)
        construct(
            loader,
            dataset,
            sampler=self._sampler,
            collate_fn=_identity,
            num_workers=options.count,
            prefetch_factor=options.prefetch_factor,
            persistent_workers=True,
            timeout=options.timeout,
            multiprocessing_context=options.context,
            worker_init_fn=dataset.start,
            generator=torch.Generator().manual_seed(options.seed),  # or torch would use the global one
        )
        start_method = (loader.multiprocessing_context or multiprocessing).get_start_method()
        require_importable({"the pipe": self._work, "worker_init_fn": options.init}, start_method)
        self._processes = WorkerProcesses(memory)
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
        self._processes.receive(self._sampler, self._post_process)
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


def _identity(value: Any) -> Any:
    return value


class WorkerProcesses(_StatefulMultiProcessingDataLoaderIter):  # type: ignore[misc]
    """Extends torchdata's iterator so that a worker's death raises promptly, and only where a batch is awaited.

    torch raises from a SIGCHLD handler instead, which may interrupt an optimizer step or a checkpoint, and which
    is never called for the children of a fork server.
    """

    def __init__(self, memory: BatchMemory | None) -> None:
        """This is separate from `launch`, so that the workers can be killed if that fails."""
        self.trainer, self.memory = os.getpid(), memory
        self._workers: list[Any] = []
        self._index_queues: list[Any] = []
        self._worker_result_queue: Any = None
        self._prefetcher: Prefetcher[tuple[Any, TaskOutcome]] | None = None

    def launch(self, loader: Any) -> None:
        loader.check_worker_number_rationality()
        self._deadline = time.monotonic() + (loader.timeout or math.inf)
        try:
            with ExitStack() as starting:
                self._starting = starting
                self._starting.enter_context(_interrupts_deferred(loader.multiprocessing_context or multiprocessing))
                # A forked worker must not collect the trainer's garbage: freeing a video decoder, for example, would
                # wait forever for threads that the worker does not have. It freezes that garbage once it has started.
                if gc.isenabled():
                    gc.disable()
                    self._starting.callback(gc.enable)
                super().__init__(loader, None)
        except RuntimeError as error:
            reported_by_torch = str(error).startswith("DataLoader worker (pid")
            if reported_by_torch and not isinstance(error, WorkerError):
                self._unwatch()
                self._check_alive()
            raise
        self._deadline = math.inf  # from here on, only the time that the trainer waits counts

    def _reset(self, loader: Any, first_iter: bool = False, prime_prefetch: bool = True) -> None:
        self._unwatch()
        self._starting.close()
        for tasks in self._index_queues:
            tasks.put = partial(_put_now, tasks)
        self._reader = self._worker_result_queue._reader
        os.set_blocking(self._reader.fileno(), False)  # a worker that dies halfway through a message must not block us
        self._reader._recv = partial(self._reader._recv, read=self._read)
        super()._reset(loader, first_iter, prime_prefetch)

    def refill(self) -> None:
        """Start on the sampler's new tasks. Nothing is in flight, and workers have no state to reset."""
        for _ in range(self._prefetch_factor * self._num_workers):
            self._try_put_index()

    def receive(self, sampler: _TaskSampler, post_process: PostProcess | None) -> None:
        """Start a thread that receives results until nothing is in flight."""

        def receive_one() -> tuple[Any, TaskOutcome]:
            # `__next__` adds a profiler range, which costs more than a small batch.
            result: TaskOutcome = self._next_data()
            if self.memory is not None and isinstance(result.value, SerializedBatch):
                result.value = result.value.open(self.memory)
            task = sampler.in_flight.popleft()
            return task, post_processed(task, result, post_process)

        self._prefetcher = Prefetcher(receive_one)

    def take(self, timeout: float) -> tuple[Any, TaskOutcome] | None:
        try:
            return None if self._prefetcher is None else self._prefetcher.take(timeout or None)
        except StopIteration:
            self._prefetcher = None
            return None
        except queue.Empty:
            raise _timed_out(timeout) from None

    def _get_data(self) -> Any:
        return self._worker_result_queue.get()

    def _read(self, descriptor: int, size: int) -> bytes:
        while True:
            try:
                return os.read(descriptor, size)
            except BlockingIOError:
                pass  # wait outside this block, so that its errors are not chained to this one
            self._await_bytes()

    def _await_bytes(self) -> None:
        while True:
            # A program that a stage started can keep a dead worker's sentinel open, so also poll every second.
            left = self._deadline - time.monotonic()
            ready = wait([self._reader, *(worker.sentinel for worker in self._workers)], max(0, min(left, 1)))
            if ready == [self._reader]:
                return
            for worker in self._workers:
                if worker.sentinel in ready:
                    worker.join(1)
            self._check_alive()
            if left <= 0:
                raise _timed_out(self._timeout)

    def _check_alive(self) -> None:
        for number, worker in enumerate(self._workers):
            if worker.exitcode is not None:
                raise _exit_error(number, worker) from None

    def kill(self) -> None:
        """Kill the workers. They hold no state, and asking them to stop could wait on a lock that a dead one held."""
        self._unwatch()
        for worker in self._workers:
            worker.kill()
        if self._prefetcher is not None:
            self._prefetcher.join()
        for worker in self._workers:
            worker.join()
        for channel in [*self._index_queues, *filter(None, [self._worker_result_queue])]:
            channel.put = None  # break the reference cycle with the queue
            channel._reader.close()
            channel._writer.close()
        if self.memory is not None:
            self.memory.retire()
        self.__dict__.clear()  # a traceback may keep this object, which must not keep descriptors and semaphores

    def _shutdown_workers(self) -> None:
        """Do nothing, because `kill` stops the workers."""

    def _unwatch(self) -> None:
        with suppress(ValueError):  # it is not watched
            torch._C._remove_worker_pids(id(self))


@contextmanager
def _interrupts_deferred(context: Any) -> Iterator[None]:
    """Defer Ctrl-C to the end of the block. Python's fork handlers would swallow it, and it would kill workers."""
    caught: list[int] = []
    with ExitStack() as restore:
        restore.callback(lambda: signal.raise_signal(signal.SIGINT) if caught else None)
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGINT) is not None:
            previous = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
            restore.callback(signal.signal, signal.SIGINT, previous)
        if context.get_start_method() != "forkserver":  # the server's other children would inherit the mask
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            restore.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        yield


def _timed_out(seconds: float) -> WorkerError:
    return WorkerError(
        f"the loader timed out: no batch came from its workers in {seconds} seconds. "
        "Check the storage and your custom stages, or raise timeout."
    )


def _put_now(tasks: Any, task: object) -> None:
    """Send a task directly, because the queue's thread would wait for the GIL. Tasks are too small to block."""
    tasks._sem.acquire()
    tasks._writer.send_bytes(pickle.dumps(task))


def _exit_error(number: int, worker: Any) -> WorkerError:
    code = worker.exitcode
    cause = f"exit code {code}"
    if code < 0:
        cause = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    advice = "Run with num_workers=0 to see the cause."
    if cause == "SIGKILL":
        advice = "If memory ran out, lower num_workers or prefetch_factor."
    kind = WorkerTerminated if code in (-signal.SIGTERM, _SERVER_GONE) else WorkerError
    return kind(
        f"worker {number} (pid {worker.pid}) exited unexpectedly, with {cause}. {advice} No batch is lost: "
        "state_dict() is still valid, and iterating again starts new workers."
    )
