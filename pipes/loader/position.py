"""Where a loader is in its run, and every way in which that can change."""

from collections.abc import Callable
from dataclasses import replace

from ..errors import RecipeError, StateError
from ..order.schedule import Cursor, Schedule
from ..plan.plan import Plan, World
from .state import State


class Position:
    def __init__(self, plan: Plan, world: Callable[[], World]) -> None:
        self.plan, self.world = plan, world
        self.state = State(Cursor(0, 0, (0,) * len(plan.sizes)), None)
        self.anchor: Cursor | None = None  # a restored cursor, from which steps can be counted
        self.moves = 0  # counts jumps; a pass under way is void after one
        self.restores = 0  # counts the jumps that void a pass even before it has begun
        self._just_ended: int | None = None  # the epoch at whose end a restored state was saved
        self._empty_pass = False
        self._restart: Cursor | None = None  # where an abandoned pass begins again

    @property
    def cursor(self) -> Cursor:
        return self.state.cursor

    def schedule(self) -> Schedule:
        return self.plan.schedule(self.world().size)

    def restore(self, state: State) -> int:
        """Returns the samples that drop_last leaves out, if a larger batch finds no whole step left."""
        dropped = 0
        self._jump(state)
        self.restores += 1
        if self.cursor.step and not self.schedule().steps_left(self.cursor):
            dropped = self.schedule().dropped(self.cursor)
            self.state = replace(state, cursor=self.schedule().start(self.cursor.epoch + 1))
        self.anchor = self.cursor
        self._just_ended = None if self.cursor.step else self.cursor.epoch - 1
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
        self._empty_pass = epoch == self._just_ended
        if epoch != self.cursor.epoch and not self._empty_pass:
            self._jump(State(self.schedule().start(epoch), self.state.batch, min(self.state.since, (epoch, 0))))
            if self.anchor is not None and self.anchor.epoch >= epoch:
                self.anchor = None

    def _jump(self, state: State) -> None:
        self.state, self._just_ended, self._empty_pass, self._restart = state, None, False, None
        self.moves += 1

    def rewind(self) -> None:
        """For a new iterator: validation that was cut short starts again."""
        if self._restart is not None:
            self.state = replace(self.state, cursor=self._restart)
        self._restart = None

    def begin_pass(self) -> bool:
        """False for the empty pass of an epoch that ended before the state was saved."""
        empty, self._empty_pass, self._just_ended = self._empty_pass, False, None
        if not empty:
            self.state = self.settled(self.state)
            if not self.plan.order.shuffle or self.plan.fixed_epoch is not None:
                self._restart = self.cursor
        return not empty

    def settled(self, state: State) -> State:
        """`state` as it goes on with this loader's global batch."""
        batch = self.plan.global_batch(self.world().size)
        if state.batch in (batch, None):
            return replace(state, batch=batch)
        return State(state.cursor, batch, (state.cursor.epoch, state.cursor.step))

    def advance(self, cursor: Cursor, last: bool) -> None:
        if last:
            cursor, self._restart = Cursor(cursor.epoch + 1, 0, (0,) * len(cursor.done)), None
        self.state = State(cursor, self.state.batch, self.state.since)

    def hold(self) -> None:
        """After an error the next pass goes on at the batch that failed."""
        self._restart = None

    def upcoming(self) -> Cursor:
        return self._restart or self.cursor

    def at(self, epoch: int, step: int, state: State | None) -> Cursor:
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
