"""Tracks where a loader is in its run. Every change of that position is made here."""

import copy
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from ..core.rows import OptimizerStep
from ..errors import RecipeError, StateError
from ..execute.runner import Task
from ..order.order import Order
from ..order.schedule import Cursor, Schedule
from ..plan import Plan
from ..stored.rules import ACCUMULATION, PORTABLE_NOISE
from ..stored.state import State
from .ranks import World

# What the next pass does:
# - "continue": it starts at the cursor.
# - "restored_at_edge": the same, but it becomes "empty" if `set_epoch` names the epoch that had just ended.
# - "empty": it yields nothing, so that the trainer's count of epochs catches up.
# - a state: it restarts there, because a pass with a fixed order was interrupted.
NextPass = Literal["continue", "restored_at_edge", "empty"] | State


@dataclass
class IteratorToken:
    """Identifies the one iterator that may move the position."""

    begun: bool = False
    gave_one_batch: bool = False  # and was not asked for a second


@dataclass
class Segment:
    """The rest of an epoch, from the step at which its data changed."""

    name: str  # in the ledger
    epoch: int
    step: int
    plan: Plan
    order: Order
    _schedules: dict[tuple[int, bool | None], Schedule] = field(default_factory=dict, init=False)

    @property
    def start(self) -> Cursor:
        return Cursor(self.epoch, self.step, (0,) * len(self.order.buckets), self.order.segment)

    def schedule(self, world_size: int, per_rank: bool | None) -> Schedule:
        if (world_size, per_rank) not in self._schedules:
            self._schedules[world_size, per_rank] = self.plan.schedule_of(self.order, world_size, per_rank)
        return self._schedules[world_size, per_rank]


