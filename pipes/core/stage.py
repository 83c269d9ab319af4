"""The kinds of stage. A stage is a frozen dataclass: its fields are its arguments, in Python and in YAML."""

import dataclasses
import inspect
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

from typing_extensions import Self

from ..errors import RecipeError
from ..storage import Storage, paths
from .context import TableContext
from .rows import Rows
from .table import Table

Sample = dict[str, Any]
Fields = str | Sequence[str]


class Stage:
    @classmethod
    def stage_name(cls) -> str:
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()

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
    if callable(value):
        return getattr(value, "__name__", type(value).__name__)
    if isinstance(value, list):
        return f"[{', '.join([_show(item) for item in value[:8]] + ['...'] * (len(value) > 8))}]"
    if hasattr(value, "shape"):
        return f"<tensor {list(value.shape)}>"
    return repr(paths.redact(os.fspath(value)) if isinstance(value, str | os.PathLike) else value)


@dataclass(frozen=True)
class Source(Stage):
    """Starts a pipe with a table."""

    _: KW_ONLY
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    cache_dir: paths.PathLike | None = None
    cache_limit: int | str | None = None

    def __post_init__(self) -> None:
        vars(self)["_storage"] = Storage.current(self.storage_options, self.cache_dir, self.cache_limit)

    @property
    def storage(self) -> Storage:
        storage: Storage = vars(self)["_storage"]
        return storage

    def table(self, context: TableContext) -> Table:
        raise NotImplementedError

    def first_stages(self) -> Sequence["RowsStage"]:
        return ()


class TableStage(Stage):
    """Runs once, at start, on the table."""

    adds_columns_only: ClassVar[bool] = False

    def apply(self, table: Table, context: TableContext) -> Table:
        raise NotImplementedError

    def for_streams(self, sizes: Sequence[int]) -> Sequence[Self]:
        """What to apply to each source of a mix."""
        return [self] * len(sizes)

    def columns_read(self) -> Sequence[str] | None:
        """None if that cannot be known."""
        return ()


class OrderStage(Stage):
    """Says which samples come when. Where it stands in the chain makes no difference."""


class RowsStage(Stage):
    """Runs in workers, on all of a batch's samples at once. Its tensors may still be unread."""

    works_on_batches: ClassVar[bool] = False

    def run(self, rows: Rows) -> None:
        raise NotImplementedError

    def prepared(self, storage: Storage) -> Self:
        """With whatever it needs read once, at start."""
        return self

    def is_random(self) -> bool:
        return False

    def fields_written(self) -> Sequence[str]:
        return ()

    def random_name(self) -> str:
        """With the fields that it writes, this tells its draws from those of other stages."""
        return self.stage_name()


class SampleStage(RowsStage):
    """Subclass this as a frozen dataclass with `__call__(self, sample)`, and chain it with `.then`.

    It gets a dict with plain tensors and returns the new sample. Add the parameter `rng` to get the
    sample's own `Rng`.
    """

    def run(self, rows: Rows) -> None:
        rows.replace(apply_function(self, rows.samples(), rows))  # type: ignore[arg-type]

    def is_random(self) -> bool:
        return wants_rng(self)  # type: ignore[arg-type]

    insist = Stage.require  # its released name


class BatchStage(SampleStage):
    """Like `SampleStage`, but it gets the collated batch, in the trainer's process."""


def wants_rng(function: Callable[..., Any]) -> bool:
    try:
        return "rng" in inspect.signature(function).parameters
    except ValueError:  # a builtin
        return False


def apply_function(function: Callable[..., Any], values: Sequence[Any], rows: Rows) -> list[Any]:
    """A user's function of each value."""
    values = rows.loaded(values)
    if wants_rng(function):
        results = [function(value, rng=rng) for value, rng in zip(values, rows.rngs(), strict=True)]
    else:
        results = [function(value) for value in values]
    if any(result is None for result in results):
        raise RecipeError(f"{_show(function)} returned None. Return the sample; to leave samples out, use filter.")
    return results
