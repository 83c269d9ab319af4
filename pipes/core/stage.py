"""The base classes of stages. A stage is a frozen dataclass whose fields are its arguments, in Python and in YAML.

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
from ..order.hashing import Ints
from ..storage import Storage, paths
from ..tensors.dtypes import Dtypes
from .collation import Collation
from .context import TableContext
from .functions import apply_function, wants_rng
from .names import matching
from .path_patterns import PathPatterns
from .rows import Rows
from .table import POSITION, Table
from .tokens import Packing
from .trust import grant_credentials
from .variants import Axis

Sample = dict[str, Any]
Fields = str | Sequence[str]
Device = torch.device | str | int | None


@dataclass(frozen=True)
class Declaration:
    """A description of what a stage does to fields or columns, which it lists by name or by glob."""

    reads: Sequence[str] | None = None  # None means unknown
    writes: Sequence[str] = ()  # the fields that get new values; a cast does not count
    writes_more: bool = False  # it may also write fields that it cannot name in advance
    needs_values: bool = False  # headers are not enough for it, so a quick check stops here
    loads: bool = False  # it opens the file or item that its first field names
    branches: bool = False  # it picks one of several options, and `check` runs it once for each
    arranges: bool = False  # it names, nests or pins tensors, and never reads their values
    casts_to: Dtypes = None  # its argument `dtype`, which `collate` may apply in its place
    closes: bool = False  # it finishes a sample, so a recipe's `extra_stages` go before it
    in_workers: bool = False  # after `collate` too, it runs in the workers
    automatic: bool = False  # it changes no value of a batch that could be made without it
    discards: bool = False  # it drops a sample's values at random, which must not be stored by `precompute`
    at_most: int | None = None  # the most samples that an epoch can have after it


class AnyPipe:
    """The part of `Pipe` that stages and `compile` need, since they cannot import it."""

    built_tables: list[Any]  # empty until the tables are built; shared by pipes with the same table stages

    @property
    def stages(self) -> tuple["Stage", ...]:
        raise NotImplementedError


class Stage:
    # True for a source or table stage whose result depends only on its arguments and on what it reads through
    # `context.storage`. A large table may then be cached.
    is_repeatable: ClassVar[bool] = False

    @classmethod
    def stage_name(cls) -> str:
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()

    def declare(self) -> Declaration:
        return Declaration(writes_more=True)

    def describe(self) -> str:
        """Return the call that creates this stage, without defaults and secrets."""
        declared: Sequence[dataclasses.Field[Any]] = dataclasses.fields(self) if dataclasses.is_dataclass(self) else ()
        shown = []
        for item in declared:
            value = getattr(self, item.name) if item.repr else item.default
            is_default = value is item.default or (isinstance(value, str | int | float) and value == item.default)
            if not is_default:
                shown.append(f"{item.name}={_show(value)}")
        return f"{self.stage_name()}({', '.join(shown)})"

    def stage_label(self) -> str:
        """Return the name under which the stage appears in errors and profiles."""
        subject = getattr(self, "field", None)
        return f"{self.stage_name()}({subject})" if isinstance(subject, str) else self.stage_name()

    def check_beside(self, stages: Sequence["RowsStage"]) -> None:
        """Raise if this table or sample stage and the sample `stages` of its source cannot be meant together."""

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
    """A source starts a pipe with a table that has one row for each sample."""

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
        """Return the sample stages that always follow this source."""
        return ()

    def with_captions(self, names: Sequence[str]) -> Self | None:
        """Return a source with the same keys that also reads the columns `names`, for a preview. None is no change."""
        return None


class Combiner(Stage):
    """A combiner starts a pipe from other pipes."""

    sources: Sequence[AnyPipe]
    names: Sequence[str] | None = None  # the sources' names in a ledger
    unit: str | None = None  # the column whose total the weights of `schedule` divide, instead of the samples

    def quotas(self, sizes: Sequence[int]) -> list[int]:
        """Return the number of samples that an epoch draws from each source."""
        raise NotImplementedError

    def schedule(self) -> Mapping[float, Sequence[float]]:
        """Return the sources' weights at fractions of the epoch. With several, or a `unit`, they redivide `quotas`."""
        return {}

    def wants(self, source: int) -> bool:
        """Return False if the source is meant to contribute no samples."""
        return True

    def weight_kind(self, source: int) -> Literal["passes", "count", "share"]:
        """Return the unit of a source's quota, which decides how much is left when the data changes mid-epoch."""
        return "passes"


class TableStage(Stage):
    """A table stage runs once on the table, at start-up."""

    adds_columns_only: ClassVar[bool] = False

    def apply(self, table: Table, context: TableContext) -> Table:
        raise NotImplementedError

    def for_sources(self, sizes: Sequence[int]) -> Sequence[Self]:
        """Return the stage to apply to each source of a mix."""
        return [self] * len(sizes)

    def excluded_reports(self, storage: Storage, source: int) -> list[dict[str, Any]]:
        """Return the check report lines of the samples that it excludes, so that earlier stages accept those."""
        return []

    def ignored_files(self) -> PathPatterns | None:
        """Return the files that the source must not list."""
        return None

    def check_result(self, sources: Sequence[tuple[Table, TableContext]]) -> None:
        """Raise if the stage cannot have done what was meant, once the tables of all sources are built."""

    def check_follows(self, earlier: Sequence["RowsStage"]) -> None:
        """Raise if this stage reads a field that an `earlier` sample stage writes. Table stages always run first."""
        reads = [name for name in self.declare().reads or () if name != POSITION]  # even "*" does not load that
        for stage in earlier:
            if isinstance(stage, VariantsStage) and getattr(self, "field", None) in stage.declare().writes:
                raise stage.table_error(self)
            if any(matching(pattern, reads) for pattern in stage.declare().writes):
                raise self.ordering_error(stage)

    def ordering_error(self, earlier: Stage) -> RecipeError:
        if isinstance(earlier, VariantsStage):
            return earlier.table_error(self)
        return RecipeError(
            f"{self.stage_name()} runs on the table, at start, and cannot see what {earlier.stage_name()} loads or "
            "changes. Move it before that stage; for shapes and small stored values use probe, and to drop samples "
            "by their tensors use `latentpipes check` with exclude."
        )


