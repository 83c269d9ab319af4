"""Columns from a second table."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.arguments import as_list
from ...core.context import Missing, TableContext
from ...core.spelling import FORMS, not_respelled, respelled
from ...core.stage import AnyPipe, Declaration, TableStage
from ...core.table import JOINED, KEY, LINE, MANIFEST, TEXT, Table, forward_slashes
from ...errors import RecipeError, SampleError
from ...formats.manifest import check_options
from ...messages import some
from ...storage import paths as path_text
from ..sources.manifest import ManifestOptions, Paths
from .numbers import JOINED_AS, JOINED_FROM


@dataclass(frozen=True)
class Join(ManifestOptions, TableStage):
    """Add the columns of a manifest or of another pipe.

        pipe.join("scores.csv", on="path", other_on="video", columns=["score"])

    Args:
        path: the manifest, or a pipe. Of a pipe only the table counts, not its sample stages; its paths can be loaded
            here.
        on: the column to match by. Without it, records match by line, and both sides must have the same number.
        other_on: that column's name on the other side, if it differs
        missing: for a sample without a record, "error" or "drop"
        columns: the columns to add; by default all
        format, optional, names, records, encoding, delimiter, skip_rows: as for `read_manifest`
    """

    path: Paths | AnyPipe
    on: str | None = None
    other_on: str | None = None
    missing: Missing = "error"

    adds_columns_only = True
    is_repeatable = True

    def __post_init__(self) -> None:
        check_options(self.encoding, self.delimiter, self.skip_rows)
        self.require(self.on is not None or self.other_on is None, "other_on needs on")
        options = (self.format, self.optional, self.names, self.records, self.encoding, self.delimiter)
        for_files = any(options) or self.skip_rows is not None
        self.require(not (for_files and isinstance(self.path, AnyPipe)), "a pipe takes only on, other_on and columns")

    def declare(self) -> Declaration:
        return Declaration(as_list(self.on), writes_more=True)

    def apply(self, table: Table, context: TableContext) -> Table:
        if isinstance(self.path, AnyPipe):
            other, *more = context.tables_of(self.path)
            self.require(not more, "a mix has a table for each source. Join each of them, and mix afterwards")
            shown = other.where_from()
            names = other.names if self.columns is None else list(self.columns)
            names = [*names, *(other.row_columns[name] for name in names if name in other.row_columns)]
        else:
            other = self._read(context.storage, self.path, as_list(self.other_on or self.on))
            shown, names = (
                some([path_text.redact(path_text.normalize(path)) for path in as_list(self.path)]),
                other.names,
            )
        key = self.other_on or self.on
        if self.on is None or key is None:
            self.require(
                table.complete and other.complete,
                "samples were left out before it, so lines no longer pair. Join first",
            )
            if len(other) != len(table):
                cause = (
                    f"it has {len(other):,} records, and {table.where_from()} has {len(table):,}. "
                    "They are paired by line, so make them match."
                )
                raise SampleError(cause, file=shown, kind="index", stage=context.stage)
            places = None
        else:
            for side, name, own in (("this pipe", self.on, table), (shown, key, other)):
                if name != KEY and name not in own.data.column_names:
                    raise RecipeError(
                        f"join: {side} has no column {name!r}, only {some(own.names)}. "
                        f"`on` names this pipe's column, and `other_on` the one in {shown}."
                    )
            ours, theirs = table.text(self.on), other.text(key)
            if self.on in table.roots:
                theirs = forward_slashes(theirs)
            for form in FORMS:
                unknown = pc.invert(pc.is_in(ours, value_set=theirs))
                spelled = respelled(ours.filter(unknown), form)
                spelled = pc.if_else(pc.is_in(spelled, value_set=theirs.drop_null()), spelled, pa.scalar(None, TEXT))
                if self.missing == "drop":
                    context.pass_over([not_respelled(f"{shown}: {name}") for name in spelled.drop_null().to_pylist()])
                elif len(spelled):
                    ours = pc.coalesce(pc.replace_with_mask(ours, unknown, spelled), ours)
            context.refuse(self._repeats(other, theirs), "keys stand more than once")
            if context.problems is not None and table.complete:
                context.refuse(self._orphans(other, theirs, ours))
            places = pc.index_in(ours, value_set=theirs, skip_nulls=True)
            absent = places.is_null().to_numpy(zero_copy_only=False)
            fix = f"Add it, or `derive` a column whose values are spelled as {key!r} is there"
            table = context.lacking(table, absent, f"record in {shown}", self.missing, table.where, if_all=fix)
        origin = {JOINED_AS: ""}
        if LINE in other.data.column_names:  # kept for errors about a cell
            prefix = f"{JOINED}{sum(name.startswith(JOINED) for name in table.data.column_names)}"
            origin = {JOINED_AS: prefix, JOINED_FROM: path_text.redact(other.origin)}
            for name in (MANIFEST, LINE):
                values = other.stored(name) if places is None else other.stored(name).take(places)
                table = table.with_column(prefix + name, values)
        for name in dict.fromkeys(names):
            if name != key or self.on is None:
                values = other.stored(name) if places is None else other.stored(name).take(places)
                is_known = name in other.row_columns.values() and name in table.names and values == table.stored(name)
                self.require(name not in table.names or is_known, f"both tables have a column {name!r}. Give `columns`")
                table = table.with_column_of(other, name, values)
                facts = (other.data.field(name).metadata or {}) | origin
                table = _described(table, name, facts)
        return table

    def _repeats(self, other: Table, keys: pa.Array) -> list[SampleError]:
        errors = []
        first = pc.index_in(keys, value_set=keys, skip_nulls=True).fill_null(-1).to_numpy()
        for row in np.flatnonzero((first >= 0) & (first != np.arange(len(keys)))).tolist():
            cause = f"the key {keys[row].as_py()!r} also stands in {other.where(int(first[row]))}. Keep one."
            errors.append(SampleError(cause, file=other.where(row), kind="duplicate", key=keys[row].as_py()))
        return errors

    def _orphans(self, other: Table, keys: pa.Array, used: pa.Array) -> list[SampleError]:
        cause = "no sample has the key {!r}. Add the sample, or remove the record."
        rows = np.flatnonzero(~pc.is_in(keys, value_set=used).to_numpy(zero_copy_only=False)).tolist()
        return [SampleError(cause.format(keys[row].as_py()), file=other.where(row), kind="orphan") for row in rows]


def _described(table: Table, name: str, metadata: dict[bytes, str]) -> Table:
    data = table.data
    field = data.field(name).with_metadata(metadata)
    return replace(table, data=data.set_column(data.column_names.index(name), field, data[name]))
