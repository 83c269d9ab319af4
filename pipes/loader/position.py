"""Where a loader is in its run, and every way in which that can change."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, count
from typing import Literal

from ..errors import RecipeError, StateError
from ..execute.runner import Task
from ..order.schedule import Cursor, Schedule, Step
from ..plan import Plan
from .ranks import World
from .state import State

# What the next pass does. It goes on from the cursor, or
# - "restored_at_edge": the same, unless `set_epoch` names the epoch that had just ended, which makes it
# - "empty": it gives nothing, so that the trainer's count of epochs catches up; or
# - a cursor: it starts there again, because a pass that never changes was cut short.
NextPass = Literal["goes_on", "restored_at_edge", "empty"] | Cursor


@dataclass
class Ticket:
    """An iterator's right to move the position."""

    begun: bool = False


class Position:
    def __init__(self, plan: Plan, world: Callable[[], World]) -> None:
        self.plan, self.world = plan, world
        self.state = State(Cursor(0, 0, (0,) * len(plan.sizes)), None)
        self.anchor: Cursor | None = None  # a restored cursor, from which steps can be counted
        self.ticket: Ticket | None = None  # of the one iterator that is not void
        self._next: NextPass = "goes_on"

    @property
    def cursor(self) -> Cursor:
        return self.state.cursor

    def schedule(self) -> Schedule:
        return self.plan.schedule(self.world().size)

    # Jumps

    def restore(self, state: State) -> int:
        """Returns the samples that drop_last leaves out, if a larger batch finds no whole step left."""
        dropped, schedule = 0, self.schedule() if state.cursor.step else None
        if schedule is not None and not schedule.steps_left(state.cursor):
            dropped = schedule.dropped(state.cursor)
            state = replace(state, cursor=schedule.start(state.cursor.epoch + 1))
        self.state, self.anchor, self.ticket = state, state.cursor, None
        self._next = "goes_on" if state.cursor.step else "restored_at_edge"
        return dropped

    def seek(self, step: int) -> None:
        if step < 0:
            raise RecipeError(f"seek needs the number of steps taken so far, not {step}.")
        schedule = self.schedule()
        epoch, step = divmod(step, len(schedule))
        cursor = schedule.skip(schedule.start(epoch), self.plan.epoch_of(epoch), step)
        self.restore(State(cursor, self.plan.global_batch(self.world().size)))

    def set_epoch(self, epoch: int) -> None:
        if epoch < 0:
            raise RecipeError(f"an epoch cannot be negative, as {epoch} is.")
        if self._next in ("restored_at_edge", "empty") and self.cursor.epoch - epoch in (0, 1):
            self._next = "empty" if epoch < self.cursor.epoch else "restored_at_edge"
        elif epoch != self.cursor.epoch:
            self.state = State(self.schedule().start(epoch), self.state.batch, min(self.state.since, (epoch, 0)))
            self._next = "goes_on"
            if self.ticket is not None and self.ticket.begun:
                self.ticket = None
            if self.anchor is not None and self.anchor.epoch >= epoch:
                self.anchor = None

    # The course of a pass

    def open_pass(self) -> Ticket:
        """For a new iterator, which voids older ones. Validation that was cut short starts again."""
        self.state = replace(self.state, cursor=self.upcoming())
        self.hold()
        self.ticket = Ticket()
        return self.ticket

    def begin_pass(self, ticket: Ticket) -> int:
        """At its first batch. Returns its number of steps."""
        ticket.begun, is_empty, self._next = True, self._next == "empty", "goes_on"
        if is_empty:
            return 0
        self.state = self.settled(self.state)
        if not self.plan.order.shuffle or self.plan.fixed_epoch is not None:
            self._next = self.cursor if self.plan.fixed_epoch is None else self.schedule().start(self.cursor.epoch)
        return self.schedule().steps_left(self.cursor)

    def advance(self, step: Step, last: bool) -> int:
        """After a batch. Returns the samples that drop_last has left out, if that ends the epoch."""
        epoch, done = self.cursor.epoch, list(self.cursor.done)
        if isinstance(self._next, Cursor) and self._next != self.cursor:
            # A restored pass starts again where it would have without the restore, unless it was only a first look.
            self._next = Cursor(epoch, 0, (0,) * len(done))
        done[step.bucket] += step.length
        cursor = Cursor(epoch + 1, 0, (0,) * len(done)) if last else Cursor(epoch, self.cursor.step + 1, tuple(done))
        self.state = State(cursor, self.state.batch, self.state.since)
        if last:
            self.hold()
        return self.plan.samples - sum(done) if last else 0

    def hold(self) -> None:
        """The next pass goes on from here, as after an error."""
        if isinstance(self._next, Cursor):
            self._next = "goes_on"

    # Looking without moving

    def upcoming(self) -> Cursor:
        return self._next if isinstance(self._next, Cursor) else self.cursor

    def settled(self, state: State) -> State:
        """`state` as it goes on with this loader's global batch."""
        batch = self.plan.global_batch(self.world().size)
        if state.batch in (batch, None):
            return replace(state, batch=batch)
        return State(state.cursor, batch, (state.cursor.epoch, state.cursor.step))

    def tasks(self, cursor: Cursor, world: World | None = None, onwards: bool = False) -> Iterator[Task]:
        """Of the rest of the epoch, and if `onwards` of all later ones, for `world`'s rank (default: this one)."""
        plan, schedule, (rank, size) = self.plan, self.schedule(), world or self.world()
        starts = chain([cursor], map(schedule.start, count(cursor.epoch + 1) if onwards else ()))
        return (
            Task(epoch, step, rank, size)
            for start in starts
            for epoch in [plan.epoch_of(start.epoch)]
            for step, _ in schedule.walk(start, epoch)
        )

    def at(self, epoch: int, step: int, state: State | None = None) -> Cursor:
        """The cursor before a step, as this loader takes it after `state` (default: as it is)."""
        schedule = self.schedule()
        anchor = self.anchor if state is None else state.cursor
        since = self.settled(state or self.state).since
        if anchor is None or anchor.epoch != epoch or anchor.step > step:
            anchor = schedule.start(epoch)
            if epoch >= 0 and (epoch, 0) < since:
                raise StateError(
                    f"the global batch or the data changed at epoch {since[0]}, step {since[1]}, so epoch {epoch}, "
                    f"step {step} cannot be counted from the epoch's start. Pass state=, with a state saved at or "
                    "before that step, to a loader with the batch size and world size of that time."
                )
        steps = anchor.step + schedule.steps_left(anchor)
        if epoch < 0 or not 0 <= step < steps:
            raise RecipeError(f"there is no step {step} of epoch {epoch}: the steps are 0 to {steps - 1}.")
        return schedule.skip(anchor, self.plan.epoch_of(epoch), step - anchor.step)
