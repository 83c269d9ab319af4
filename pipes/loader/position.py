"""Where a loader is in its run, and every way in which that can change."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, count
from typing import Literal

from ..errors import RecipeError, StateError
from ..execute.runner import Task
from ..order.order import Order
from ..order.per_rank import PerRankSchedule
from ..order.schedule import Cursor, Schedule
from ..plan import Plan
from .ranks import World
from .state import State

# What the next pass does. It goes on from the cursor, or
# - "restored_at_edge": the same, unless `set_epoch` names the epoch that had just ended, which makes it
# - "empty": it gives nothing, so that the trainer's count of epochs catches up; or
# - a cursor: it starts there again, because a pass that never changes was cut short.
NextPass = Literal["goes_on", "restored_at_edge", "empty"] | Cursor


@dataclass
class IteratorToken:
    """An iterator's right to move the position."""

    begun: bool = False


@dataclass
class Segment:
    """The rest of an epoch, from the step at which its data changed."""

    name: str  # in the ledger
    epoch: int
    step: int
    plan: Plan
    order: Order
    _schedules: dict[int, Schedule | PerRankSchedule] = field(default_factory=dict, init=False)

    @property
    def start(self) -> Cursor:
        return Cursor(self.epoch, self.step, (0,) * len(self.order.buckets), self.order.segment)

    def schedule(self, world_size: int) -> Schedule | PerRankSchedule:
        if world_size not in self._schedules:
            self._schedules[world_size] = self.plan.schedule_of(self.order, world_size)
        return self._schedules[world_size]


