"""Records the time and bytes of each stage. Deferred work counts for the stage that requested it."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass

from ..storage.counters import IO_COUNTERS


@dataclass
class Cost:
    seconds: float = 0.0
    bytes: int = 0


class _Recorder:
    def __init__(self, costs: dict[str, Cost]) -> None:
        self.costs = costs
        self.stack: list[str] = []
        self.last_reading = 0.0, 0

    @contextmanager
    def section(self, name: str) -> Iterator[None]:
        self._charge()
        self.stack.append(name)
        try:
            yield
        finally:
            self._charge()
            self.stack.pop()

    def _charge(self) -> None:
        now = time.perf_counter(), IO_COUNTERS.read + IO_COUNTERS.fetched
        if self.stack:
            cost = self.costs.setdefault(self.stack[-1], Cost())
            cost.seconds += now[0] - self.last_reading[0]
            cost.bytes += now[1] - self.last_reading[1]
        self.last_reading = now


_recorder: ContextVar[_Recorder | None] = ContextVar("latentpipes_recorder", default=None)
_IDLE = nullcontext()


def timed(name: str | None) -> AbstractContextManager[None]:
    """Charge the block to `name`, excluding any timed blocks inside it."""
    recorder = _recorder.get()
    return _IDLE if recorder is None or name is None else recorder.section(name)


@contextmanager
def recording(costs: dict[str, Cost] | None) -> Iterator[None]:
    """Add what is `timed` inside the block to `costs`, unless that is None."""
    token = _recorder.set(None if costs is None else _Recorder(costs))
    try:
        yield
    finally:
        _recorder.reset(token)
