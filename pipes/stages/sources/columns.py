"""Defines the sources for rows of Parquet and Arrow files."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import pyarrow as pa

from ...core.arguments import as_list
from ...core.context import TableContext
from ...core.identity import content_digest, with_keys
from ...core.listing import expand
from ...core.names import Keys, is_glob, matching
from ...core.shard_names import is_leftover, partitions_of, require_whole_sets, typed_partitions
from ...core.stage import Fields
from ...core.table import HIDDEN, KEY, Table
from ...errors import RecipeError, SampleError
from ...formats.columnar.arrow import ArrowFile
from ...formats.columnar.file import ColumnFile
from ...formats.columnar.parquet import ParquetFile
from ...formats.text import read_json
from ...messages import format_list
from ...storage import File, Storage, paths
from .shard_source import ShardIndex, ShardSource


@dataclass(frozen=True)
class _ColumnRows(ShardSource):
    """Indexes files that store named columns, and brings their small columns into the table."""

    pattern: Fields = "*"
    to: str = "shard"
    _: KW_ONLY
    columns: Keys = None
    key: str | None = None

    is_repeatable = True
    reader: ClassVar[type[ColumnFile]]

    def _names(self, context: TableContext, root: str) -> list[str]:
        patterns = as_list(self.pattern)
        found = context.find(root, patterns)
        names = [name for name in found if not is_leftover(name, patterns)]
        self.require(names, f"names that start with _ are skipped, such as {found[0]}. Give a pattern with the _")
        if all(pattern.startswith("*") for pattern in patterns):
            for folder in sorted({re.sub(r"([^/]*=.*|[^/]*)$", "", name) for name in names}):
                self.require(
                    not context.storage.is_folder(paths.join(root, f"{folder}_delta_log")),
                    f"{folder}_delta_log marks a Delta table, whose files also hold deleted and replaced rows. Export "
                    "it to Parquet or, if rows were only added, give pattern='part-*.parquet'",
                )
        return names

    def table(self, context: TableContext) -> Table:
        table = self._shard_table(context, self.to)
        if self.key is None or not table.contents:
            return table
        return with_keys(context.with_key_column(table, self._field_for(self.key)), (), ())

    def _list(self, context: TableContext, root: str) -> tuple[str, Sequence[str]]:
        storage = context.storage
        # Only a name with an extension can be a file here, because some servers also serve a page for a folder.
        if "." in paths.basename(root) and not storage.is_folder(root) and storage.is_file(root):
            return expand(storage, root)
        names = self._names(context, root)
        require_whole_sets(context, root, names, as_list(self.pattern))
        return root, names

    def _read_indexes(self, context: TableContext, root: str, names: Sequence[str]) -> dict[str, ShardIndex]:
        """Also add the columns of `key=value` folders, where a file does not store them itself."""
        indexes = super()._read_indexes(context, root, names)
        for name, cells in zip(indexes, typed_partitions(list(indexes)), strict=True):
            columns: pa.Table = indexes[name].columns
            for field, column in self._wanted(list(cells)).items():
                if column in cells and field not in columns.column_names:
                    added = pa.repeat(cells[column], sum(indexes[name].counts))
                    columns = columns.append_column(field, added) if columns.num_columns else pa.table({field: added})
            indexes[name] = indexes[name]._replace(columns=columns)
        return indexes

    def _index_settings(self) -> Sequence[Any]:
        return [self.columns, self.key]

    def _index(self, storage: Storage, root: str, name: str, cached: ShardIndex | None) -> ShardIndex:
        file = storage.open(paths.join(root, name))
        if cached and cached.stamp == file.stamp:
            return cached
        parsed = file.parsed(self.reader)
        only_in_folders = partitions_of(name).keys() - parsed.fields.keys()
        wanted = {field: x for field, x in self._wanted(parsed.small).items() if x not in only_in_folders}
        for column in wanted.values():
            self.require(len(parsed.stored(column)) == 1, f"{column!r} is a tensor, so give it to load_columns")
        stored = parsed.table(storage, list(dict.fromkeys(wanted.values())))
        if self.key and self.key in stored.column_names:
            parsed.require_text(self.key, stored[self.key])
        columns = pa.table({field: stored[column] for field, column in wanted.items()}).combine_chunks()
        content = content_digest(storage, file) if self.key is None else 0
        large = [column for stored_as in parsed.large.values() for column in stored_as]
        unpacked = [parsed.unpacked_size(part, large) for part in range(len(parsed.counts))] if large else []
        total, fetched = parsed.edges[-1], storage.cache_bytes_for(file)
        if not any(unpacked):
            return ShardIndex([total], [fetched], content, file.stamp, columns=columns)
        sizes = [size + fetched * count // max(total, 1) for size, count in zip(unpacked, parsed.counts, strict=True)]
        return ShardIndex(parsed.counts, sizes, content, file.stamp, columns=columns)

    def _wanted(self, available: Sequence[str]) -> dict[str, str]:
        """Map each of the table's columns to a stored one. A name that the table needs gets a prefix."""
        if isinstance(self.columns, Mapping):
            wanted = dict(self.columns)
        else:
            patterns = ["*"] if self.columns is None else as_list(self.columns)
            names = [x for name in patterns for x in (matching(name, available) if is_glob(name) else [name])]
            wanted = {self._field_for(name): name for name in names}
        return wanted if self.key is None else {self._field_for(self.key): self.key} | wanted

    def _field_for(self, column: str) -> str:
        return f"stored_{column.strip('_')}" if column in (self.to, KEY, *HIDDEN) else column


