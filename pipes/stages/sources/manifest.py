"""Defines the source for manifests, which are files with one record per sample."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc
from typing_extensions import Self

from ...core.arguments import as_list
from ...core.cells import python_values
from ...core.context import TableContext
from ...core.identity import with_groups, with_keys
from ...core.json_type import JSON, is_json
from ...core.listing import expand
from ...core.shard_names import is_leftover, require_whole_sets
from ...core.shards import shard_columns
from ...core.stage import Fields, Source
from ...core.table import MANIFEST, NAME, ROW, SPLIT, TEXT, Table, forward_slashes
from ...errors import RecipeError
from ...formats.manifest import check_options, read_manifest
from ...storage import Storage
from ...storage import paths as path_text

ManifestFormat = Literal["jsonl", "json", "csv", "tsv", "parquet", "lines"]
Paths = path_text.PathLike | Sequence[path_text.PathLike]


@dataclass(frozen=True, kw_only=True)
class ManifestOptions:
    """Holds the arguments that `read_manifest` and `join` share."""

    format: ManifestFormat | None = None
    columns: Sequence[str] | None = None
    optional: Sequence[str] = ()
    names: Sequence[str] | None = None
    records: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    skip_rows: int | None = None
    decimal: Literal[".", ","] | None = None

    def _read(self, storage: Storage, where: Paths, expected: Sequence[str], **overrides: Any) -> Table:
        """Read the manifests at `where`. The `expected` columns, which the stage needs, identify the header."""
        globs = list(map(path_text.normalize, as_list(where)))
        found = [expand(storage, glob) for glob in globs]
        named = [(root, name) for root, names in found for name in names]
        kept = [(root, name) for root, name in named if not (name.endswith(".parquet") and is_leftover(name, globs))]
        files = list(dict.fromkeys(path_text.join(root, name) for root, name in kept or named))
        if not files:
            raise RecipeError("no manifest is given.")
        root = found[0][0]
        while root != "/" and not all(file.startswith(f"{root}/") for file in files):
            root = path_text.parent(root)

        def read(path: str) -> pa.Table:
            options = {name: getattr(self, name) for name in ManifestOptions.__dataclass_fields__}
            return read_manifest(storage.open(path), expected=expected, **(options | overrides))

        parts = storage.each(read, files)
        names = [file.removeprefix(root).lstrip("/") for file in files]
        manifests, rows = shard_columns(names, [len(part) for part in parts])
        data = _concatenated(parts).append_column(NAME, manifests).append_column(ROW, rows)
        return Table(data.append_column(MANIFEST, manifests), root)


def _concatenated(parts: Sequence[pa.Table]) -> pa.Table:
    """Concatenate manifests. A column whose type differs between them becomes text, as it does within one file."""
    for name in {name for part in parts for name in part.column_names}:
        fields = [part.field(name) for part in parts if name in part.column_names]
        if any(field.metadata != fields[0].metadata for field in fields):  # only some have decimal commas
            parts = [_without_metadata(part, name) if name in part.column_names else part for part in parts]
        kinds = {field.type for field in fields} - {pa.null()}
        numeric = all(pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in kinds)
        if len(kinds) > 1 and not numeric:
            nested = any(is_json(kind) or pa.types.is_nested(kind) for kind in kinds)
            parts = [retyped(part, name, nested) if name in part.column_names else part for part in parts]
    try:
        return pa.concat_tables(parts, promote_options="permissive").combine_chunks()
    except pa.ArrowException as error:
        raise RecipeError(f"the manifests' columns do not fit together ({error}). Give `columns`.") from None


def _without_metadata(part: pa.Table, name: str) -> pa.Table:
    return part.set_column(part.column_names.index(name), name, part[name])


def retyped(part: pa.Table, name: str, as_json: bool) -> pa.Table:
    """Convert a column to text or to JSON, which can hold the values of any other file too."""
    column = part[name]
    if not as_json:
        column = Table(part, "").text(name)
    elif not is_json(column.type):
        texts = [None if value is None else json.dumps(value, default=str) for value in python_values(name, column)]
        column = pa.ExtensionArray.from_storage(JSON, pa.array(texts, pa.string()))
    return part.set_column(part.column_names.index(name), name, column)


def _beside_manifest(table: Table, names: pa.Array) -> pa.Array:
    """Make paths that are relative to each record's manifest relative to the folder that holds all manifests."""
    codes, manifests = table.codes(MANIFEST)
    folders = [name[: name.rfind("/") + 1] for name in manifests]
    if not any(folders):
        return names
    joined = pc.binary_join_element_wise(pa.array(folders, TEXT).take(codes), names, pa.scalar("", TEXT))
    return pc.if_else(pc.match_substring_regex(names, r"^(/|[A-Za-z][A-Za-z0-9+.-]+://)"), names, joined)


