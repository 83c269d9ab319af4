"""Tracks where a loader is in its run. Every change of that position is made here."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Literal

from ..errors import RecipeError, StateError
from ..execute.runner import Task
from ..order.order import Order
from ..order.schedule import Cursor, Schedule
from ..plan import Plan
from ..stored.state import State
from .ranks import World

# What the next pass does:
# - "continue": it starts at the cursor.
# - "restored_at_edge": the same, but it becomes "empty" if `set_epoch` names the epoch that had just ended.
# - "empty": it yields nothing, so that the trainer's count of epochs catches up.
# - a cursor: it restarts there, because a pass with a fixed order was interrupted.
NextPass = Literal["continue", "restored_at_edge", "empty"] | Cursor


@dataclass
class IteratorToken:
    """Identifies the one iterator that may move the position."""

    begun: bool = False


@dataclass
class Segment:
    """The rest of an epoch, from the step at which its data changed."""

    name: str  # in the ledger
    epoch: int
    step: int
    plan: Plan
    order: Order
    _schedules: dict[int, Schedule] = field(default_factory=dict, init=False)

    @property
    def start(self) -> Cursor:
        return Cursor(self.epoch, self.step, (0,) * len(self.order.buckets), self.order.segment)

    def schedule(self, world_size: int) -> Schedule:
        if world_size not in self._schedules:
            self._schedules[world_size] = self.plan.schedule_of(self.order, world_size)
        return self._schedules[world_size]


class Position:
    """A loader's state, and the rules for how passes, `set_epoch`, `seek` and restores move it."""

    def __init__(self, plan: Plan, world: Callable[[], World]) -> None:
        self.plan, self.world = plan, world
        self.segment: Segment | None = None  # applies to the cursors whose `segment` is not 0
        self.state = State(Cursor(0, 0, (0,) * len(plan.sizes)), None)
        self.token: IteratorToken | None = None
        self._restored: State | None = None  # steps can be counted from it even if the global batch has changed
        self._next: NextPass = "continue"

    @property
    def cursor(self) -> Cursor:
        return self.state.cursor

    @property
    def global_step(self) -> int:
        return self._global_step(self.state)

    @property
    def restored_cursor(self) -> Cursor | None:
        return self._restored.cursor if self._restored else None

    @property
    def segment_name(self) -> str | None:
        segment = self._segment_of(self.cursor)
        return segment.name if segment else None

    def schedule(self, cursor: Cursor | None = None) -> Schedule:
        """Return the schedule that `cursor` belongs to, or by default that of a whole epoch."""
        return (self._segment_of(cursor) or self.plan).schedule(self.world().size)

    def _segment_of(self, cursor: Cursor | None) -> Segment | None:
        return self.segment if cursor is not None and cursor.segment else None

    def size(self, cursor: Cursor) -> int:
        """Return the number of samples in the cursor's epoch or segment."""
        return (self._segment_of(cursor) or self.plan).order.total

    def _global_step(self, state: State) -> int:
        before = state.cursor.epoch * len(self.schedule()) if state.before is None else state.before
        return before + state.cursor.step

    def _next_epoch(self, state: State, steps_left: int = 0) -> State:
        start = self.schedule().start(state.cursor.epoch + 1)
        return replace(state, cursor=start, before=self._global_step(state) + steps_left)

    def _start_of(self, epoch: int, state: State) -> State:
        """Move `state` to the start of `epoch`, counting the epochs between as whole ones."""
        before = self._global_step(state) - state.cursor.step + (epoch - state.cursor.epoch) * len(self.schedule())
        return replace(state, cursor=self.schedule().start(epoch), before=max(before, 0) if epoch else 0)

    # Jumps

    def restore(self, state: State) -> int:
        """Jump to `state`. Return the number of samples dropped, if a larger batch finds no whole step left."""
        dropped, cursor = 0, state.cursor
        if cursor.step and not self.schedule(cursor).steps_left(cursor):
            dropped, state = self.size(cursor) - sum(cursor.done), self._next_epoch(state)
        self.state, self._restored, self.token = state, state, None
        self._next = "continue" if state.cursor.step else "restored_at_edge"
        return dropped

    def seek(self, step: int) -> None:
        if step < 0:
            raise RecipeError(f"seek needs the number of steps taken so far, not {step}.")
        schedule = self.schedule()
        epoch, step = divmod(step, len(schedule))
        cursor = schedule.skip(schedule.start(epoch), self.plan.epoch_of(epoch), step)
        self.restore(State(cursor, schedule.digest(), before=epoch * len(schedule)))

    def set_epoch(self, epoch: int) -> None:
        if epoch < 0:
            raise RecipeError(f"an epoch cannot be negative, as {epoch} is.")
        if self._next in ("restored_at_edge", "empty") and self.cursor.epoch - epoch in (0, 1):
            self._next = "empty" if epoch < self.cursor.epoch else "restored_at_edge"
        elif epoch != self.cursor.epoch:
            self.state = replace(self._start_of(epoch, self.state), since=min(self.state.since, (epoch, 0)))
            self._next = "continue"
            if self.token is not None and self.token.begun:
                self.token = None
            if self._restored is not None and self._restored.cursor.epoch >= epoch:
                self._restored = None

    # The course of a pass

    def open_pass(self) -> IteratorToken:
        """Return the token for a new iterator, which invalidates older ones. Interrupted validation restarts."""
        self.state = self.upcoming()
        self.cancel_restart()
        self.token = IteratorToken()
        return self.token

    def begin_pass(self, token: IteratorToken) -> int:
        """Start a pass when its first batch is requested, and return its number of steps."""
        is_empty = self._next == "empty"
        token.begun, self._next = True, "continue"
        if is_empty:
            return 0
        self.state = self._with_global_batch(self.state)
        if not self.plan.order.shuffle or self.plan.fixed_epoch is not None:
            self._next = self.cursor if self.plan.fixed_epoch is None else self.schedule().start(self.cursor.epoch)
        return self.schedule(self.cursor).steps_left(self.cursor)

    def advance(self, after: Cursor, last: bool) -> int:
        """Move past a delivered batch. At an epoch's end, return the number of samples that drop_last left out."""
        if isinstance(self._next, Cursor) and self._next != self.cursor:
            # An interrupted pass restarts at the epoch's start. If it took only one batch, as a trainer does to
            # inspect the data, it restarts at the restored position instead.
            self._next = self.schedule().start(after.epoch)
        self.state = replace(self.state, cursor=after)
        if not last:
            return 0
        self.state = self._next_epoch(self.state)
        self.cancel_restart()
        return self.size(after) - sum(after.done)

    def cancel_restart(self) -> None:
        """Make the next pass continue from here instead of restarting, as it should after an error."""
        if isinstance(self._next, Cursor):
            self._next = "continue"

    # Queries that do not move the position

    def upcoming(self) -> State:
        """Return the state at which the next pass starts."""
        return replace(self.state, cursor=self._next) if isinstance(self._next, Cursor) else self.state

    def _with_global_batch(self, state: State) -> State:
        """Record this loader's global batch in `state`, and the step at which it changed."""
        batch = self.schedule().digest()
        if state.batch in (batch, None):
            return replace(state, batch=batch)
        return replace(state, batch=batch, since=(state.cursor.epoch, state.cursor.step))

    def tasks(self, state: State, world: World | None = None, onwards: bool = False) -> Iterator[Task]:
        """Yield a rank's tasks for the rest of the epoch, and if `onwards` for all later epochs too."""
        plan, cursor, rank = self.plan, state.cursor, (world or self.world()).rank
        schedule, whole = self.schedule(cursor), self.schedule()
        global_steps = count(self._global_step(state))
        while True:
            epoch = plan.epoch_of(cursor.epoch)
            for spans, padding, after, *_ in schedule.shares(cursor, epoch, rank):
                yield Task(epoch, spans[0], spans[1:], padding, after, next(global_steps))
            if not onwards:
                return
            schedule, cursor = whole, whole.start(cursor.epoch + 1)

    def at(self, epoch: int, step: int, state: State | None = None) -> State:
        """Return the state before a step, as if this loader had been restored to `state`."""
        start = self._known_state(epoch, step, state)
        cursor, schedule = start.cursor, self.schedule(start.cursor)
        steps = cursor.step + schedule.steps_left(cursor)
        if epoch < 0 or not 0 <= step < steps:
            raise RecipeError(f"there is no step {step} of epoch {epoch}: the steps are 0 to {steps - 1}.")
        return replace(start, cursor=schedule.skip(cursor, self.plan.epoch_of(epoch), step - cursor.step))

    def _known_state(self, epoch: int, step: int, given: State | None) -> State:
        """Return a state in `epoch` from which `step` can be reached by skipping."""
        state, restored, segment = given or self.state, given or self._restored, self.segment
        since = self._with_global_batch(state).since
        if restored is not None and restored.cursor.epoch == epoch:
            state = restored
            if state.cursor.step <= step:
                return state
        if segment is not None and (segment.epoch, segment.step) == since and epoch == since[0] and step >= since[1]:
            return replace(state, cursor=segment.start)
        if epoch >= 0 and (epoch, 0) < since:
            raise StateError(
                f"the global batch or the data changed at epoch {since[0]}, step {since[1]}, so epoch {epoch}, "
                f"step {step} cannot be counted from the epoch's start. Pass state=, with a state saved at or "
                "before that step, to a loader with the batch size and world size of that time."
            )
        if epoch > state.cursor.epoch:  # the current epoch may have another length than later ones
            state = self._next_epoch(state, self.schedule(state.cursor).steps_left(state.cursor))
        return self._start_of(epoch, state)
