"""What table stages share while they run: the storage, and what to do about bad rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar

import numpy as np

from ..errors import SampleError, warn
from ..messages import some
from ..storage import Storage
from .table import Mask, Table

T = TypeVar("T")

Missing = Literal["error", "drop"]


@dataclass
class TableContext:
    storage: Storage
    stream: int = 0
    stage: str = ""
    excused: frozenset[tuple[str, bool]] = frozenset()  # keys that a later `exclude` names; only as duplicates?
    problems: list[SampleError] | None = None  # a check collects them here instead of raising
    dropped: list[int] = field(default_factory=list)  # counts of samples that `missing="drop"` left out
    forgiven: set[str | None] = field(default_factory=set)  # the excused keys that were at fault

    def refuse(self, errors: Sequence[SampleError], summary: str = "files cannot be used") -> None:
        """Raise for all of `errors` together. If this returns, the caller leaves their samples out."""
        for error in errors:
            error.stage, error.stream = self.stage, self.stream
        self.forgiven.update(error.key for error in errors if self._is_excused(error))
        errors = [error for error in errors if not self._is_excused(error)]
        if self.problems is not None:
            self.problems.extend(errors)
        elif len(errors) == 1:
            raise errors[0]
        elif errors:
            listing = some([f"{error.file}: {error.cause}" for error in errors], separator="\n  ")
            raise SampleError(f"{len(errors):,} {summary}:\n  {listing}", kind=errors[0].kind, stage=self.stage)

    def _is_excused(self, error: SampleError) -> bool:
        return (error.key, False) in self.excused or (error.key, error.kind == "duplicate") in self.excused

    def readable(self, names: Sequence[str], read: Callable[[str], T], like: str) -> dict[str, T]:
        """`read` of each file name; the files that it fails on are refused together."""

        def attempt(name: str) -> T | SampleError:
            try:
                return read(name)
            except SampleError as error:
                error.key = name
                return error

        results = dict(zip(names, self.storage.each(attempt, names, like), strict=True))
        self.refuse([result for result in results.values() if isinstance(result, SampleError)])
        return {name: result for name, result in results.items() if not isinstance(result, SampleError)}

    def lacking(self, table: Table, mask: Mask, what: str, missing: Missing, file: Callable[[int], str]) -> Table:
        """Refuse or drop the rows of `mask`, which have no `what`."""
        rows = np.flatnonzero(mask if missing == "error" else mask & ~table.gone())
        if len(rows) and missing == "drop":
            self.dropped.append(len(rows))
            examples = ", ".join(table.keys(rows[:3])) + (", ..." if len(rows) > 3 else "")
            warn(f"Dropped {len(rows):,} of {len(table):,} samples that have no {what}: {examples}")
        elif len(rows):
            cause = f"this {what} is missing. Add it, or pass missing='drop'."
            errors = [
                SampleError(cause, file=file(row), kind="missing", key=key)
                for row, key in zip(rows.tolist(), table.keys(rows), strict=True)
            ]
            self.refuse(errors, f"of {len(table):,} samples have no {what}")
        return table.marked(mask)
