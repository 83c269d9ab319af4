"""Stages that name and arrange fields, without copying or reading any values."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...core.arguments import as_list
from ...core.names import is_glob
from ...core.rows import ABSENT, WHOLE, Rows, channel_dim
from ...core.stage import Declaration, Fields, RowsStage
from ...errors import RecipeError, SampleError
from ...tensors.columns import Column, Nested
from ...tensors.tree import Group, children


@dataclass(frozen=True, init=False)
class Select(RowsStage):
    """Choose the fields of a sample, and their names. Fields that are not selected are never read.

        pipe.select("latents", images="image")
        pipe.select(("latents", "labels"))

    Args:
        fields: the fields to keep, as names or globs. One tuple, list or dict alone is the whole sample.
        named: new names, each for a field, or for fields nested in dicts, lists and tuples. In a list or tuple a glob
            expands to its matches, in numeric order.

    YAML writes a tuple as `{tuple: [...]}`, and both kinds together as `[latents, {images: image}]`. Six fields are
    always available: `__key__`, the sample's key; `__source__`, its source in a mix; `__padding__`, true for a repeat
    that only keeps ranks in step; `__step__`, the optimizer step, counted over all epochs; `__slot__`, the sample's
    place in that step; and `__step_size__`, the step's samples on all ranks together, without padding.
    """

    fields: tuple[Any, ...]
    named: Mapping[str, Any]

    works_on_batches = True

    def __init__(self, /, *fields: Any, **named: Any) -> None:
        named = {name: item for given in fields if isinstance(given, Mapping) for name, item in given.items()} | named
        fields = tuple(given for given in fields if not isinstance(given, Mapping))
        if set(named) == {"tuple"} and isinstance(named["tuple"], list) and not fields:
            fields, named = (tuple(named["tuple"]),), {}
        object.__setattr__(self, "fields", fields)
        object.__setattr__(self, "named", named)
        self.require(fields or named, "name the fields to keep")
        flat = all(isinstance(name, str) for name in fields)
        self.require(flat or (len(fields) == 1 and not named), "a list or tuple needs a name, unless it is alone")

    def describe(self) -> str:
        shown = [*map(repr, self.fields), *(f"{name}={value!r}" for name, value in self.named.items())]
        return f"select({', '.join(shown)})"

    def declare(self) -> Declaration:
        items = [*self.fields, *self.named.values()]
        nests = not all(isinstance(item, str) for item in items)
        writes = [name for name, source in self.named.items() if source != name]
        return Declaration(None if nests else items, writes, arranges=True, closes=nests)

    def run(self, rows: Rows) -> None:
        if all(isinstance(name, str) for name in self.fields):
            names = rows.names(self.fields) if self.named else rows.require_names(self.fields)
            layout = {name: name for name in names} | dict(self.named)
        else:
            layout = {WHOLE: self.fields[0]}
        modes = rows.moved_modes("*", "*")
        rows.columns = {
            name: self._column(rows, modes, item, "" if name == WHOLE else name, top=True)
            for name, item in layout.items()
        }
        rows.modes = modes

    def _column(self, rows: Rows, modes: dict[str, Any], item: Any, path: str, top: bool = False) -> Sequence[Any]:
        """Return the column for `item`, and add the `collate_as` hints of the fields that it uses to `modes`."""
        if isinstance(item, str):
            names = rows.names([item]) if is_glob(item) else [item]
            self.require(len(names) == 1, f"{item!r} must match one field, not {names}")
            modes.update(rows.moved_modes(names[0], path))
            column = rows[names[0]]
            if not top and not isinstance(column, Column) and any(value is ABSENT for value in column):
                raise SampleError(f"some samples have {names[0]!r} and others do not.", kind="missing_key")
            return column
        if isinstance(item, Mapping) and set(item) == {"tuple"} and isinstance(item["tuple"], list):
            item = tuple(item["tuple"])
        if isinstance(item, Mapping):
            parts = [self._column(rows, modes, child, child_path) for _, child_path, child in children(item, path)]
            return Nested(parts, len(rows), dict, list(item))
        if not isinstance(item, list | tuple):
            raise RecipeError(f"{self.describe()}: {item!r} is neither a field's name nor a dict, list or tuple.")
        items = [name for entry in item for name in (rows.names([entry]) if isinstance(entry, str) else [entry])]
        parts = [self._column(rows, modes, child, child_path) for _, child_path, child in children(items, path)]
        return Nested(parts, len(rows), tuple if isinstance(item, tuple) else Group, list(range(len(items))))


@dataclass(frozen=True)
class Drop(RowsStage):
    """Remove fields. A field that is still unread is then never read.

        pipe.drop("debug_*")

    Args:
        fields: names or globs
    """

    fields: Fields

    works_on_batches = True

    def declare(self) -> Declaration:
        return Declaration((), arranges=True)

    def run(self, rows: Rows) -> None:
        for name in rows.names(as_list(self.fields)):
            rows[name]  # raises for an unknown field
            rows.columns.pop(name, None)


@dataclass(frozen=True)
class Rename(RowsStage):
    """Change the names of many fields by one rule.

        pipe.rename("^varlen_")

    Args:
        pattern: a regular expression, searched for in every field's name
        replacement: the text that replaces each match
    """

    pattern: str
    replacement: str = ""

    works_on_batches = True

    def __post_init__(self) -> None:
        try:
            re.sub(self.pattern, self.replacement, "")
        except re.error as error:
            raise RecipeError(f"{self.describe()}: {error}.") from None

    def declare(self) -> Declaration:
        return Declaration(writes_more=True, arranges=True)

    def run(self, rows: Rows) -> None:
        self.require(WHOLE not in rows.columns, "the sample is no longer a dict here")
        columns: dict[str, Sequence[Any]] = {}
        modes = rows.moved_modes("*", "*")
        for old, values in rows.columns.items():
            new = re.sub(self.pattern, self.replacement, old)
            if new in columns:  # fine if no sample has both, as with a shape in the name
                pairs = list(zip(columns[new], values, strict=True))
                self.require(all(a is ABSENT or b is ABSENT for a, b in pairs), f"two fields would be {new!r}")
                values = [b if a is ABSENT else a for a, b in pairs]
            columns[new] = values
            modes |= rows.moved_modes(old, new)
        rows.columns, rows.modes = columns, modes


@dataclass(frozen=True)
class ShapeOf(RowsStage):
    """Give a model the sizes of a tensor as numbers.

        pipe.shape_of("latents", "size", {"frames": 1, "height": 2, "width": 3})

    Args:
        field: the tensor
        to: the field for a dict of the sizes
        dims: a mapping from each name in that dict to a dimension
    """

    field: str
    to: str
    dims: Mapping[str, int]

    def declare(self) -> Declaration:
        return Declaration([self.field], [self.to])

    def run(self, rows: Rows) -> None:
        shapes = [value.shape for value in rows.tensors(self.field)]
        rows[self.to] = [{name: s[channel_dim(s, dim)] for name, dim in self.dims.items()} for s in shapes]
