"""Rows of Parquet and Arrow files."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar, NamedTuple

import pyarrow as pa

from ...core.arguments import as_list
from ...core.content import Keys
from ...core.context import TableContext
from ...core.identity import content_digest, with_keys
from ...core.listing import expand
from ...core.names import is_glob, matching
from ...core.shards import shard_columns
from ...core.stage import Fields, Source
from ...core.table import SHARD, Table, shard_table
from ...errors import RecipeError, SampleError
from ...formats import columnar
from ...formats.text import read_json
from ...messages import format_list
from ...storage import File, Storage, paths
from .shards import with_small_columns

MAX_NOTE = 4 << 20  # bytes of one file's small columns that are kept for the next start


class ColumnFileIndex(NamedTuple):
    columns: pa.Table
    stamp: str
    counts: list[int]  # the rows of each part that is decoded as a whole, or else of the file
    rooms: list[int]  # that each of those takes in the cache
    content: int | None = None


@dataclass(frozen=True)
class _ColumnRows(Source):
    root: paths.PathLike
    pattern: Fields = "*"
    to: str = "shard"
    _: KW_ONLY
    columns: Keys = None
    key: str | None = None

    is_repeatable = True
    reader: ClassVar[type[columnar.ColumnFile]]

    def _names(self, context: TableContext, root: str) -> list[str]:
        return context.find(root, self.pattern)

    def table(self, context: TableContext) -> Table:
        root, storage = paths.normalize(self.root), context.storage
        root, names = expand(storage, root) if _is_one_file(storage, root) else (root, self._names(context, root))
        found = context.readable(
            names, lambda name: self._facts(storage, root, name), lambda name: self._noted(storage, root, name)
        )
        rooms = [room for facts in found.values() for room in facts.rooms]
        if any(rooms):
            storage.check_outside(root)
        counts = {name: sum(facts.counts) for name, facts in found.items()}
        format = self.stage_name().removesuffix("_rows")
        contents = {name: facts.content for name, facts in found.items()}
        table = shard_table(root, counts, contents, self.to, rooms, len(found) == len(names), format)
        table = with_small_columns(table, {name: facts.columns for name, facts in found.items()}, counts)
        if len(rooms) > len(found):
            parts = {f"{name}, part {n}": rows for name, facts in found.items() for n, rows in enumerate(facts.counts)}
            table = replace(table.with_column(SHARD, shard_columns(list(parts), list(parts.values()))[0]), shards=SHARD)
        return table if self.key is None or not found else with_keys(context.keyed(table, self.key), (), ())

    def _facts(self, storage: Storage, root: str, name: str) -> ColumnFileIndex:
        file = storage.open(paths.join(root, name))
        if (facts := self._noted(storage, root, name)) is None or facts.stamp != file.stamp or facts.content is None:
            facts = self._read(storage, file)._replace(content=content_digest(storage, file) if self.key is None else 0)
            if facts.columns.nbytes <= MAX_NOTE:
                with suppress(RecipeError):
                    storage.check_outside(root)
                    storage.remember(self._note(root, name), _packed(facts))
        return facts

    def _note(self, root: str, name: str) -> str:
        return json.dumps([self.stage_name(), root, name, self.columns, self.key], default=dict)

    def _noted(self, storage: Storage, root: str, name: str) -> ColumnFileIndex | None:
        """From the last start at which the file was sound."""
        if (note := storage.remembered(self._note(root, name))) is None:
            return None
        columns = pa.ipc.open_stream(note, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()
        return ColumnFileIndex(columns.replace_schema_metadata(), *json.loads(columns.schema.metadata[b"facts"]))

    def _read(self, storage: Storage, file: File) -> ColumnFileIndex:
        parsed = file.parsed(self.reader)
        wanted = self._wanted(parsed)
        stored = parsed.table(storage, list(dict.fromkeys(wanted.values())))
        columns = pa.table({name: stored[column] for name, column in wanted.items()}).combine_chunks()
        large = [column for own in parsed.large.values() for column in own]
        sizes = [parsed.unpacked_size(part, large) for part in range(len(parsed.counts))] if large else []
        if not any(sizes):
            return ColumnFileIndex(columns, file.stamp, [parsed.edges[-1]], [storage.room_for(file)])
        fetched = [storage.room_for(file) * count // max(parsed.edges[-1], 1) for count in parsed.counts]
        return ColumnFileIndex(columns, file.stamp, parsed.counts, [a + b for a, b in zip(sizes, fetched, strict=True)])

    def _wanted(self, file: columnar.ColumnFile) -> dict[str, str]:
        if isinstance(self.columns, Mapping):
            wanted = dict(self.columns)
        else:
            patterns = ["*"] if self.columns is None else as_list(self.columns)
            wanted = {x: x for name in patterns for x in (matching(name, file.small) if is_glob(name) else [name])}
        wanted = wanted if self.key is None else {self.key: self.key} | wanted
        for column in wanted.values():
            self.require(len(file.stored(column)) == 1, f"{column!r} is a tensor, so give it to load_columns")
        return wanted


def _is_one_file(storage: Storage, root: str) -> bool:
    """Only a name with an ending is tried: to some servers, a folder's page is a file too."""
    return "." in paths.basename(root) and not storage.is_folder(root) and storage.is_file(root)


def _packed(facts: ColumnFileIndex) -> bytes:
    columns = facts.columns.replace_schema_metadata({"facts": json.dumps(facts[1:])})
    with pa.ipc.new_stream(out := pa.BufferOutputStream(), columns.schema) as writer:
        writer.write_table(columns)
    return bytes(out.getvalue())


@dataclass(frozen=True)
class ParquetRows(_ColumnRows):
    """Make one sample of each row of Parquet files, and leave their tensors unread for `load_columns`.

        lp.parquet_rows("data").filter({"label": [3, 5]}).load_columns(columns="latent")

    Args:
        root: a folder, or one file
        pattern: which files in it
        to: the column for the file's path. The row's number goes in `row`.
        columns: those that enter the table, as names, globs, or a mapping from new name to stored name. By default they
            are the small ones, without bytes or lists of numbers, and any `<name>_shape`.
        key: the column that identifies a sample; by default its file and row

    For `shuffle(window=...)`, each row group is a shard.
    """

    pattern: Fields = "*.parquet"

    reader = columnar.ParquetFile


@dataclass(frozen=True)
class ArrowRows(_ColumnRows):
    """Make one sample of each row of Arrow streams or files, and leave their tensors unread for `load_columns`.

        lp.arrow_rows("saved/train").load_columns()

    Args:
        root, pattern, to, columns, key: as for `parquet_rows`

    In a folder that `datasets` wrote with `save_to_disk`, only the files that its state.json lists count.
    """

    pattern: Fields = ("*.arrow", "*.feather")

    reader = columnar.ArrowFile

    def _names(self, context: TableContext, root: str) -> list[str]:
        storage, names = context.storage, context.find(root, self.pattern)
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
        for (folder, own), state, exists in zip(by_folder.items(), states, storage.existing(states), strict=True):
            listed = _listed(storage.open(state)) if exists else None
            found += own if listed is None else [folder + name for name in listed]
        return found


def _listed(state: File) -> list[str] | None:
    """The folder may also hold the files that `Dataset.map` caches there, whose rows would be repeats."""
    content = read_json(state, None)
    if not isinstance(content, dict) or "_data_files" not in content:
        return None
    try:
        return [str(entry["filename"]) for entry in content["_data_files"]]
    except (TypeError, LookupError):
        raise SampleError("its _data_files name no files. Save the dataset again.", file=state.path) from None
