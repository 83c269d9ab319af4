"""Handles what a process gets from its launcher: its rank, and the signal to stop."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ...errors import RecipeError
from ...loader.ranks import Ranks, World


def find_world(rank: int | None, size: int | None) -> World:
    """Find the rank as a Loader does, but number the ranks of all tasks of a Slurm array together."""
    world = Ranks(rank, size, None)()
    if rank is not None or size is not None or "SLURM_ARRAY_TASK_COUNT" not in os.environ:
        return world
    count, task, first, last, step = (
        int(os.environ.get(f"SLURM_ARRAY_TASK_{name}", 1)) for name in ("COUNT", "ID", "MIN", "MAX", "STEP")
    )
    if last - first != (count - 1) * step:
        raise RecipeError("the tasks of this Slurm array are not evenly numbered. Give rank and world_size.")
    return World((task - first) // max(step, 1) * world.size + world.rank, count * world.size)


class Terminated(BaseException):
    """Interrupts the work on SIGTERM. It is not an Exception, so an encoder's `except Exception` cannot catch it."""


class Termination:
    """Defers SIGTERM to the end of its block. Inside the block, the signal only aborts `interruptible` work."""

    def __init__(self) -> None:
        self.requested = self._armed = False
        is_main_thread = threading.current_thread() is threading.main_thread()
        self._previous = signal.getsignal(signal.SIGTERM) if is_main_thread else None

    def __enter__(self) -> "Termination":
        if self._previous not in (None, signal.SIG_IGN):
            signal.signal(signal.SIGTERM, self._handle)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if self._previous not in (None, signal.SIG_IGN):
            signal.signal(signal.SIGTERM, self._previous)
        if self.requested and kind is None:
            signal.raise_signal(signal.SIGTERM)
            if self._previous == signal.SIG_DFL:  # PID 1 in a container survives the default action
                raise SystemExit(128 + signal.SIGTERM)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        try:
            self._armed = True
            yield
        except Terminated:
            pass
        finally:
            self._armed = False

    def _handle(self, *_: object) -> None:
        self.requested, armed, self._armed = True, self._armed, False
        if armed:
            raise Terminated