@dataclass(frozen=True)
class OrderSettings:
    """The combined arguments of `shuffle`, `batch` and `pack`. The plan turns them into an order."""

    shuffle: bool = False
    window: int | None = None
    size: int | None = None
    by: str | Sequence[str] | None = None
    sizes: Mapping[Any, int] | Callable[[Any], int] | None = None
    drop_last: bool | None = None
    apart: str | Sequence[str] | None = None
    per_rank: bool | None = None
    budget: float | None = None
    cost: str | None = None
    packing: Packing | None = None


class OrderStage(Stage):
    """An order stage decides the order and grouping of samples. Its position in the chain does not matter."""

    def order_settings(self) -> Mapping[str, Any]:
        """Return values for fields of `OrderSettings`. None leaves a field for another stage to set."""
        raise NotImplementedError


class RowsStage(Stage):
    """A rows stage runs in the workers, on all samples of a batch at once. Their tensors may still be unread."""

    works_on_batches: ClassVar[bool] = False

    def run(self, rows: Rows) -> None:
        raise NotImplementedError

    def for_table(self, table: Table, storage: Storage) -> "RowsStage":
        """Return the stage to prepare for the source that has `table`."""
        return self

    def prepared(self, storage: Storage) -> "RowsStage":
        """Return the stage to run, after reading any files that it needs once, at start-up."""
        return self

    def is_random(self) -> bool:
        return False

    def noise_key(self) -> Sequence[str]:
        """Return the names that seed this stage's draws. Saved states depend on them, so they must never change."""
        return [self.stage_name()]

    def check_steps(self, rows: Rows) -> Iterator["RowsStage"]:
        """Yield the stages that `check` runs instead of this one, so that a random draw cannot hide a fault.

        Each step runs before the next one is requested.
        """
        yield self


class VariantsStage(RowsStage):
    """A variants stage gives each sample alternatives, on one or more axes. See `core/variants.py`."""

    def axes(self, occurrence: int) -> list[Axis]:
        """Return its axes. `occurrence` is the number of earlier stages with the same noise key."""
        raise NotImplementedError

    def counts(self, axis: str, table: Table, rows: Ints) -> Ints:
        """Return the number of alternatives that each of the table's `rows` has on `axis`, which is at least 1."""
        raise NotImplementedError

    def values(self, axis: str, table: Table, rows: Ints, indices: Ints) -> list[Any]:
        """Return the alternative that each of the table's `rows` has at its index on `axis`."""
        raise NotImplementedError

    def table_error(self, reader: Stage | None = None) -> RecipeError:
        """Return the error for a stage, or else a user's function, that looks for this stage's column in the table."""
        return RecipeError(
            f"{reader.describe() if reader else 'a function'} works on the table and cannot read what "
            f"{self.describe()} picks, because a sample's variants share one row and one bucket. Give it other "
            "columns and put it first, or make a sample of each alternative with explode."
        )


class FiniteStage(RowsStage):
    """A finite stage checks fields for NaN and Inf, or turns off the pipe's automatic checks."""

    automatic: bool

    def opts_out(self) -> bool:
        raise NotImplementedError


def is_automatic(stage: Stage) -> bool:
    """Tell whether `stage` is a check or a padding that a recipe added. Fingerprints ignore such a stage."""
    return stage.declare().automatic or (isinstance(stage, FiniteStage) and stage.automatic)


class SampleStage(RowsStage):
    """Subclass this as a frozen dataclass with `__call__(self, sample)`, and chain it with `.then`.

    It gets a dict with plain tensors and returns the new sample. Add the parameter `rng` to get the
    sample's `Rng`.
    """

    def run(self, rows: Rows) -> None:
        rows.replace(apply_function(self, self.stage_label(), rows.samples(), rows))  # type: ignore[arg-type]

    def declare(self) -> Declaration:
        return Declaration(writes_more=True, needs_values=True)

    def is_random(self) -> bool:
        return wants_rng(self)  # type: ignore[arg-type]


class BatchStage(SampleStage):
    """A batch stage is like a `SampleStage`, but it gets the collated batch, in the trainer's process."""


class CollateStage(Stage):
    """A collate stage decides how samples become a batch."""

    def collation(self) -> Collation:
        raise NotImplementedError


class DeviceStage(Stage):
    """A device stage pins the collated batch or, if it sets `moves`, moves it to `device`."""

    moves: ClassVar[bool] = False
    device: Device

    def last_stages(self) -> Sequence[RowsStage]:
        """Return the stages to run on the batch once it is on the device."""
        return ()
