"""The stages that say how samples become a batch."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from ...core.names import is_glob
from ...core.rows import WHOLE, Rows
from ...core.stage import RowsStage, Stage
from ...errors import RecipeError
from ...execute.collator import Allocate, Collator, mode_of
from ...messages import suggest
from ...tensors.dtypes import Dtypes
from ...tensors.lazy import Lazy
from ...tensors.tree import leaves, tensors

Mode = Literal["stack", "cat", "pad", "list"]
Modes = Mode | Mapping[str, Mode]


@dataclass(frozen=True)
class CollateAs(RowsStage):
    """Say how `collate` treats fields unless it is told otherwise, so that a recipe can end with samples."""

    mode: Modes

    def run(self, rows: Rows) -> None:
        for pattern, mode in ({"*": self.mode} if isinstance(self.mode, str) else self.mode).items():
            _check_paths([] if is_glob(pattern) else [pattern], rows)
            rows.modes |= dict.fromkeys(["*"] if pattern == "*" else rows.names([pattern]), mode)


@dataclass(frozen=True)
class Collate(Stage):
    """Make the batch. A pipe without this stage gets the default one.

    `mode` is for all fields, or maps names, dotted paths and globs to modes: "stack" (the default), "cat" on
    the first dimension, "list", or "pad" along `pad_dim` with `pad_value`, which adds `<field>_mask`, true
    where there is data; both may be mappings by field. Dicts, tuples and lists of tensors are collated item by
    item, numbers become tensors, and anything else a list.
    """

    mode: Modes | None = None
    _: KW_ONLY
    pad_dim: int | Mapping[str, int] = 0
    pad_value: float | Mapping[str, float] = 0

    def _told(self) -> Mapping[str, str]:
        return self.mode if isinstance(self.mode, Mapping) else {"*": self.mode} if self.mode else {}

    def _settles(self, hints: Sequence[Mapping[str, str]], fields: Iterable[str]) -> bool:
        """Whether each field gets one mode, whichever of a mix's sources gives the hints."""
        told, paths = self._told(), {*fields, *(path for own in hints for path in own)} - {"*"}
        return all(len({mode_of(path, told, own, _default(told, own)) for own in hints}) == 1 for path in paths)

    def run(self, rows: Rows, allocate: Allocate, dtypes: Dtypes) -> Any:
        """`dtypes` is a later cast, applied on the way."""
        told = self._told()
        for names in ([name for name in told if not is_glob(name)], self.pad_dim, self.pad_value):
            _check_paths(names if isinstance(names, Iterable) else (), rows)
        for name in dtypes if isinstance(dtypes, Mapping) else ():
            if name not in rows.columns:
                rows[name.removesuffix("_mask")]  # refuses an unknown one
        collator = Collator(told, rows.modes, self.pad_dim, self.pad_value, allocate, dtypes)
        default = _default(told, rows.modes)
        lazy = (x for column in rows.columns.values() for value in column for _, x in tensors(value))
        with rows.storage.prefetch(span for x in lazy if isinstance(x, Lazy) for span in x.ranges()):
            if WHOLE in rows.columns:
                return collator.column(rows[WHOLE], "", "", default)
            return collator.fields(rows.columns, "", "", default)


def _default(told: Mapping[str, str], hints: Mapping[str, str]) -> str:
    return told.get("*") or hints.get("*", "stack")


def _check_paths(paths: Iterable[str], rows: Rows) -> None:
    for path in paths:
        if path not in rows.columns:
            known = dict.fromkeys(inner for sample in rows.samples() for inner, _ in leaves(sample))
            if not any(f"{inner}.".startswith(f"{path}.") for inner in known):
                raise RecipeError(f"there is no field {path!r}. {suggest(path, known)}")
