"""Tables that people keep in files."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.arguments import as_list
from ...core.context import Missing, TableContext
from ...core.listing import expand
from ...core.stage import Fields, Source, TableStage
from ...core.table import KEY, MANIFEST, NAME, ROW, TEXT, Table, forward_slashes, shard_columns
from ...errors import RecipeError, SampleError
from ...formats.manifest import read_manifest
from ...messages import some
from ...storage import Storage
from ...storage import paths as path_text

Format = Literal["jsonl", "json", "csv", "tsv", "parquet", "lines"]
Paths = path_text.PathLike | Sequence[path_text.PathLike]


@dataclass(frozen=True, kw_only=True)
class _Manifest:
    format: Format | None = None
    columns: Sequence[str] | None = None
    optional: Sequence[str] = ()
    names: Sequence[str] | None = None
    records: str | None = None

    def _read(self, storage: Storage, where: Paths) -> Table:
        found = [expand(storage, path_text.normalize(path)) for path in as_list(where)]
        files = list(dict.fromkeys(path_text.join(root, name) for root, names in found for name in names))
        if not files:
            raise RecipeError("no manifest is given.")
        root = found[0][0]
        while root != "/" and not all(file.startswith(f"{root}/") for file in files):
            root = path_text.parent(root)

        def read(path: str) -> pa.Table:
            options = {name: getattr(self, name) for name in _Manifest.__dataclass_fields__}
            return read_manifest(storage.open(path), **options)

        parts = storage.each(read, files, root)
        names = [file.removeprefix(root).lstrip("/") for file in files]
        manifests, rows = shard_columns(names, [len(part) for part in parts])
        data = _concatenated(parts).append_column(NAME, manifests).append_column(ROW, rows)
        return Table(data.append_column(MANIFEST, manifests), root)


def _concatenated(parts: Sequence[pa.Table]) -> pa.Table:
    """Where files disagree on a column's type, it becomes text, as it does within a file."""
    for name in {name for part in parts for name in part.column_names}:
        kinds = {part[name].type for part in parts if name in part.column_names} - {pa.null()}
        numeric = all(pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in kinds)
        if len(kinds) > 1 and not numeric:
            nested = any(isinstance(kind, pa.JsonType) or pa.types.is_nested(kind) for kind in kinds)
            parts = [_retyped(part, name, nested) if name in part.column_names else part for part in parts]
    try:
        return pa.concat_tables(parts, promote_options="permissive").combine_chunks()
    except pa.ArrowException as error:
        raise RecipeError(f"the manifests' columns do not fit together ({error}). Give `columns`.") from None


def _retyped(part: pa.Table, name: str, as_json: bool) -> pa.Table:
    column = part[name]
    if not as_json:
        column = column.cast(TEXT)
    elif not isinstance(column.type, pa.JsonType):
        texts = [None if value is None else json.dumps(value, default=str) for value in column.to_pylist()]
        column = pa.array(texts, pa.json_())
    return part.set_column(part.column_names.index(name), name, column)


def _beside_manifest(table: Table, names: pa.Array) -> pa.Array:
    """Paths that count from each record's manifest, made to count from the folder that holds all manifests."""
    codes, manifests = table.codes(MANIFEST)
    folders = [name[: name.rfind("/") + 1] for name in manifests]
    if not any(folders):
        return names
    joined = pc.binary_join_element_wise(pa.array(folders, TEXT).take(codes), names, pa.scalar("", TEXT))
    return pc.if_else(pc.match_substring_regex(names, r"^(/|[A-Za-z][A-Za-z0-9+.-]+://)"), names, joined)


@dataclass(frozen=True)
class ReadManifest(_Manifest, Source):
    """One sample for each record of a manifest: one file, a glob, or a list of either.

    `format` comes from the file's ending unless given. `columns` must be there and `optional` may be; with
    neither, all are kept, in lower case. `names` names the columns of a plain list or of headerless rows, and
    `records` is the key of the array inside a JSON object. The columns `paths` hold paths, relative to `root`
    (default: each manifest's folder). `key` is the column that identifies a sample (default: file and record
    number). `folder_to` adds a column with the folder of each record's manifest.
    """

    path: Paths
    key: str | None = None
    paths: Fields = ()
    root: path_text.PathLike | None = None
    folder_to: str | None = None

    def table(self, context: TableContext) -> Table:
        table = self._read(context.storage, self.path)
        if not len(table):
            raise RecipeError(f"{self.describe()}: the manifest has no records.")
        for name in as_list(self.paths):
            names = forward_slashes(table.text(name))
            if self.root is None:
                table = table.with_column(name, _beside_manifest(table, names), table.origin)
            else:
                table = table.with_column(name, names, path_text.normalize(self.root))
        if self.folder_to is not None:
            manifests = table.stored(MANIFEST)
            folders = [path_text.parent(path_text.join(table.origin, name)) for name in table.codes(MANIFEST)[1]]
            table = table.with_column(self.folder_to, pa.DictionaryArray.from_arrays(manifests.indices, folders))
        if self.key is None:
            return table
        keys = table.text(self.key)
        empty = keys.is_null().to_numpy(zero_copy_only=False)
        if empty.any():
            keys = pc.coalesce(keys, table.text(KEY))
            rows = np.flatnonzero(empty)
            cause = f"the record has no {self.key!r}. Fill it in, or remove the record."
            errors = [
                SampleError(cause, file=table.where(row), kind="missing_key", key=key)
                for row, key in zip(rows.tolist(), table.keys(rows), strict=True)
            ]
            context.refuse(errors, "records have no key")
        table = table.with_column(NAME, forward_slashes(keys)).marked(empty)
        return replace(table, data=table.data.drop_columns([ROW]))


@dataclass(frozen=True)
class Join(_Manifest, TableStage):
    """Add the columns of another manifest: by line, or by the column `on` (`other_on` there, if it differs).

    The other arguments are those of `read_manifest`. By line, both must have the same number of records.
    """

    path: Paths
    on: str | None = None
    other_on: str | None = None
    missing: Missing = "error"

    adds_columns_only = True

    def __post_init__(self) -> None:
        self.require(self.on is not None or self.other_on is None, "other_on needs on")

    def columns_read(self) -> Sequence[str]:
        return as_list(self.on)

    def apply(self, table: Table, context: TableContext) -> Table:
        other = self._read(context.storage, self.path)
        shown = some([path_text.redact(path_text.normalize(path)) for path in as_list(self.path)])
        key = self.other_on or self.on
        if self.on is None or key is None:
            self.require(table.complete, "samples were left out before it, so lines no longer pair. Join first")
            if len(other) != len(table):
                cause = (
                    f"it has {len(other):,} records, and {table.source()} has {len(table):,}. "
                    "They are paired by line, so make them match."
                )
                raise SampleError(cause, file=shown, kind="index", stage=context.stage)
            data = other.data
        else:
            ours, theirs = table.text(self.on), other.text(key)
            if self.on in table.roots:
                theirs = forward_slashes(theirs)
            context.refuse(self._repeats(other, theirs), "keys stand more than once")
            if context.problems is not None and table.complete:
                context.refuse(self._orphans(other, theirs, ours))
            places = pc.index_in(ours, value_set=theirs, skip_nulls=True)
            data = other.data.take(places)
            absent = places.is_null().to_numpy(zero_copy_only=False)
            table = context.lacking(table, absent, f"record in {shown}", self.missing, table.where)
        for name in other.names:
            if name != key or self.on is None:
                self.require(name not in table.names, f"both tables have a column {name!r}. Give `columns`")
                table = table.with_column(name, data[name])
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