@dataclass(frozen=True)
class ReadManifest(ManifestOptions, Source):
    """Make one sample of each record of a CSV, JSON, JSON Lines or Parquet file, or of a plain list.

        lp.read_manifest("data/clips.csv", key="video", paths="video")

    Args:
        path: one file, a glob, or a list of either
        key: the column that identifies a sample; by default its first path, or else its content
        paths: the columns that hold paths. `split` keeps the records with the same first path on one side.
        root: what those are relative to; by default each manifest's folder
        folder_to: a column to add, with the folder of each record's manifest
        format: by default it is detected from the file's extension
        columns: columns that must be there. With neither this nor `optional`, all are kept, in lower case.
        optional: columns that may be there
        names: names for the columns of a plain list, of rows without a header, or of the keys of a JSON object
        records: the key of the records inside a JSON object
        encoding: such as "cp1252", for a file that is neither UTF-8 nor UTF-16 with a byte order mark
        delimiter: for a CSV file in which it cannot be detected
        skip_rows: the number of lines above the header
        decimal: the decimal mark, for numbers such as 1.920. Numbers in cells are then spelled as in Python.

    An error says when one of the last four is needed.
    """

    path: Paths
    key: str | None = None
    paths: Fields = ()
    root: path_text.PathLike | None = None
    folder_to: str | None = None

    is_repeatable = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_options(self.encoding, self.delimiter, self.skip_rows)

    def table(self, context: TableContext) -> Table:
        hides_split = self.columns is not None and "split" not in map(str.lower, (*self.columns, *self.optional))
        optional = [*self.optional, *["split"] * hides_split]
        table = self._read(context.storage, self.path, [*as_list(self.key), *as_list(self.paths)], optional=optional)
        globs = list(map(path_text.normalize, as_list(self.path)))
        require_whole_sets(context, table.origin, table.codes(MANIFEST)[1], globs)
        if hides_split:
            table = table.with_column(SPLIT, table.stored("split")).without("split")
        if not len(table):
            raise RecipeError(f"{self.describe()}: the manifest has no records.")
        path_columns, content = as_list(self.paths), table.names
        table = replace(table, identifying=path_columns or content)
        table = with_groups(table, path_columns, None if self.root is None else path_text.normalize(self.root))
        for name in path_columns:
            names = forward_slashes(table.text(name))
            if self.root is None:
                table = table.with_column(name, _beside_manifest(table, names), table.origin)
            else:
                table = table.with_column(name, names, path_text.normalize(self.root))
        if self.folder_to is not None:
            manifests = table.stored(MANIFEST)
            folders = [path_text.parent(path_text.join(table.origin, name)) for name in table.codes(MANIFEST)[1]]
            table = table.with_column(self.folder_to, pa.DictionaryArray.from_arrays(manifests.indices, folders))
        return with_keys(table if self.key is None else context.with_key_column(table, self.key), path_columns, content)

    def with_captions(self, names: Sequence[str]) -> Self | None:
        unread = self.columns is not None and not set(names) & set(self.columns)
        return replace(self, optional=names, paths=()) if unread else None