class Position:
    """A loader's state, and the rules for how passes, `set_epoch`, `seek` and restores move it.

    Schedules, cursors and states count optimizer steps. The public methods count batches, as the trainer does.
    """

    def __init__(self, plan: Plan, world: Callable[[], World], accumulate: int | None) -> None:
        accumulate = 1 if accumulate is None else accumulate
        if isinstance(accumulate, bool) or not hasattr(accumulate, "__index__") or accumulate < 1:
            raise RecipeError(f"accumulate is the number of batches in an optimizer step, from 1, not {accumulate!r}.")
        self.plan, self.world, self._accumulate = plan, world, operator.index(accumulate)
        self.segment: Segment | None = None  # applies to the cursors whose `segment` is not 0
        self.state = State(Cursor(0, 0, (0,) * len(plan.sizes)), None)
        self.token: IteratorToken | None = None
        self._restored: State | None = None  # steps can be counted from it even if the global batch has changed
        self._next: NextPass = "continue"
        self._sought: tuple[int, bool | None] | None = None  # the step and prior `per_rank` of a `seek` to it

    @property
    def cursor(self) -> Cursor:
        return self.state.cursor

    @property
    def accumulate(self) -> int:
        """The number of batches that a rank takes in each step of the schedule."""
        return self._accumulate if self.plan.rules >= ACCUMULATION else 1

    @property
    def trainer_accumulate(self) -> int:
        """The number of batches in the trainer's optimizer steps, which older rules do not plan for."""
        return self._accumulate

    @property
    def planned_ranks(self) -> int:
        return self.world().size * self.accumulate

    @property
    def step(self) -> int:
        return self.cursor.step * self.accumulate + self.state.micro_batch

    @property
    def global_step(self) -> int:
        return self._global_step(self.state) * self.accumulate + self.state.micro_batch

    def epoch_length(self) -> int:
        return len(self.schedule()) * self.accumulate

    def batches_left(self) -> int:
        return self.schedule(self.cursor).steps_left(self.cursor) * self.accumulate - self.state.micro_batch

    @property
    def restored_cursor(self) -> Cursor | None:
        return self._restored.cursor if self._restored else None

    @property
    def segment_name(self) -> str | None:
        segment = self._segment_of(self.cursor)
        return segment.name if segment else None

    def schedule(self, cursor: Cursor | None = None) -> Schedule:
        """Return the schedule that `cursor` belongs to, or by default that of a whole epoch."""
        return (self._segment_of(cursor) or self.plan).schedule(self.planned_ranks, self.state.per_rank)

    def _segment_of(self, cursor: Cursor | None) -> Segment | None:
        return self.segment if cursor is not None and cursor.segment else None

    def size(self, cursor: Cursor) -> int:
        """Return the number of samples in the cursor's epoch or segment."""
        return (self._segment_of(cursor) or self.plan).order.total

    def _global_step(self, state: State) -> int:
        before = state.cursor.epoch * len(self.schedule()) if state.before is None else state.before
        return before + state.cursor.step

    def _next_epoch(self, state: State, steps_left: int = 0) -> State:
        return replace(self._rewound(state, state.cursor.epoch + 1), before=self._global_step(state) + steps_left)

    def _start_of(self, epoch: int, state: State) -> State:
        """Move `state` to the start of `epoch`, counting the epochs between as whole ones."""
        before = self._global_step(state) - state.cursor.step + (epoch - state.cursor.epoch) * len(self.schedule())
        return replace(self._rewound(state, epoch), before=max(before, 0) if epoch else 0)

    def _rewound(self, state: State, epoch: int) -> State:
        return replace(state, cursor=self.schedule().start(epoch), micro_batch=0)

    # Jumps

    def restore(self, state: State) -> int:
        """Jump to `state`. Return the number of samples dropped, if a larger batch finds no whole step left."""
        dropped, cursor, self.state = 0, state.cursor, state  # the state's `per_rank` selects the schedule
        if cursor.step and not self.schedule(cursor).steps_left(cursor):
            dropped, state = self.size(cursor) - sum(cursor.done), self._next_epoch(state)
        self.state, self._restored, self._sought, self.token = state, state, None, None
        self._next = "continue" if self.step else "restored_at_edge"
        return dropped

    def seek(self, step: int) -> None:
        if step < 0:
            raise RecipeError(f"seek needs the number of steps taken so far, not {step}.")
        schedule, sought = self.schedule(), (step, self.state.per_rank)
        step, micro_batch = divmod(step, self.accumulate)
        epoch, step = divmod(step, len(schedule))
        cursor = schedule.skip(schedule.start(epoch), self.plan.epoch_of(epoch), step)
        state = State(cursor, None, before=epoch * len(schedule), per_rank=self.state.per_rank, micro_batch=micro_batch)
        self.restore(self._with_global_batch(state))
        self._sought = sought

    def rewind(self, batches: int) -> None:
        """Go back by `batches`, unless the state is at the start of their optimizer step already."""
        if batches and self.accumulate == 1:
            epoch, step = self.cursor.epoch, self.step - batches
            self.restore(self.at(epoch, step) if step >= 0 else self.at(epoch - 1, step + self.epoch_length()))

    def replan(self, world: Callable[[], World], accumulate: int) -> None:
        """Take other ranks or another accumulation. A `seek` or restore that came just before is repeated for them."""
        self.world, self._accumulate, is_restored = world, accumulate, self.state is self._restored
        self.state = replace(self.state, micro_batch=0)
        if is_restored and self._sought is not None:
            step, per_rank = self._sought
            self.state = replace(self.state, per_rank=per_rank)
            self.seek(step)
        elif is_restored or self.cursor.step:
            self.restore(self.state)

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
        if self.token is not None and self.token.gave_one_batch and self.upcoming().micro_batch == 1:
            raise StateError(
                "the last iterator took a single batch, as next(iter(loader)) does, so with "
                f"accumulate={self.accumulate} this loop would start within an optimizer step. To look at a batch, use "
                "loader.peek(). To take batches one by one, keep one iterator, such as loader.forever()."
            )
        self.state = self.upcoming()
        self.cancel_restart()
        self.token = IteratorToken()
        return self.token

    def begin_pass(self, token: IteratorToken) -> int:
        """Start a pass when its first batch is requested, and return its number of batches."""
        is_empty = self._next == "empty"
        token.begun, self._next = True, "continue"
        if is_empty:
            return 0
        self.state = self._with_global_batch(self.state)
        if not self.plan.order.shuffle or self.plan.fixed_epoch is not None:
            self._next = self.state if self.plan.fixed_epoch is None else self._rewound(self.state, self.cursor.epoch)
        return self.batches_left()

    def advance(self, after: Cursor, last: bool) -> int:
        """Move past a delivered batch. At an epoch's end, return the number of samples that drop_last left out."""
        if isinstance(self._next, State) and self._next != self.state:
            # An interrupted pass restarts at the epoch's start. If it took only one batch, as a trainer does to
            # inspect the data, it restarts at the restored position instead.
            self._next = self._rewound(self.state, after.epoch)
        micro_batch = (self.state.micro_batch + 1) % self.accumulate
        self.state = replace(self.state, cursor=self.cursor if micro_batch else after, micro_batch=micro_batch)
        if not last:
            return 0
        self.state = self._next_epoch(self.state)
        self.cancel_restart()
        return self.size(after) - sum(after.done)

    def cancel_restart(self) -> None:
        """Make the next pass continue from here instead of restarting, as it should after an error."""
        if isinstance(self._next, State):
            self._next = "continue"

    # Queries that do not move the position

    def upcoming(self) -> State:
        """Return the state at which the next pass starts."""
        return self._next if isinstance(self._next, State) else self.state

    def _with_global_batch(self, state: State) -> State:
        """Record this loader's schedule and global batch in `state`, and the step at which the batch changed."""
        if state.per_rank is None:
            state = replace(state, per_rank=self.plan.per_rank_for(self.planned_ranks))
        batch = self.schedule().digest()
        if state.batch in (batch, None):
            return replace(state, batch=batch)
        return replace(state, batch=batch, since=(state.cursor.epoch, state.cursor.step))

    def tasks(self, state: State, world: World | None = None, onwards: bool = False) -> Iterator[Task]:
        """Yield a rank's tasks for the rest of the epoch, and if `onwards` for all later epochs too."""
        plan, cursor, (rank, world_size) = self.plan, state.cursor, world or self.world()
        schedule, whole = self.schedule(cursor), self.schedule()
        played_ranks = range(rank, self.planned_ranks, world_size)  # one for each micro-batch
        number, delivered = self._global_step(state), state.micro_batch
        is_planned, is_fixed = self.accumulate == self._accumulate, plan.fixed_epoch is not None
        while True:
            epoch = plan.epoch_of(cursor.epoch)
            for shares in zip(*(schedule.shares(cursor, epoch, played) for played in played_ranks), strict=True):
                for spans, padding, after, slot, step_size in shares[delivered:]:
                    step = OptimizerStep(number, after.step - 1, step_size, is_planned, is_fixed)
                    yield Task(epoch, spans[0], spans[1:], padding, after, step, slot, plan.rules >= PORTABLE_NOISE)
                number, delivered = number + 1, 0
            if not onwards:
                return
            schedule, cursor = whole, whole.start(cursor.epoch + 1)

    def restored_to(self, state: State, rules: int) -> "Position":
        """Return a copy that is at a saved state, for replaying that run."""
        other = copy.copy(self)
        vars(other).update(plan=self.plan.under(rules), state=state, _restored=state)
        return other

    def at(self, epoch: int, batch: int) -> State:
        """Return the state before a batch of an epoch."""
        step, micro_batch = divmod(batch, self.accumulate)
        start = self._known_state(epoch, step)
        cursor, schedule = start.cursor, self.schedule(start.cursor)
        batches = (cursor.step + schedule.steps_left(cursor)) * self.accumulate
        if epoch < 0 or not 0 <= batch < batches:
            raise RecipeError(f"there is no step {batch} of epoch {epoch}: the steps are 0 to {batches - 1}.")
        cursor = schedule.skip(cursor, self.plan.epoch_of(epoch), step - cursor.step)
        return replace(start, cursor=cursor, micro_batch=micro_batch)

    def _known_state(self, epoch: int, step: int) -> State:
        """Return a state in `epoch` from which the optimizer step `step` can be reached by skipping."""
        state, restored, segment = self.state, self._restored, self.segment
        since = self._with_global_batch(state).since
        if restored is not None and restored.cursor.epoch == epoch:
            state = restored
            if state.cursor.step <= step:
                return state
        if segment is not None and (segment.epoch, segment.step) == since and epoch == since[0] and step >= since[1]:
            return replace(state, cursor=segment.start)
        if epoch >= 0 and (epoch, 0) < since:
            raise StateError(
                f"the global batch or the data changed at epoch {since[0]}, step {since[1] * self.accumulate}, so "
                f"epoch {epoch}, step {step * self.accumulate} cannot be counted from the epoch's start. Pass state=, "
                "with a state saved at or before that step, to a loader with the batch size and world size of that "
                "time."
            )
        if epoch > state.cursor.epoch:  # the current epoch may have another length than later ones
            state = self._next_epoch(state, self.schedule(state.cursor).steps_left(state.cursor))
        return self._start_of(epoch, state)
