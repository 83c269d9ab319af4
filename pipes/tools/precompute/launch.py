"""What a launcher tells a process: which rank it is, and when to stop."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ...errors import RecipeError
from ...loader.ranks import Ranks, World


def find_world(rank: int | None, size: int | None) -> World:
    """As a Loader finds it; the ranks of all tasks of a Slurm array count together."""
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
    """Not an Exception, so that an encoder's `except Exception` lets it pass."""


class Termination:
    """Inside its block SIGTERM waits, and breaks off only `interruptible` work. Afterwards it has its usual effect."""

    def __init__(self) -> None:
        self.asked = self._armed = False
        is_ours = threading.current_thread() is threading.main_thread()
        self._usual = signal.getsignal(signal.SIGTERM) if is_ours else None

    def __enter__(self) -> "Termination":
        if self._usual not in (None, signal.SIG_IGN):
            signal.signal(signal.SIGTERM, self._handle)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if self._usual not in (None, signal.SIG_IGN):
            signal.signal(signal.SIGTERM, self._usual)
        if self.asked and kind is None:
            signal.raise_signal(signal.SIGTERM)
            if self._usual == signal.SIG_DFL:  # which the first process of a container survives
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
        self.asked, armed, self._armed = True, self._armed, False
        if armed:
            raise Terminated
