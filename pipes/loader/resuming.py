"""From a saved state to where the run goes on, whether or not its data is still the same."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from ..core.table import GROUP, POSITION, Table
from ..messages import format_count
from ..order.schedule import Cursor
from ..plan import Plan
from .changes import Change, read_segment
from .ledger import Ledger
from .position import Segment
from .state import SavedState, SplitChanged, State, StateMismatch, check_fits, differences
from .stats import log

_UPGRADE = (
    " The state is from release 0.2 or earlier, and some defaults have changed since. CHANGELOG.md gives the arguments "
    "that select the old data."
)


class Resumed(NamedTuple):
    state: State
    plan: Plan
    segment: Segment | None


def _is_split_by_row(table: Table) -> bool:
    by_row = [POSITION] if GROUP in table.data.column_names else [POSITION, None]
    return bool(table.contents) and any(fraction and by in by_row for _, fraction, by, *_ in table.splits)


@dataclass(frozen=True)
class Resuming:
    plan: Plan
    ledger: Ledger | None = None
    continues: bool = False  # after any change
    spare: float = 0  # or else after one in which only so many files were lost

    def __call__(self, saved: SavedState, segment: Segment | None) -> Resumed:
        """`segment` is one that need not be read again."""
        plan = self.plan.under(saved.rules)
        if changes := differences(saved.data, plan.fingerprint):
            return self._changed(saved, "; ".join(changes))
        if saved.segment is None:
            segment = None
        elif segment is None or segment.name != saved.segment:
            if self.ledger is None:
                raise StateMismatch(
                    "the state's data changed within its epoch, and only the ledger knows what is left of that. "
                    "Give the loader the run's ledger=, or pass strict=False to start the next epoch."
                )
            segment = read_segment(self.ledger, saved.segment, plan)
        check_fits(saved.state.cursor, (segment or plan).order)
        return Resumed(saved.state, plan, segment)

    def _split_has_changed(self, saved: SavedState) -> bool:
        if "splits" not in saved.data:  # an older state does not record them
            return not all(split[4] for built in self.plan.tables for split in built.table.splits)
        old, new = Counter(saved.data["splits"]), Counter(self.plan.fingerprint["splits"])
        return bool(old - new and new - old)  # adding or removing a source changes the counts in only one direction

    def _changed(self, saved: SavedState, changes: str) -> Resumed:
        plan, cursor, change = self.plan.under(max(saved.rules, 2)), saved.state.cursor, None
        upgrade = _UPGRADE * ("splits" not in saved.data)
        if self._split_has_changed(saved):
            raise SplitChanged(
                "the state's data was split in another way, so its validation samples would be trained on. Give the "
                f"split that the run had, or pass strict=False to start the next epoch on the new one.{upgrade}"
            )
        misfit = StateMismatch(
            f"the state does not fit this loader: {changes}. Undo the change, or pass strict=False to start the next "
            "epoch on the data as it is now. With ledger= and on_change='continue', the run goes on at its step."
            + upgrade
        )
        if self.ledger is None or not (self.continues or self.spare):
            raise misfit
        by_row = bool(saved.data.get("contents")) and any(_is_split_by_row(built.table) for built in plan.tables)
        if cursor.step or not self.continues or by_row:
            change = Change(self.ledger, saved, plan)
            if by_row and change.has_rewritten_shards:
                raise SplitChanged(
                    "shards were written again and the split goes by row, so validation samples may be trained on. "
                    "Restore them, or pass strict=False to start the next epoch on the new split."
                )
            if not self.continues and not 0 < (change.lost_files() or 0) <= self.spare:
                raise misfit
        said = f"The data has changed at epoch {cursor.epoch}, step {cursor.step}: {changes}."
        if change is None or not cursor.step:
            log.warning("%s The epoch had not begun.", said)
            return Resumed(saved.moved(Cursor(cursor.epoch, 0, (0,) * len(plan.sizes))), plan, None)
        segment = read_segment(self.ledger, change.write(), plan)
        rest = f"The epoch has had {format_count(change.delivered, 'sample')}, and {segment.order.total:,} are to come."
        log.warning("%s %s. %s", said, change, rest)
        return Resumed(saved.moved(segment.start), plan, segment)
