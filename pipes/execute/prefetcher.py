"""A thread that keeps a few results ready, so that the trainer's own thread only has to take one."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Generic, TypeVar

T = TypeVar("T")

AHEAD = 2  # results that are ready or in the making; on a GPU, each holds its memory there


class Prefetcher(Generic[T]):
    """Calls `receive` until that raises. The error comes in its turn, after the results before it."""

    def __init__(self, receive: Callable[[], T]) -> None:
        self._ready: SimpleQueue[T | BaseException] = SimpleQueue()
        self._room: SimpleQueue[bool] = SimpleQueue()
        for _ in range(AHEAD):
            self._room.put(True)
        self._thread = threading.Thread(target=self._run, args=(receive,), name="latentpipes-prefetch", daemon=True)
        self._thread.start()

    def _run(self, receive: Callable[[], T]) -> None:
        try:
            while self._room.get():
                self._ready.put(receive())
        except BaseException as error:
            self._ready.put(error)

    def take(self, timeout: float | None) -> T:
        """Raises `queue.Empty` after `timeout` seconds."""
        item = self._ready.get(timeout=timeout)
        if isinstance(item, BaseException):
            try:
                raise item
            finally:
                del item  # else it and its traceback keep each other, and with them the loader
        self._room.put(True)
        return item

    def join(self) -> None:
        """For when `receive` can no longer block."""
        self._room.put(False)
        if self._thread is not threading.current_thread():  # the garbage collector runs in any thread
            self._thread.join()
        while not self._ready.empty():
            self._ready.get()
