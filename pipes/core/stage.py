"""The kinds of stage. A stage is a frozen dataclass: its fields are its arguments, in Python and in YAML.

Code outside `stages/` knows a stage only by its kind and by what it declares.
"""

import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, Literal

import torch
from typing_extensions import Self

from ..errors import RecipeError
from ..storage import Storage, paths
from ..tensors.dtypes import Dtypes
from .collation import Collation
from .context import TableContext
from .functions import apply_function, wants_rng
from .names import matching
from .rows import CheckRun, Rows
from .table import Table
from .tokens import Packing
from .trust import grant_credentials

Sample = dict[str, Any]
Fields = str | Sequence[str]
Device = torch.device | str | int | None


@dataclass(frozen=True)
class Declaration:
    """What a stage does to fields or columns, which it gives by name or by glob."""

    reads: Sequence[str] | None = None  # None: unknown
    writes: Sequence[str] = ()  # those that get other values; a cast gives none
    writes_more: bool = False  # it may also write some that it cannot name beforehand
    needs_values: bool = False  # headers are not enough for it, so a quick check stops here
    loads: bool = False  # it opens the file or item that its first field names
    ways: int = 1
    branches: bool = False  # it picks one of several options, and `check` runs it once for each
    arranges: bool = False  # it names, nests or pins tensors, and never looks into them
    casts_to: Dtypes = None  # its argument `dtype`, which `collate` may apply in its place
    closes: bool = False  # it finishes a sample, so a recipe's `extra_stages` go before it
    at_most: int | None = None  # samples that an epoch may have after it


class AnyPipe:
    """What stages and `compile` know of a `Pipe`."""

    built_tables: list[Any]  # empty until they are built; shared by pipes with the same table stages

    @property
    def stages(self) -> tuple["Stage", ...]:
        raise NotImplementedError


class Stage:
    # For a source or a table stage: its arguments and what it reads through `context.storage` decide its result, so
    # a large table may be kept in the cache.
    is_repeatable: ClassVar[bool] = False

    @classmethod
    def stage_name(cls) -> str:
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()

    def declare(self) -> Declaration:
        return Declaration(writes_more=True)

    def describe(self) -> str:
        """The call that makes this stage, less defaults and secrets."""
        declared: Sequence[dataclasses.Field[Any]] = dataclasses.fields(self) if dataclasses.is_dataclass(self) else ()
        shown = [
            f"{item.name}={_show(value)}"
            for item in declared
            if item.repr and (value := getattr(self, item.name)) is not item.default
            if not (isinstance(value, str | int | float) and value == item.default)
        ]
        return f"{self.stage_name()}({', '.join(shown)})"

    def stage_label(self) -> str:
        """For errors and profiles."""
        subject = getattr(self, "field", None)
        return f"{self.stage_name()}({subject})" if isinstance(subject, str) else self.stage_name()

    def require(self, condition: object, rule: str) -> None:
        if not condition:
            raise RecipeError(f"{self.describe()}: {rule}.")


def _show(value: Any) -> str:
    if isinstance(value, AnyPipe):
        return f"<pipe of {value.stages[0].stage_name()}>"
    if callable(value):
        return getattr(value, "__name__", type(value).__name__)
    if isinstance(value, list):
        return f"[{', '.join([_show(item) for item in value[:8]] + ['...'] * (len(value) > 8))}]"
    if hasattr(value, "shape"):
        return f"<tensor {list(value.shape)}>"
    return repr(paths.redact(os.fspath(value)) if isinstance(value, str | os.PathLike) else value)


@dataclass(frozen=True)
class Source(Stage):
    """Starts a pipe with a table that has one row for each sample."""

    _: KW_ONLY
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    cache_dir: paths.PathLike | None = None
    cache_limit: int | str | None = None
    storage: Storage = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "storage", Storage.current(self.storage_options, self.cache_dir, self.cache_limit))
        grant_credentials(self.storage, [getattr(self, x.name, None) for x in dataclasses.fields(self) if x.repr])

    def table(self, context: TableContext) -> Table:
        raise NotImplementedError

    def first_stages(self) -> Sequence["RowsStage"]:
        """Sample stages that come with the source."""
        return ()

    def with_captions(self, names: Sequence[str]) -> Self | None:
        """For a preview: a source with the same keys that also has those of these columns which it leaves unread."""
        return None


class Combiner(Stage):
    """Starts a pipe with other pipes."""

    sources: Sequence[AnyPipe]
    names: Sequence[str] | None = None  # by which a ledger knows the sources

    def quotas(self, sizes: Sequence[int]) -> list[int]:
        """How many samples an epoch draws from each source."""
        raise NotImplementedError

    def wants(self, source: int) -> bool:
        """False if the source is meant to give nothing."""
        return True

    def weight_kind(self, source: int) -> Literal["passes", "count", "share"]:
        """What its quota stands for, which decides how much of it is left when the data changes within an epoch."""
        return "passes"


