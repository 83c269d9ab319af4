"""The iterator that a trainer gets: one pass, to the end of the epoch."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..errors import StateError
from ..execute.executor import Result, Task
from ..order.schedule import Cursor, Step
from ..plan.plan import Plan, World
from ..tensors.timing import recording

if TYPE_CHECKING:
    from .loader import Loader


@dataclass
class _Planned:
    task: Task
    step: Step
    after: Cursor


class Pass(Iterator[Any]):
    """It takes its position at the first batch, so `set_epoch` still counts after `iter(loader)`."""

    def __init__(self, loader: "Loader") -> None:
        self._loader, self._position = loader, loader._position
        self._position.rewind()
        self._position.restores += 1  # which voids older iterators
        self._restores = self._position.restores
        self._moves: int | None = None
        self._left = 0
        self._planned: deque[_Planned] = deque()
        self._ready: deque[tuple[_Planned, Result]] = deque()
        self._flowing = False

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        position = self._position
        if self._moves is not None and not self._left:
            raise StopIteration
        if position.restores != self._restores or self._moves not in (None, position.moves):
            raise StateError(
                "this iterator is void: the loader was restored, moved or iterated anew after it was made. "
                "Iterate over the loader again."
            )
        if self._moves is None:
            self._loader._announce()
            self._left = position.schedule().steps_left(position.cursor) if position.begin_pass() else 0
            self._moves = position.moves
            if not self._left:
                raise StopIteration
        try:
            return self._next()
        except BaseException:
            self._flowing = False  # asking again tries the same batch again
            position.hold()
            raise

    def _start(self) -> None:
        loader, cursor = self._loader, self._position.cursor
        self._world, self._device = self._position.world(), loader._delivery.device()
        self._planned, self._ready = deque(), deque()
        loader._workers.start(loader, _tasks(self._position.plan, self._world, cursor, self._planned))
        self._flowing = True

    def _next(self) -> Any:
        loader, stats = self._loader, self._loader.stats
        if not self._flowing:
            self._start()
        ahead = self._device is not None and self._device.type == "cuda"
        while len(self._ready) < min(1 + ahead, self._left) and not (self._ready and self._ready[-1][1].error):
            self._ready.append(self._fetch())
        planned, result = self._ready.popleft()
        if result.error is not None:
            raise result.error
        stats._note_bad(result.bad, loader.max_errors)
        with recording(result.costs):
            batch = loader._delivery.finish(result.batch, planned.task, self._device)
        stats._add_costs(result.costs or {})
        stats.steps += 1
        stats.samples += len(planned.task.positions)
        stats.padded += planned.step.pads(self._world.rank)
        stats.replaced += result.replaced
        if self._left == 1:
            stats.dropped += self._position.plan.samples - sum(planned.after.done)
            if loader.num_workers and not loader.persistent_workers:
                loader._workers.stop()
        self._left -= 1
        self._position.advance(planned.after, last=not self._left)
        return batch

    def _fetch(self) -> tuple[_Planned, Result]:
        """An error waits in the result until its batch is due."""
        result = self._loader._workers.next()
        planned = self._planned.popleft()
        try:
            if result.error is None:
                with recording(result.costs):
                    result.batch = self._loader._delivery.begin(result.batch, planned.task, self._device)
        except Exception as error:
            result.error = error
        return planned, result


def _tasks(plan: Plan, world: World, cursor: Cursor, planned: deque[_Planned]) -> Iterator[Task]:
    epoch = plan.epoch_of(cursor.epoch)
    for step, after in plan.schedule(world.size).walk(cursor, epoch):
        planned.append(_Planned(Task(epoch, step.bucket, step.share(*world)), step, after))
        yield planned[-1].task
