"""Telling, at next to no cost, that a call to the file system will wait or has waited."""

import resource
import time
from collections.abc import Callable
from typing import TypeVar

from .threads import about_to_wait

T = TypeVar("T")

QUICK, SLOW = 50e-6, 150e-6  # seconds: no server answers within the first, and the kernel's caches need not the second
_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


class Latency:
    """Of one kind of call. After two slow ones it expects a wait, until one is quick: that one cannot be chance."""

    def __init__(self) -> None:
        self._slow = 0

    def timed(self, call: Callable[[str], T], path: str) -> T:
        if self._slow > 1:
            about_to_wait()
        start = time.perf_counter()
        result = call(path)
        seconds = time.perf_counter() - start
        self._slow = 0 if seconds < QUICK else self._slow + (seconds > SLOW)
        return result


def watch_for_waits() -> Callable[[], bool]:
    """A function to call after each read: has this thread slept, as opposed to copying or losing its core?"""
    clock = time.perf_counter
    sleeps, last = resource.getrusage(_THREAD).ru_nvcsw, clock()

    def has_waited() -> bool:
        nonlocal last
        before, last = last, clock()
        return last - before > SLOW and resource.getrusage(_THREAD).ru_nvcsw > sleeps

    return has_waited
