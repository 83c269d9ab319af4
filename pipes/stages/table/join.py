"""Columns from a second table."""

from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.arguments import as_list
from ...core.context import Missing, TableContext
from ...core.spelling import spelled_as
from ...core.stage import AnyPipe, Declaration, TableStage
from ...core.table import JOINED, KEY, LINE, MANIFEST, Table, forward_slashes
from ...errors import RecipeError, SampleError
from ...formats.manifest import check_options
from ...formats.manifest.numbers import JOINED_AS, JOINED_FROM
from ...messages import format_list
from ...storage import paths as path_text
from ..sources.manifest import ManifestOptions, Paths
from .name_columns import NameMatch, best_name_matches


@dataclass(frozen=True)
class Join(ManifestOptions, TableStage):
    """Add the columns of a manifest or of another pipe.

        pipe.join("scores.csv", on="path", other_on="video", columns=["score"])

    Args:
        path: the manifest, or a pipe. Of a pipe only the table counts, not its sample stages; its paths can be loaded
            here.
        on: the column to match by. Without it, records match by the column that names the samples' files, if there is
            one, and otherwise by line.
        other_on: that column's name on the other side, if it differs
        missing: for a sample without a record, "error" or "drop"
        by_line: match by line, whatever the columns hold. Both sides must have the same number of records.
        columns: the columns to add; by default all
        format, optional, names, records, encoding, delimiter, skip_rows, decimal: as for `read_manifest`
    """

    path: Paths | AnyPipe
    on: str | None = None
    other_on: str | None = None
    missing: Missing = "error"
    _: KW_ONLY
    by_line: bool = False

    adds_columns_only = True
    is_repeatable = True

    def __post_init__(self) -> None:
        check_options(self.encoding, self.delimiter, self.skip_rows)
        self.require(self.on is not None or self.other_on is None, "other_on needs on")
        self.require(self.on is None or not self.by_line, "give either on or by_line")
        options = (self.format, self.optional, self.names, self.records, self.encoding, self.delimiter, self.decimal)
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
                format_list([path_text.redact(path_text.normalize(path)) for path in as_list(self.path)]),
                other.names,
            )
        key = self.other_on or self.on
        match = None if key is not None or self.by_line else self._name_match(table, other, context, shown)
        if match is not None:
            table, places = self._by_key(table, other, context, match.ours, match.theirs, shown, match.column)
            names = [name for name in names if name != match.column or name not in table.names]
        elif self.on is None or key is None:
            self.require(
                table.complete and other.complete,
                "samples were left out before it, so lines no longer pair. Join first, or give `on`",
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
                        f"join: {side} has no column {name!r}, only {format_list(own.names)}. "
                        f"`on` names this pipe's column, and `other_on` the one in {shown}."
                    )
            ours, theirs = table.text(self.on), other.text(key)
            if self.on in table.roots:
                theirs = forward_slashes(theirs)
            unknown = pc.invert(pc.is_in(ours, value_set=theirs))
            if pc.any(unknown).as_py():
                respelled = spelled_as(ours.filter(unknown), theirs, are_files=self.on in table.roots)
                ours = pc.coalesce(pc.replace_with_mask(ours, unknown, respelled), ours)
            table, places = self._by_key(table, other, context, ours, theirs, shown, key)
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

    def _name_match(self, table: Table, other: Table, context: TableContext, shown: str) -> NameMatch | None:
        """Return the column that names the samples' files, or None if matching by line is right."""
        if self.columns is not None and not isinstance(self.path, AnyPipe):
            with suppress(SampleError, RecipeError):  # the columns that were not asked for need not be readable
                whole = self._read(context.storage, self.path, self.columns, columns=None)
                other = whole if len(whole) == len(other) else other
        matches = best_name_matches(table, other)
        if not matches:
            return None
        match, *rivals = matches
        places = pc.index_in(match.ours, value_set=match.theirs, skip_nulls=True)
        is_aligned = any(x.agrees_by_line() for x in matches)
        if any(not pc.index_in(x.ours, value_set=x.theirs, skip_nulls=True).equals(places) for x in rivals):
            doubt = "another pair of columns matches them differently"
        elif match.is_numeric:
            doubt = "its numbers may mean something else"
        elif pc.count_distinct(match.theirs).as_py() < len(match.theirs.drop_null()):
            doubt = "it has some names more than once"
        elif match.looseness and len(pc.unique(match.ours)) < len(match.ours):
            doubt = "some of its names fit several files"
        elif places.null_count and (is_aligned or self.missing == "error"):
            doubt = f"it lacks {match.ours.filter(places.is_null())[0].as_py()!r}"
        else:
            return match
        if is_aligned or not (table.complete and other.complete):  # the caller raises for an incomplete table
            return None
        raise RecipeError(
            f"join: the column {match.column!r} of {shown} seems to name the samples' files in another order, but "
            f"{path_text.redact(doubt)}. Give `on` and `other_on` to match by name, or `by_line=True` to match by line."
        )

    def _by_key(
        self, table: Table, other: Table, context: TableContext, ours: pa.Array, theirs: pa.Array, shown: str, key: str
    ) -> tuple[Table, pa.Array]:
        """Return the table with the samples that lack a record marked, and each sample's row in `other`."""
        context.refuse(self._repeats(other, theirs), "keys stand more than once")
        if context.bad_files.is_collecting and table.complete:
            context.refuse(self._orphans(other, theirs, ours))
        places = pc.index_in(ours, value_set=theirs, skip_nulls=True)
        absent = places.is_null().to_numpy(zero_copy_only=False)
        fix = f"Add it, or `derive` a column whose values are spelled as {key!r} is there"
        return context.lacking(table, absent, f"record in {shown}", self.missing, table.where, if_all=fix), places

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
