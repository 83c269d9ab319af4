"""Threads that start only when there is a wait to overlap, so that cached data pays nothing for them."""

import contextvars
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")
R = TypeVar("R")

MAX_THREADS = 64  # a process

_recruiters: contextvars.ContextVar[tuple[Callable[[], None], ...]] = contextvars.ContextVar(
    "latentpipes_recruiters", default=()
)


class _Process:
    """Replaced after a fork, where the threads that hold these no longer exist."""

    def __init__(self) -> None:
        self.slots = threading.Semaphore(MAX_THREADS)
        self.guard = threading.Lock()
        self.locks: WeakValueDictionary[Hashable, threading.RLock] = WeakValueDictionary()


_process = _Process()
os.register_at_fork(after_in_child=lambda: _Process.__init__(_process))


def about_to_wait() -> None:
    """Let every `parallel_map` that this thread works for start on another item meanwhile."""
    for recruit in _recruiters.get():
        recruit()


@contextmanager
def keyed_lock(key: Hashable) -> Iterator[None]:
    """One thread at a time for each `key`."""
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
    """`function` of each item, in order, or the error of the first that fails.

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

    def recruit() -> None:
        if waiting and slots.acquire(blocking=False):
            thread = threading.Thread(target=context.copy().run, args=(assist,), daemon=True)
            thread.start()
            threads.append(thread)

    token = _recruiters.set((*_recruiters.get(), recruit))
    context = contextvars.copy_context()
    try:
        work()
    finally:
        _recruiters.reset(token)
    for error in list(errors.values()):
        if not isinstance(error, Exception):  # Ctrl-C does not wait for requests in flight
            raise error
    for thread in threads:  # one that is recruited late is listed before its recruiter ends
        thread.join()
    context.run(_recruiters.set, ())  # else it and `recruit` hold each other, and so the results
    if errors:
        raise errors[min(errors)]
    return results