class Position:
    def __init__(self, plan: Plan, world: Callable[[], World]) -> None:
        self.plan, self.world = plan, world
        self.segment: Segment | None = None  # that a cursor counts in, if it says so
        self.state = State(Cursor(0, 0, (0,) * len(plan.sizes)), None)
        self.anchor: Cursor | None = None  # a restored cursor, from which steps can be counted
        self.ticket: IteratorToken | None = None  # of the one iterator that is not void
        self._next: NextPass = "goes_on"

    @property
    def cursor(self) -> Cursor:
        return self.state.cursor

    @property
    def global_step(self) -> int:
        return self._before(self.state) + self.cursor.step

    def schedule(self, cursor: Cursor | None = None) -> Schedule | PerRankSchedule:
        """That `cursor` counts in; by default, that of a whole epoch."""
        return (self.segment_of(cursor) or self.plan).schedule(self.world().size)

    def segment_of(self, cursor: Cursor | None) -> Segment | None:
        return self.segment if cursor is not None and cursor.segment else None

    def size(self, cursor: Cursor) -> int:
        """The samples of its epoch or segment."""
        return (self.segment_of(cursor) or self.plan).order.total

    def _before(self, state: State) -> int:
        return state.cursor.epoch * len(self.schedule()) if state.before is None else state.before

    def _next_epoch(self, state: State) -> State:
        start = self.schedule().start(state.cursor.epoch + 1)
        return replace(state, cursor=start, before=self._before(state) + state.cursor.step)

    # Jumps

    def restore(self, state: State) -> int:
        """Returns the samples that drop_last leaves out, if a larger batch finds no whole step left."""
        dropped, cursor = 0, state.cursor
        if cursor.step and not self.schedule(cursor).steps_left(cursor):
            dropped, state = self.size(cursor) - sum(cursor.done), self._next_epoch(state)
        self.state, self.anchor, self.ticket = state, state.cursor, None
        self._next = "goes_on" if state.cursor.step else "restored_at_edge"
        return dropped

    def seek(self, step: int) -> None:
        if step < 0:
            raise RecipeError(f"seek needs the number of steps taken so far, not {step}.")
        schedule = self.schedule()
        epoch, step = divmod(step, len(schedule))
        cursor = schedule.skip(schedule.start(epoch), self.plan.epoch_of(epoch), step)
        self.restore(State(cursor, self.plan.global_batch(self.world().size), before=epoch * len(schedule)))

    def set_epoch(self, epoch: int) -> None:
        if epoch < 0:
            raise RecipeError(f"an epoch cannot be negative, as {epoch} is.")
        if self._next in ("restored_at_edge", "empty") and self.cursor.epoch - epoch in (0, 1):
            self._next = "empty" if epoch < self.cursor.epoch else "restored_at_edge"
        elif epoch != self.cursor.epoch:
            before = max(self._before(self.state) + (epoch - self.cursor.epoch) * len(self.schedule()), 0)
            since = min(self.state.since, (epoch, 0))
            self.state = State(self.schedule().start(epoch), self.state.batch, since, before if epoch else 0)
            self._next = "goes_on"
            if self.ticket is not None and self.ticket.begun:
                self.ticket = None
            if self.anchor is not None and self.anchor.epoch >= epoch:
                self.anchor = None

    # The course of a pass

    def open_pass(self) -> IteratorToken:
        """For a new iterator, which voids older ones. Validation that was cut short starts again."""
        self.state = replace(self.state, cursor=self.upcoming())
        self.hold()
        self.ticket = IteratorToken()
        return self.ticket

    def begin_pass(self, ticket: IteratorToken) -> int:
        """At its first batch. Returns its number of steps."""
        ticket.begun, is_empty, self._next = True, self._next == "empty", "goes_on"
        if is_empty:
            return 0
        self.state = self.settled(self.state)
        if not self.plan.order.shuffle or self.plan.fixed_epoch is not None:
            self._next = self.cursor if self.plan.fixed_epoch is None else self.schedule().start(self.cursor.epoch)
        return self.schedule(self.cursor).steps_left(self.cursor)

    def advance(self, after: Cursor, last: bool) -> int:
        """After a batch. Returns the samples that drop_last has left out, if that ends the epoch."""
        if isinstance(self._next, Cursor) and self._next != self.cursor:
            # A restored pass starts again where it would have without the restore, unless it was only a first look.
            self._next = self.schedule().start(after.epoch)
        self.state = replace(self.state, cursor=after)
        if not last:
            return 0
        self.state = self._next_epoch(self.state)
        self.hold()
        return self.size(after) - sum(after.done)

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
        return replace(state, batch=batch, since=(state.cursor.epoch, state.cursor.step))

    def tasks(self, cursor: Cursor, world: World | None = None, onwards: bool = False) -> Iterator[Task]:
        """Of the rest of the epoch, and if `onwards` of all later ones, for `world`'s rank (default: this one)."""
        plan, whole, rank = self.plan, self.schedule(), (world or self.world()).rank
        later = ((whole, whole.start(epoch)) for epoch in (count(cursor.epoch + 1) if onwards else ()))
        return (
            Task(epoch, pieces[0], pieces[1:], padding, after)
            for schedule, start in chain([(self.schedule(cursor), cursor)], later)
            for epoch in [plan.epoch_of(start.epoch)]
            for pieces, padding, after in schedule.shares(start, epoch, rank)
        )

    def at(self, epoch: int, step: int, state: State | None = None) -> Cursor:
        """The cursor before a step, as this loader takes it after `state` (default: as it is)."""
        anchor = self.anchor if state is None else state.cursor
        since = self.settled(state or self.state).since
        if anchor is None or anchor.epoch != epoch or anchor.step > step:
            anchor, segment = self.schedule().start(epoch), self.segment
            if (
                segment is not None
                and (segment.epoch, segment.step) == since
                and since[0] == epoch
                and since[1] <= step
            ):
                anchor = segment.start
            elif epoch >= 0 and (epoch, 0) < since:
                raise StateError(
                    f"the global batch or the data changed at epoch {since[0]}, step {since[1]}, so epoch {epoch}, "
                    f"step {step} cannot be counted from the epoch's start. Pass state=, with a state saved at or "
                    "before that step, to a loader with the batch size and world size of that time."
                )
        schedule = self.schedule(anchor)
        steps = anchor.step + schedule.steps_left(anchor)
        if epoch < 0 or not 0 <= step < steps:
            raise RecipeError(f"there is no step {step} of epoch {epoch}: the steps are 0 to {steps - 1}.")
        return schedule.skip(anchor, self.plan.epoch_of(epoch), step - anchor.step)
