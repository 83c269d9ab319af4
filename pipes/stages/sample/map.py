"""A user's function of a sample."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ...core.arguments import as_list
from ...core.importing import as_function
from ...core.rows import ABSENT, Rows
from ...core.stage import Declaration, RowsStage, apply_function, wants_rng
from ...errors import SampleError


@dataclass(frozen=True)
class Map(RowsStage):
    """Replace the sample (after `collate`: the batch), or only its `field`, by `fn` of it.

    `fn` is a function or its `module:name`. If it has a parameter `rng`, it gets the sample's own `Rng`. Naming
    a `field` keeps the others on the fast path.
    """

    fn: Callable[..., Any] | str
    field: str | None = None

    works_on_batches = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "fn", as_function(self.fn))

    def declare(self) -> Declaration:
        if self.field is None:
            return Declaration(writes_more=True, needs_values=True)
        return Declaration([self.field], [self.field], needs_values=True, loads=True)

    def stage_label(self) -> str:
        function = getattr(self.fn, "func", self.fn)  # of a partial
        return f"map({getattr(function, '__name__', type(function).__name__)})"

    def is_random(self) -> bool:
        return wants_rng(as_function(self.fn))

    def noise_key(self) -> Sequence[str]:
        return [self.stage_label(), *as_list(self.field)]

    def run(self, rows: Rows) -> None:
        if self.field is None:
            rows.replace(apply_function(as_function(self.fn), rows.samples(), rows))
        else:
            if any(value is ABSENT for value in rows[self.field]):
                raise SampleError(f"it has no {self.field!r}, unlike other samples.", kind="missing_key")
            rows[self.field] = apply_function(as_function(self.fn), rows[self.field], rows)
