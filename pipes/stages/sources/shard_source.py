"""Defines the source that turns shards of any format into a table with one sample per row."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa

from ...core.context import TableContext
from ...core.shards import ShardRows, shard_columns
from ...core.stage import Source
from ...core.table import HIDDEN, KEY, NAME, ROW, SHARD, TEXT, Table
from ...errors import RecipeError
from ...storage import Storage, paths
from .manifest import retyped

MAX_CACHED_COLUMNS = 4 << 20  # bytes of one shard's small columns that are cached for the next start

_WIDER_TYPES = {pa.string(): TEXT, pa.binary(): pa.large_binary(), pa.float16(): pa.float32()}


class ShardIndex(NamedTuple):
    """Holds what the table needs to know about one shard."""

    counts: list[int]  # rows of each part that is decoded as a whole, or else of the shard
    cached_bytes: list[int]  # space that each of those takes in the cache
    content: int | None = None  # digest that changes when the rows are written in another order
    stamp: str = ""  # version of the file; an index without one is not cached
    keys: Sequence[str] = ()  # names of the tensors that have rows
    columns: pa.Table | None = None  # small columns, which enter the table


@dataclass(frozen=True)
class ShardSource(Source):
    """Builds the table from each shard's index. A subclass lists the shards of one format and reads their indexes."""

    root: paths.PathLike

    unpacks: ClassVar[bool] = True  # reading may unpack shards into the cache, which then must not lie under `root`

    def _format(self) -> str | None:
        """Return the name of the shards' format, or None to detect it for each file."""
        return self.stage_name().removesuffix("_rows")

    def _list(self, context: TableContext, root: str) -> tuple[str, Sequence[str]]:
        """Return the folder of the shards, and their names in it."""
        raise NotImplementedError

    def _index(self, storage: Storage, root: str, name: str, cached: ShardIndex | None) -> ShardIndex:
        """Read a shard's index. `cached` is from the last start on this machine at which the shard was good."""
        raise NotImplementedError

    def _recall(self, storage: Storage, root: str, name: str) -> ShardIndex | None:
        """Return the index of a bad shard that has no cached one, if it can be found all the same."""
        return None

    def _index_settings(self) -> Sequence[Any]:
        """Return everything besides the file that an index depends on."""
        return ()

    def _read_indexes(self, context: TableContext, root: str, names: Sequence[str]) -> dict[str, ShardIndex]:
        """Return the index of each shard that stays in the table."""
        storage = context.storage
        settings = json.dumps([self.stage_name(), *self._index_settings()], default=dict)
        with context.notes(root, "shard index", settings) as notes:
            cache = _IndexCache(storage, root, settings, notes)

            def read(name: str) -> ShardIndex:
                cached = cache.get(name)
                index = self._index(storage, root, name, cached)
                if index.stamp and index is not cached:
                    cache.put(name, index)
                return index

            return context.readable(names, read, lambda name: cache.get(name) or self._recall(storage, root, name))

    def _shard_table(self, context: TableContext, to: str) -> Table:
        """Return the table, with each sample's shard in the column `to` and its row number in `row`."""
        root, names = self._list(context, paths.normalize(self.root))
        indexes = self._read_indexes(context, root, names)
        counts = {name: sum(index.counts) for name, index in indexes.items()}
        columns = {name: index.columns for name, index in indexes.items() if index.columns is not None}
        format, row = self._format(), "shard_row" if any("row" in x.column_names for x in columns.values()) else "row"
        table = Table(
            ShardRows(list(counts), list(counts.values()), [NAME, to], [ROW, row]),
            root,
            roots={to: root},
            row_columns={to: row},
            shards=to,
            cached_bytes=[size for index in indexes.values() for size in index.cached_bytes],
            complete=len(indexes) == len(names),
            formats={to: format} if format else {},
            contents={name: index.content for name, index in indexes.items()},
        )
        if self.unpacks and any(table.cached_bytes):
            context.storage.check_cache_outside(root)
        table = with_small_columns(table, columns, counts)
        if len(table.cached_bytes) == len(indexes):
            return table
        parts = {f"{name}, part {n}": rows for name, index in indexes.items() for n, rows in enumerate(index.counts)}
        part_names, _ = shard_columns(list(parts), list(parts.values()))
        return replace(table.with_column(SHARD, part_names), shards=SHARD)


class _IndexCache(NamedTuple):
    """Keeps indexes between starts. Small columns do not fit in JSON, so each shard's are stored beside the notes."""

    storage: Storage
    root: str
    settings: str
    notes: dict[str, Any]

    def get(self, name: str) -> ShardIndex | None:
        if name not in self.notes:
            return None
        *fields, columns_key = self.notes[name]
        index = ShardIndex(*fields)
        if columns_key is None:
            return index
        if (data := self.storage.load_note(columns_key)) is None:
            return None
        reader = pa.ipc.open_stream(data, options=pa.ipc.IpcReadOptions(use_threads=False))
        return index._replace(columns=reader.read_all())

    def put(self, name: str, index: ShardIndex) -> None:
        columns_key = None
        if index.columns is not None:
            if index.columns.nbytes > MAX_CACHED_COLUMNS:
                return
            columns_key = json.dumps([self.root, name, index.stamp, self.settings])
            with pa.ipc.new_stream(out := pa.BufferOutputStream(), index.columns.schema) as writer:
                writer.write_table(index.columns)
            with suppress(RecipeError):
                self.storage.check_cache_outside(self.root)
                self.storage.save_note(columns_key, bytes(out.getvalue()))
        self.notes[name] = list(index._replace(columns=columns_key))


def with_small_columns(table: Table, columns: Mapping[str, pa.Table], counts: Mapping[str, int]) -> Table:
    """Add the `columns` of each shard, which has `counts` rows. A shard that lacks a column gets nulls there."""
    for name in dict.fromkeys(name for part in columns.values() for name in part.column_names):
        where = table.origin_name()
        if name in (*table.names, KEY, *HIDDEN):
            raise RecipeError(f"{where}: the table needs the name {name!r}. Rename that column with `columns`.")
        pieces = {x: part[name] if name in part.column_names else pa.nulls(counts[x]) for x, part in columns.items()}
        tables = [pa.table({name: piece.cast(_WIDER_TYPES.get(piece.type, piece.type))}) for piece in pieces.values()]
        try:
            values = pa.concat_tables(tables, promote_options="permissive")[name].combine_chunks()
        except pa.ArrowException:  # no type holds all of them
            as_json = any(pa.types.is_nested(piece.type) for piece in pieces.values())
            values = pa.concat_tables(retyped(part, name, as_json) for part in tables)[name].combine_chunks()
        table = table.with_column(name, values)
    return table
