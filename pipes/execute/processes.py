"""One set of worker processes. This file alone relies on the inside of torchdata's iterators."""

import os
import pickle
import signal
import time
from functools import partial
from multiprocessing.connection import wait
from typing import Any

import torch
from torchdata.stateful_dataloader.stateful_dataloader import _StatefulMultiProcessingDataLoaderIter

from ..errors import WorkerError

_SERVER_GONE = 255  # multiprocessing's exit code for the children of a fork server that has died


class Terminated(WorkerError):
    """By a SIGTERM that came before the worker could guard against it, or that ended its fork server."""


class Crew(_StatefulMultiProcessingDataLoaderIter):  # type: ignore[misc]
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
            vars(queue).pop("put", None)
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
