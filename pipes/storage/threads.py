"""Provides locks, and threads that start only when a call blocks, so that cached data pays nothing for them."""

import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")
R = TypeVar("R")

MAX_THREADS = 64  # per process

# One function for each `parallel_map` that this thread works for. Calling it adds a thread to that map.
_thread_starters: ContextVar[tuple[Callable[[], None], ...]] = ContextVar("latentpipes_threads", default=())


class _Process:
    """The locks of this process. They are recreated after a fork, where the threads that held them are gone."""

    def __init__(self) -> None:
        self.slots = threading.Semaphore(MAX_THREADS)
        self.guard = threading.Lock()
        self.locks: WeakValueDictionary[Hashable, threading.RLock] = WeakValueDictionary()


_process = _Process()
os.register_at_fork(after_in_child=lambda: _Process.__init__(_process))


def fork_safe_lock() -> threading.Lock:
    """Return a module-level lock that is held during a fork, so that a child never inherits a half-done update."""
    lock = threading.Lock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


def about_to_wait() -> None:
    """Announce that this thread will block, so that each enclosing `parallel_map` starts another item meanwhile."""
    for start_thread in _thread_starters.get():
        start_thread()


@contextmanager
def keyed_lock(key: Hashable) -> Iterator[None]:
    """Hold a reentrant lock that is specific to `key`."""
    with _process.guard:
        lock = _process.locks.setdefault(key, threading.RLock())
    if not lock.acquire(blocking=False):
        about_to_wait()
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def parallel_map(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Apply `function` to each item and return the results in order, or raise the first failing item's error.

    The caller works through the items itself and never waits for a free thread, so nesting cannot deadlock.
    """
    results: list[Any] = [None] * len(items)
    errors: dict[int, BaseException] = {}
    waiting = list(reversed(range(len(items))))
    threads: list[threading.Thread] = []
    slots = _process.slots

    def work() -> None:
        while True:
            try:
                index = waiting.pop()
            except IndexError:
                return
            try:
                results[index] = function(items[index])
            except BaseException as error:
                waiting.clear()
                errors[index] = error

    def assist() -> None:
        try:
            work()
        finally:
            slots.release()

    def start_thread() -> None:
        if waiting and slots.acquire(blocking=False):
            thread = threading.Thread(target=context.copy().run, args=(assist,), daemon=True)
            thread.start()
            threads.append(thread)

    token = _thread_starters.set((*_thread_starters.get(), start_thread))
    context = copy_context()
    try:
        work()
    finally:
        _thread_starters.reset(token)
    for error in list(errors.values()):
        if not isinstance(error, Exception):  # Ctrl-C does not wait for requests in flight
            raise error
    for thread in threads:  # a thread that starts late is appended before the thread that started it ends
        thread.join()
    context.run(_thread_starters.set, ())  # breaks a reference cycle that would keep the results alive
    if errors:
        raise errors[min(errors)]
    return results
