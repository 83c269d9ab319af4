"""The `join` stage adds columns from a second table."""

from contextlib import suppress
from dataclasses import KW_ONLY, dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.arguments import as_list
from ...core.context import Missing, TableContext
from ...core.spelling import spelled_as
from ...core.stage import AnyPipe, Declaration, TableStage
from ...core.table import JOINED, KEY, LINE, MANIFEST, Table, forward_slashes, rows_where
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
            other_name = other.origin_name()
            names = other.names if self.columns is None else list(self.columns)
            names = [*names, *(other.row_columns[name] for name in names if name in other.row_columns)]
        else:
            other = self._read(context.storage, self.path, as_list(self.other_on or self.on))
            other_name = format_list([path_text.redact(path_text.normalize(path)) for path in as_list(self.path)])
            names = other.names
        key = self.other_on or self.on
        match = None if key is not None or self.by_line else self._name_match(table, other, context, other_name)
        if match is not None:
            table, indices = self._by_key(table, other, context, match.ours, match.theirs, other_name, match.column)
            names = [name for name in names if name != match.column or name not in table.names]
        elif self.on is None or key is None:
            self.require(
                table.complete and other.complete,
                "samples were left out before it, so lines no longer pair. Join first, or give `on`",
            )
            if len(other) != len(table):
                cause = (
                    f"it has {len(other):,} records, and {table.origin_name()} has {len(table):,}. "
                    "They are paired by line, so make them match."
                )
                raise SampleError(cause, file=other_name, kind="index", stage=context.stage)
            indices = None
        else:
            ours, theirs = self._key_columns(table, other, self.on, key, other_name)
            table, indices = self._by_key(table, other, context, ours, theirs, other_name, key)

        def aligned(name: str) -> pa.Array:
            return other.stored(name) if indices is None else other.stored(name).take(indices)

        origin = {JOINED_AS: ""}
        if other.has(LINE):  # kept for errors about a cell
            prefix = f"{JOINED}{sum(name.startswith(JOINED) for name in table.data.column_names)}"
            origin = {JOINED_AS: prefix, JOINED_FROM: path_text.redact(other.origin)}
            for name in (MANIFEST, LINE):
                table = table.with_column(prefix + name, aligned(name))
        for name in dict.fromkeys(names):
            if name != key or self.on is None:
                values = aligned(name)
                is_known = name in other.row_columns.values() and name in table.names and values == table.stored(name)
                self.require(name not in table.names or is_known, f"both tables have a column {name!r}. Give `columns`")
                table = table.with_column_of(other, name, values)
                table = table.with_metadata(name, (other.data.field(name).metadata or {}) | origin)
        return table

    def _key_columns(
        self, table: Table, other: Table, on: str, other_on: str, other_name: str
    ) -> tuple[pa.Array, pa.Array]:
        """Return the keys of both sides as text, with the samples' keys spelled as `other` spells them."""
        for label, name, side in (("this pipe", on, table), (other_name, other_on, other)):
            if name != KEY and not side.has(name):
                raise RecipeError(
                    f"join: {label} has no column {name!r}, only {format_list(side.names)}. "
                    f"`on` names this pipe's column, and `other_on` the one in {other_name}."
                )
        ours, theirs = table.text(on), other.text(other_on)
        if on in table.roots:
            theirs = forward_slashes(theirs)
        unknown = pc.invert(pc.is_in(ours, value_set=theirs))
        if pc.any(unknown).as_py():
            respelled = spelled_as(ours.filter(unknown), theirs, are_files=on in table.roots)
            ours = pc.coalesce(pc.replace_with_mask(ours, unknown, respelled), ours)
        return ours, theirs

    def _name_match(self, table: Table, other: Table, context: TableContext, other_name: str) -> NameMatch | None:
        """Return the column that names the samples' files, or None if matching by line is right."""
        if self.columns is not None and not isinstance(self.path, AnyPipe):
            with suppress(SampleError, RecipeError):  # the columns that were not asked for need not be readable
                whole = self._read(context.storage, self.path, self.columns, columns=None)
                other = whole if len(whole) == len(other) else other
        matches = best_name_matches(table, other)
        if not matches:
            return None
        match, *rivals = matches
        indices = pc.index_in(match.ours, value_set=match.theirs, skip_nulls=True)
        is_aligned = any(x.agrees_by_line() for x in matches)
        if any(not pc.index_in(x.ours, value_set=x.theirs, skip_nulls=True).equals(indices) for x in rivals):
            ambiguity = "another pair of columns matches them differently"
        elif match.is_numeric:
            ambiguity = "its numbers may mean something else"
        elif pc.count_distinct(match.theirs).as_py() < len(match.theirs.drop_null()):
            ambiguity = "it has some names more than once"
        elif match.looseness and len(pc.unique(match.ours)) < len(match.ours):
            ambiguity = "some of its names fit several files"
        elif indices.null_count and (is_aligned or self.missing == "error"):
            ambiguity = f"it lacks {match.ours.filter(indices.is_null())[0].as_py()!r}"
        else:
            return match
        if is_aligned or not (table.complete and other.complete):  # the caller raises for an incomplete table
            return None
        raise RecipeError(
            f"join: the column {match.column!r} of {other_name} seems to name the samples' files in another order, "
            f"but {path_text.redact(ambiguity)}. Give `on` and `other_on` to match by name, or `by_line=True` to "
            "match by line."
        )

    def _by_key(
        self,
        table: Table,
        other: Table,
        context: TableContext,
        ours: pa.Array,
        theirs: pa.Array,
        other_name: str,
        key: str,
    ) -> tuple[Table, pa.Array]:
        """Return the table with the samples that lack a record marked, and each sample's row in `other`."""
        context.reject(self._repeats(other, theirs), "keys are duplicated")
        if context.bad_files.is_collecting and table.complete:
            context.reject(self._orphans(other, theirs, ours))
        indices = pc.index_in(ours, value_set=theirs, skip_nulls=True)
        absent = np.asarray(indices.is_null())
        fix = f"Add it, or `derive` a column whose values are spelled as {key!r} is there"
        return context.handle_missing(
            table, absent, f"record in {other_name}", self.missing, table.where, if_all=fix
        ), indices

    def _repeats(self, other: Table, keys: pa.Array) -> list[SampleError]:
        errors = []
        first = pc.index_in(keys, value_set=keys, skip_nulls=True).fill_null(-1).to_numpy()
        for row in rows_where((first >= 0) & (first != np.arange(len(keys)))):
            cause = f"the key {keys[row].as_py()!r} is also in {other.where(int(first[row]))}. Keep one."
            errors.append(SampleError(cause, file=other.where(row), kind="duplicate", key=keys[row].as_py()))
        return errors

    def _orphans(self, other: Table, keys: pa.Array, used: pa.Array) -> list[SampleError]:
        cause = "no sample has the key {!r}. Add the sample, or remove the record."
        rows = rows_where(pc.invert(pc.is_in(keys, value_set=used)))
        return [SampleError(cause.format(keys[row].as_py()), file=other.where(row), kind="orphan") for row in rows]