class TableStage(Stage):
    """Runs once, at start, on the table."""

    adds_columns_only: ClassVar[bool] = False

    def apply(self, table: Table, context: TableContext) -> Table:
        raise NotImplementedError

    def for_sources(self, sizes: Sequence[int]) -> Sequence[Self]:
        """What to apply to each source of a mix."""
        return [self] * len(sizes)

    def excused(self, storage: Storage, source: int) -> list[dict[str, Any]]:
        """Lines of a check report, for the samples that it leaves out and that earlier stages must not refuse."""
        return []

    def check_result(self, sources: Sequence[tuple[Table, TableContext]]) -> None:
        """Raise if the stage cannot have done what was meant, once the tables of all sources are built."""

    def check_follows(self, earlier: Sequence["RowsStage"]) -> None:
        """It runs before any sample stage wherever it is written, so it must not seem to use their work."""
        for stage in earlier:
            if any(matching(pattern, self.declare().reads or ()) for pattern in stage.declare().writes):
                raise self.cannot_see(stage)

    def cannot_see(self, earlier: Stage) -> RecipeError:
        return RecipeError(
            f"{self.stage_name()} runs on the table, at start, and cannot see what {earlier.stage_name()} loads or "
            "changes. Move it before that stage; for shapes and small stored values use probe, and to drop samples "
            "by their tensors use `latentpipes check` with exclude."
        )


@dataclass(frozen=True)
class OrderSettings:
    shuffle: bool = False
    window: int | None = None
    size: int | None = None
    by: str | Sequence[str] | None = None
    sizes: Mapping[Any, int] | Callable[[Any], int] | None = None
    drop_last: bool | None = None
    apart: str | Sequence[str] | None = None
    per_rank: bool | None = None
    packing: Packing | None = None


class OrderStage(Stage):
    """Says which samples come when. Where it stands in the chain makes no difference."""

    def order_settings(self) -> Mapping[str, Any]:
        """Fields of `OrderSettings`. None leaves one open."""
        raise NotImplementedError


class RowsStage(Stage):
    """Runs in workers, on all of a batch's samples at once. Its tensors may still be unread."""

    works_on_batches: ClassVar[bool] = False

    def run(self, rows: Rows) -> None:
        raise NotImplementedError

    def prepared(self, storage: Storage) -> "RowsStage":
        """The stage that runs, with whatever it needs read once, at start."""
        return self

    def is_random(self) -> bool:
        return False

    def noise_key(self) -> Sequence[str]:
        """Tells its draws from those of other stages. It is part of the state format, so it may never change."""
        return [self.stage_name()]

    def ways_for_check(self, rows: Rows) -> int:
        """For a stage that declares several `ways`: how many this one sample has."""
        return self.declare().ways

    def steps_for_check(self, rows: Rows, quick: bool, way: int) -> Iterator["RowsStage"]:
        rows.check = CheckRun(quick, way)
        return self.check_steps(rows)

    def check_steps(self, rows: Rows) -> Iterator["RowsStage"]:
        """Yield the stages that `check` runs instead of this one, so that a random draw cannot hide a fault.

        Each step runs before the next one is requested.
        """
        yield self


class FiniteStage(RowsStage):
    """A stage that checks fields for NaN and Inf, or that turns off the pipe's automatic checks."""

    automatic: bool

    def opts_out(self) -> bool:
        raise NotImplementedError


def is_automatic_check(stage: Stage) -> bool:
    """Tell whether `stage` is a check that a recipe added, which belongs in no fingerprint."""
    return isinstance(stage, FiniteStage) and stage.automatic


class SampleStage(RowsStage):
    """Subclass this as a frozen dataclass with `__call__(self, sample)`, and chain it with `.then`.

    It gets a dict with plain tensors and returns the new sample. Add the parameter `rng` to get the
    sample's own `Rng`.
    """

    def run(self, rows: Rows) -> None:
        rows.replace(apply_function(self, self.stage_label(), rows.samples(), rows))  # type: ignore[arg-type]

    def declare(self) -> Declaration:
        return Declaration(writes_more=True, needs_values=True)

    def is_random(self) -> bool:
        return wants_rng(self)  # type: ignore[arg-type]


class BatchStage(SampleStage):
    """Like `SampleStage`, but it gets the collated batch, in the trainer's process."""


class CollateStage(Stage):
    """Says how samples become a batch."""

    def collation(self) -> Collation:
        raise NotImplementedError


class DeviceStage(Stage):
    """Has the collated batch pinned, or if it `moves`, brought to its `device`."""

    moves: ClassVar[bool] = False
    device: Device

    def last_stages(self) -> Sequence[RowsStage]:
        """To run on the batch once it is there."""
        return ()
