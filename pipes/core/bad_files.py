"""Decides what happens to a file that is found to be bad while the table is built. See docs/resuming.md."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from ..errors import SampleError, warn
from ..messages import format_count, format_list
from ..storage.signatures import unsigned

T = TypeVar("T")

ReportLine = Mapping[str, Any]  # a line of a report, plus the report's path as "report" and a list entry's "paths"


@dataclass
class BadFilePolicy:
    """A bad file raises, has its errors collected, keeps its samples in the table, or has them dropped.

    By default it raises. Each source of a pipe gets a copy of the policy, and so a separate budget.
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
            error.key = name
            return recall(name) if self.budget and not self.drop else None, error

    def handle(self, errors: Sequence[SampleError], keepable: set[SampleError], summary: str) -> set[SampleError]:
        """Raise for `errors`, or return those of the `keepable` ones whose samples stay. All others are dropped."""
        to_keep = [error for error in errors if error in keepable]
        kept = set(to_keep) if not self.drop and self._spend(to_keep, "Other samples will replace") else set()
        errors = [error for error in errors if error not in kept]
        if self.collected is not None:
            self.collected.extend(errors)
        elif errors:
            can_drop = self.drop and all(error.kind != "duplicate" for error in errors)
            if not (can_drop and self._spend(errors, "Left out")):
                raise _combined(errors, summary)
        return kept

    def _spend(self, errors: Sequence[SampleError], effect: str) -> bool:
        """Count the files of `errors` against the budget and warn, or return False if there are too many or none."""
        causes = {str(error.file): error.cause for error in errors}
        if not 0 < len(causes) <= self.budget - self.num_tolerated:
            return False
        self.num_tolerated += len(causes)
        listing = format_list([f"{file}: {cause}" for file, cause in causes.items()], 5, "\n  ")
        warn(f"{effect} the samples of {format_count(len(causes), 'bad file')}:\n  {listing}")
        return True


@dataclass
class Exclusions:
    """The samples that the `exclude` stages of a source leave out. Earlier stages do not raise for them."""

    lines: Sequence[ReportLine] = ()
    bad_keys: set[str | None] = field(default_factory=set)  # the excluded samples that a stage has found to be bad
    file_suffixes: Mapping[str, str] = field(default_factory=dict)  # by key, how the name of its bad file must end

    def covers(self, error: SampleError) -> bool:
        """Return whether the error's sample or file is excluded."""
        key = error.key and unsigned(error.key)
        if (key, False) in self._keys or (key, error.kind == "duplicate") in self._keys:
            return True
        suffix = self.file_suffixes.get(key or "")
        return error.file in self._files or (suffix is not None and str(error.file).endswith(suffix))

    @cached_property
    def _keys(self) -> set[tuple[str, bool]]:
        """Return each key, and whether it is excluded only as a duplicate."""
        return {(line["key"], line.get("kind") == "duplicate") for line in self.lines if line["key"]}

    @cached_property
    def _files(self) -> set[str]:
        """Return the listed paths, and the missing files of records that a report knows only by their position."""
        missing = {x.get("file", "") for x in self.lines if x.get("kind") == "missing" and "#" in (x["key"] or "")}
        return missing | {path for line in self.lines for path in line.get("paths", ())}


def _combined(errors: Sequence[SampleError], summary: str) -> SampleError:
    if len(errors) == 1:
        return errors[0]
    listing = format_list([f"{error.file}: {error.cause}" for error in errors], separator="\n  ")
    return SampleError(f"{len(errors):,} {summary}:\n  {listing}", kind=errors[0].kind, stage=errors[0].stage)