@dataclass(frozen=True)
class ParquetRows(_ColumnRows):
    """Make one sample of each row of Parquet files, and leave their tensors unread for `load_columns`.

        lp.parquet_rows("data").filter({"label": [3, 5]}).load_columns(columns="latent")

    Args:
        root: a folder, or one file
        pattern: which files in it. Names that start with `_` or `.` are skipped, unless a part of it starts so too.
        to: the column for the file's path. The row's number goes in `row`, or `shard_row` if the files have a `row`.
        columns: those that enter the table, as names, globs, or a mapping from new name to stored name. By default they
            are the small ones, without bytes or lists of numbers, any `<name>_shape`, and those of `key=value` folders.
        key: the column that identifies a sample; by default its file and row

    For `shuffle(window=...)`, each row group is a shard.
    """

    pattern: Fields = "*.parquet"

    reader = ParquetFile


@dataclass(frozen=True)
class ArrowRows(_ColumnRows):
    """Make one sample of each row of Arrow streams or files, and leave their tensors unread for `load_columns`.

        lp.arrow_rows("saved/train").load_columns()

    Args:
        root, pattern, to, columns, key: as for `parquet_rows`

    In a folder that `datasets` wrote with `save_to_disk`, only the files that its state.json lists are read.
    """

    pattern: Fields = ("*.arrow", "*.feather")

    reader = ArrowFile

    def _names(self, context: TableContext, root: str) -> list[str]:
        storage, names = context.storage, super()._names(context, root)
        if self.pattern != ArrowRows.pattern:
            return names
        if storage.is_file(paths.join(root, "dataset_dict.json")):
            splits = format_list([paths.redact(paths.join(root, x)) for x in sorted(storage.list_folder(root)[1])])
            raise RecipeError(f"{paths.redact(root)} holds several splits. Give one as the root: {splits}.")
        found: list[str] = []
        by_folder: dict[str, list[str]] = {}
        for name in names:
            by_folder.setdefault(name[: name.rfind("/") + 1], []).append(name)
        states = [paths.join(root, f"{folder}state.json") for folder in by_folder]
        for (folder, files), state, exists in zip(by_folder.items(), states, storage.existing(states), strict=True):
            listed = _listed(storage.open(state)) if exists else None
            found += files if listed is None else [folder + name for name in listed]
        return found


def _listed(state: File) -> list[str] | None:
    """Return the files that a state.json lists. Others in the folder are caches of `Dataset.map`, and repeat rows."""
    content = read_json(state, None)
    if not isinstance(content, dict) or "_data_files" not in content:
        return None
    try:
        return [str(entry["filename"]) for entry in content["_data_files"]]
    except (TypeError, LookupError):
        raise SampleError("its _data_files name no files. Save the dataset again.", file=state.path) from None
