"""Keeps a few results ready on a thread, so that the trainer's thread only has to take one."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Generic, TypeVar

T = TypeVar("T")

AHEAD = 2  # results that are ready or in progress; each of them may hold GPU memory


class Prefetcher(Generic[T]):
    """Calls `receive` until that raises. `take` raises that error after it has returned the earlier results."""

    def __init__(self, receive: Callable[[], T]) -> None:
        self._ready: SimpleQueue[T | BaseException] = SimpleQueue()
        self._permits: SimpleQueue[bool] = SimpleQueue()
        for _ in range(AHEAD):
            self._permits.put(True)
        self._thread = threading.Thread(target=self._run, args=(receive,), name="latentpipes-prefetch", daemon=True)
        self._thread.start()

    def _run(self, receive: Callable[[], T]) -> None:
        try:
            while self._permits.get():
                self._ready.put(receive())
        except BaseException as error:
            self._ready.put(error)

    def take(self, timeout: float | None) -> T:
        """Return the next result, or raise `queue.Empty` after `timeout` seconds."""
        item = self._ready.get(timeout=timeout)
        if isinstance(item, BaseException):
            try:
                raise item
            finally:
                del item  # break the cycle with its traceback, which would keep the loader alive
        self._permits.put(True)
        return item

    def join(self) -> None:
        """Stop the thread. Call this only once `receive` can no longer block."""
        self._permits.put(False)
        if self._thread is not threading.current_thread():  # the garbage collector runs in any thread
            self._thread.join()
        while not self._ready.empty():
            self._ready.get()
