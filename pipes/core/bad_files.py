"""Decides what happens to a file that is found to be bad while the table is built. See docs/resuming.md."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import TypeVar

from ..errors import SampleError, warn
from ..messages import format_count, format_list

T = TypeVar("T")


@dataclass
class BadFilePolicy:
    """A bad file raises, has its errors collected, keeps its samples in the table, or has them dropped.

    By default it raises. Each source of a pipe gets a copy of the policy, and so a budget to itself.
    """

    budget: float = 0  # how many bad files may be kept or dropped
    # Dropping changes the order, so only a loader with a ledger can resume after it. Keeping does not, but it may
    # depend on what this machine has cached. The loader replaces the kept samples when they fail to load.
    drop: bool = False
    collected: list[SampleError] | None = None  # `check` gives a list, which receives the errors
    num_tolerated: int = 0  # the files that have been kept or dropped so far

    @property
    def is_collecting(self) -> bool:
        return self.collected is not None

    def read_or_recall(
        self, name: str, read: Callable[[str], T], recall: Callable[[str], T | None]
    ) -> tuple[T | None, SampleError | None]:
        """Return a file's result and its error. A bad file's result comes from `recall`, if it could be kept."""
        try:
            return read(name), None
        except SampleError as error:
            return recall(name) if self.budget and not self.drop else None, error

    def handle(self, errors: Sequence[SampleError], keepable: Sequence[bool], summary: str) -> bool:
        """Raise for `errors`, or return whether the samples of the `keepable` ones stay. All others are dropped."""
        keeps = not self.drop and self._spend(list(compress(errors, keepable)), "Other samples will replace")
        if keeps:
            errors = [error for error, can_keep in zip(errors, keepable, strict=True) if not can_keep]
        if self.collected is not None:
            self.collected.extend(errors)
        elif errors:
            can_drop = self.drop and all(error.kind != "duplicate" for error in errors)
            if not (can_drop and self._spend(errors, "Left out")):
                raise _combined(errors, summary)
        return keeps

    def _spend(self, errors: Sequence[SampleError], effect: str) -> bool:
        """Count the files of `errors` against the budget and warn, or return False if there are too many or none."""
        causes = {str(error.file): error.cause for error in errors}
        if not 0 < len(causes) <= self.budget - self.num_tolerated:
            return False
        self.num_tolerated += len(causes)
        listing = format_list([f"{file}: {cause}" for file, cause in causes.items()], 5, "\n  ")
        warn(f"{effect} the samples of {format_count(len(causes), 'bad file')}:\n  {listing}")
        return True


def _combined(errors: Sequence[SampleError], summary: str) -> SampleError:
    if len(errors) == 1:
        return errors[0]
    listing = format_list([f"{error.file}: {error.cause}" for error in errors], separator="\n  ")
    return SampleError(f"{len(errors):,} {summary}:\n  {listing}", kind=errors[0].kind, stage=errors[0].stage)
