"""The stage that runs a user's function on each sample."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ...core.arguments import as_list
from ...core.functions import apply_function, as_function, wants_rng
from ...core.rows import ABSENT, Rows
from ...core.stage import Declaration, RowsStage
from ...errors import SampleError


@dataclass(frozen=True)
class Map(RowsStage):
    """Run your function on each sample, or after `collate` on the batch.

        pipe.map(lambda latents: latents.clamp(-4, 4), "latents")
        pipe.map(lambda sample, rng: sample | {"t": rng.uniform()}, name="timestep")

    Args:
        fn: a function or its `module:name`. It returns the new sample. If it has a parameter `rng`, it gets the
            sample's `Rng`.
        field: give it only this field, and replace only that. The others stay on the fast path.
        seeded: declare the function random, so that `precompute` encodes samples with equal inputs separately, each
            with different draws
        name: the draws depend on the function's name. This replaces that name, so that you can rename the function.
        in_workers: after `collate`, run it in the workers, like torch's `collate_fn`. Otherwise it runs on the
            trainer's thread when the batch is requested, and so do a `pin` and a `to_device` that follow it.

    The global generators of torch, NumPy and Python are seeded for each sample and restored afterwards. A function that
    draws from them, as torchvision's random transforms do, resumes exactly.
    """

    fn: Callable[..., Any] | str
    field: str | None = None
    _: KW_ONLY
    seeded: bool = False
    name: str | None = None
    in_workers: bool = False

    works_on_batches = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "fn", as_function(self.fn))

    def declare(self) -> Declaration:
        if self.field is None:
            return Declaration(writes_more=True, needs_values=True, in_workers=self.in_workers)
        return Declaration([self.field], [self.field], needs_values=True, loads=True, in_workers=self.in_workers)

    def stage_label(self) -> str:
        function = getattr(self.fn, "func", self.fn)  # of a partial
        return f"map({self.name or getattr(function, '__name__', type(function).__name__)})"

    def is_random(self) -> bool:
        return self.seeded or wants_rng(as_function(self.fn))

    def noise_key(self) -> Sequence[str]:
        return [self.stage_label(), *as_list(self.field)]

    def run(self, rows: Rows) -> None:
        values = rows.samples() if self.field is None else rows[self.field]
        if self.field is not None and any(value is ABSENT for value in values):
            raise SampleError(f"it has no {self.field!r}, unlike other samples.", kind="missing_key")
        results = apply_function(as_function(self.fn), self.stage_label(), values, rows, self.seeded)
        if self.field is None:
            rows.replace(results)
        else:
            rows[self.field] = results
