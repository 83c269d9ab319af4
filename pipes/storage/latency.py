"""Detects cheaply that a file system call is about to block, or has blocked."""

import resource
import time
from collections.abc import Callable
from typing import TypeVar

from .threads import about_to_wait

T = TypeVar("T")

QUICK = 50e-6  # seconds; no server answers this fast
SLOW = 150e-6  # seconds; the kernel's caches never need this long
_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


class Latency:
    """A timer for one kind of call. After two slow calls it expects blocking, until a quick one proves otherwise."""

    def __init__(self) -> None:
        self._slow_calls = 0

    def timed(self, call: Callable[[str], T], path: str) -> T:
        if self._slow_calls > 1:
            about_to_wait()
        start = time.perf_counter()
        result = call(path)
        seconds = time.perf_counter() - start
        self._slow_calls = 0 if seconds < QUICK else self._slow_calls + (seconds > SLOW)
        return result


def watch_for_waits() -> Callable[[], bool]:
    """Return a function that tells, after each read, whether this thread slept rather than copied or was preempted."""
    clock = time.perf_counter
    sleeps, last = resource.getrusage(_THREAD).ru_nvcsw, clock()

    def has_waited() -> bool:
        nonlocal last
        before, last = last, clock()
        return last - before > SLOW and resource.getrusage(_THREAD).ru_nvcsw > sleeps

    return has_waited
