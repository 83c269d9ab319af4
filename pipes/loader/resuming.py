"""Decides where a run resumes from a saved state, whether or not its data has changed."""

from dataclasses import dataclass
from typing import NamedTuple

from ..core.table import GROUP, POSITION, Table
from ..errors import StateError, warn
from ..messages import format_count
from ..order.schedule import Cursor
from ..plan import Plan
from ..stored.ledger import Ledger
from ..stored.rules import LEDGERS, give_same_batches
from ..stored.segments import SegmentFile
from ..stored.state import SavedState, State, StateMismatch, UnsafeChange, are_replaced, differences
from .changes import DataChange, write_snapshots
from .position import Position, Segment
from .stats import log

_UPGRADE = (
    " The state is from release 0.2 or earlier, and some defaults have changed since. CHANGELOG.md gives the arguments "
    "that select the old data."
)


class ResumePoint(NamedTuple):
    state: State
    plan: Plan
    segment: Segment | None = None
    skipped: int = 0  # samples of the saved epoch that will not be delivered


@dataclass(frozen=True)
class Resumer:
    plan: Plan  # under the current rules
    ledger: Ledger | None = None
    continues: bool = False  # whether to resume within the epoch after any change of the data
    bad_file_budget: float = 0  # otherwise, the number of lost files after which it still does

    def resume(self, saved: SavedState, segment: Segment | None) -> ResumePoint:
        """Resume at the saved step, or raise `StateMismatch`. `segment` is reused if the state is in it."""
        plan = self._plan_under(saved.rules)
        if changes := differences(saved.data, plan.fingerprint):
            return self._resume_changed(saved, "; ".join(changes))
        if saved.segment is None:
            segment = None
        elif segment is None or segment.name != saved.segment:
            segment = self._read_segment(saved.segment, plan)
        done, buckets = saved.state.cursor.done, (segment or plan).order.buckets
        if len(done) != len(buckets) or any(count > bucket.total for count, bucket in zip(done, buckets, strict=True)):
            raise StateError("the state is damaged: its cursor lies outside the data. Use an earlier checkpoint.")
        return ResumePoint(saved.state, plan, segment)

    def next_epoch(self, saved: SavedState, mismatch: StateMismatch) -> ResumePoint:
        """Resume a state that does not fit at the start of its next epoch, with a warning."""
        plan, cursor = self.plan, saved.state.cursor
        size, is_exact = saved.size, True
        if size is None:  # format 1 lacks the size of a weighted epoch, so the current size is the estimate
            is_exact = plan.samples == plan.fingerprint["samples"]
            size = saved.data["samples"] if is_exact else plan.samples
        epoch, skipped = (cursor.epoch + 1, max(size - sum(cursor.done), 0)) if cursor.step else (cursor.epoch, 0)
        effect = f"Epoch {epoch} starts on the current data"
        if skipped:
            effect += f", which skips {'' if is_exact else 'about '}{skipped:,} samples of epoch {cursor.epoch}"
        warn(f"T{str(mismatch).partition('. ')[0][1:]}. {effect}.")
        return ResumePoint(saved.moved(Cursor(epoch, 0, (0,) * len(plan.sizes))), plan, skipped=skipped)

    def for_replay(self, saved: SavedState, position: Position) -> State:
        """Return the saved position, after checking that the plan and segment of `position` can replay it."""
        plan, segment = self.plan.under(saved.rules), position.segment
        if (
            not give_same_batches(saved.rules, position.plan.rules, [built.table for built in self.plan.tables])
            or plan.fixed_epoch != position.plan.fixed_epoch
            or saved.segment not in (None, segment and segment.name)
        ):
            raise StateError(
                "the state's run began under another release's rules, or its data changed within the epoch. "
                "Call load_state_dict(state) first."
            )
        return Resumer(plan).resume(saved, segment).state

    def _plan_under(self, rules: int) -> Plan:
        """Return the plan under a run's rules. Older rules can give another order, which needs its own snapshot."""
        plan = self.plan.under(rules)
        if plan is not self.plan and self.ledger is not None:
            write_snapshots(self.ledger, plan)
        return plan

    def _read_segment(self, name: str, plan: Plan) -> Segment:
        if self.ledger is None:
            raise StateMismatch(
                "the state's data changed within its epoch, and only the ledger knows which samples are left. "
                "Give the loader the run's ledger=, or pass strict=False to start the next epoch."
            )
        file = SegmentFile.read(self.ledger, name)
        return Segment(name, file.epoch, file.step, plan, file.order(plan.order, plan.epoch_of(file.epoch)))

    def _split_has_changed(self, saved: SavedState) -> bool:
        if not saved.records_splits:
            return not all(split.same_as_0_2 for built in self.plan.tables for split in built.table.splits)
        has_gained_groups = saved.data.get("ungrouped", 0) > self.plan.fingerprint.get("ungrouped", 0) and any(
            built.table.encoders and not split.same_as_0_2 for built in self.plan.tables for split in built.table.splits
        )
        return has_gained_groups or are_replaced(saved.data["splits"], self.plan.fingerprint["splits"])

    def _resume_changed(self, saved: SavedState, changes: str) -> ResumePoint:
        plan, cursor, change = self._plan_under(max(saved.rules, LEDGERS)), saved.state.cursor, None
        upgrade = "" if saved.records_splits else _UPGRADE
        if are_replaced(old := saved.data.get("encoders"), new := plan.fingerprint.get("encoders")):
            raise UnsafeChange(
                f"the state's run read the results of the encoders {old}, and this loader reads those of {new}. Give "
                "precomputed the run's version=, or pass strict=False to start the next epoch on the new results."
            )
        if self._split_has_changed(saved):
            raise UnsafeChange(
                "the state's data was split in another way, so its validation samples would be trained on. Give the "
                f"split that the run had, or pass strict=False to start the next epoch on the new one.{upgrade}"
            )
        mismatch = StateMismatch(
            f"the state does not fit this loader: {changes}. Undo the change, or pass strict=False to start the next "
            f"epoch on the current data. With ledger= and on_change='continue', the run resumes at its step.{upgrade}"
        )
        if self.ledger is None or not (self.continues or self.bad_file_budget):
            raise mismatch
        by_row = bool(saved.data.get("contents")) and any(_is_split_by_row(built.table) for built in plan.tables)
        if cursor.step or not self.continues or by_row:
            change = DataChange(self.ledger, saved, plan)
            if by_row and change.has_rewritten_shards:
                raise UnsafeChange(
                    "shards were written again and the split is by row, so validation samples may be trained on. "
                    "Restore them, or pass strict=False to start the next epoch on the new split."
                )
            if not self.continues and not 0 < change.lost_files() <= self.bad_file_budget:
                raise mismatch
        summary = f"The data has changed at epoch {cursor.epoch}, step {cursor.step}: {changes}."
        if change is None or not cursor.step:
            log.warning("%s The epoch had not begun.", summary)
            return ResumePoint(saved.moved(Cursor(cursor.epoch, 0, (0,) * len(plan.sizes))), plan)
        segment = self._read_segment(change.write(), plan)
        rest = f"The epoch has had {format_count(change.delivered, 'sample')}, and {segment.order.total:,} are to come."
        log.warning("%s %s. %s", summary, change, rest)
        return ResumePoint(saved.moved(segment.start), plan, segment)


def _is_split_by_row(table: Table) -> bool:
    by_row = [POSITION] if GROUP in table.data.column_names else [POSITION, None]
    return bool(table.contents) and any(split.val_fraction and split.by in by_row for split in table.splits)
