"""Rows of files whose tensors have one entry for each sample."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from ...core.arguments import as_list
from ...core.context import TableContext
from ...core.identity import content_digest
from ...core.names import is_glob, matching
from ...core.stage import Fields, Source
from ...core.table import HIDDEN, KEY, TEXT, Table, shard_table
from ...errors import RecipeError, SampleError
from ...formats.registry import UnknownFormat, read_any, with_declared_size
from ...formats.safetensors import read_header
from ...formats.signature import formats_signature
from ...messages import format_list, suggest
from ...storage import File, Storage, paths


class TensorFileIndex(NamedTuple):
    keys: list[str]
    rows: int
    room: int  # in the cache
    content: int | None = None
    stamp: str = ""  # of the version that `content` was read from


@dataclass(frozen=True)
class TensorRows(Source):
    root: paths.PathLike
    pattern: Fields = "*"
    to: str = "shard"
    keys: Fields = "*"
    files: Sequence[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.files is None or self.pattern == type(self).pattern, "give either pattern or files")

    def _format(self) -> str | None:
        raise NotImplementedError

    def _content(self, file: File) -> Any:
        return read_any(file, self._format())

    def _in_use(self, file: File, count: int) -> int:
        return count

    def _room(self, storage: Storage, file: File) -> int:
        return storage.room_for(file)

    def table(self, context: TableContext) -> Table:
        root, storage = paths.normalize(self.root), context.storage
        names = context.find(root, self.pattern) if self.files is None else self.files
        code = formats_signature() if isinstance(self, FileRows) else None
        with context.notes(root, self.stage_name(), self.keys, getattr(self, "length_key", None), code) as notes:

            def read(name: str) -> TensorFileIndex:
                facts = self._facts(storage, file := storage.open(paths.join(root, name)))
                noted = TensorFileIndex(*notes.get(name, facts))
                content = noted.content if noted.stamp == file.stamp else content_digest(storage, file)
                notes[name] = list(facts := facts._replace(content=content, stamp=file.stamp))
                return facts

            def recall(name: str) -> TensorFileIndex | None:
                with suppress(SampleError, UnknownFormat):
                    if name in notes:
                        return TensorFileIndex(*notes[name])
                    return self._facts(
                        storage, with_declared_size(storage.open(paths.join(root, name)), self._format())
                    )
                return None

            found = context.readable(names, read, recall)
        usual = Counter(tuple(facts.keys) for facts in found.values()).most_common()
        keys = list(max(usual, key=lambda entry: (entry[1], len(entry[0])))[0]) if usual else []
        odd = {name: found.pop(name).keys for name in list(found) if found[name].keys != keys}
        cause = "it has the tensors {}, and other shards have {}. Write it again, or give `keys`."
        files = {name: paths.redact(paths.join(root, name)) for name in odd}
        context.refuse([SampleError(cause.format(odd[x], keys), file=files[x], kind="missing_key", key=x) for x in odd])
        counts, cached = {name: facts.rows for name, facts in found.items()}, [facts.room for facts in found.values()]
        contents = {name: facts.content for name, facts in found.items()}
        return shard_table(root, counts, contents, self.to, cached, len(found) == len(names), self._format())

    def _facts(self, storage: Storage, file: File) -> TensorFileIndex:
        content = self._content(file)
        content = {str(key): x for key, x in content.items()} if isinstance(content, Mapping) else {self.to: content}
        lengths: dict[str, int | None] = {}
        for pattern in as_list(self.keys):
            if not is_glob(pattern) and pattern not in content:
                cause = f"it has no tensor {pattern!r}. {suggest(pattern, content)}"
                raise SampleError(cause, file=file.path, kind="missing_key")
            lengths |= {key: _length(content[key]) for key in matching(pattern, content)}
        count = next(iter(lengths.values()), None)
        if count is None or len(set(lengths.values())) > 1:
            cause = f"its tensors must have one number of rows, not {lengths}. Name those with rows in `keys`."
            raise SampleError(cause, file=file.path, kind="index")
        if count > file.size and all(0 in getattr(content[key], "shape", ()) for key in lengths):
            raise file.bad(f"it claims {count:,} rows without a value in any, so it is damaged. Write it again.")
        return TensorFileIndex(sorted(lengths), self._in_use(file, count), self._room(storage, file))


def _length(value: Any) -> int | None:
    return len(value) if isinstance(value, list) else next(iter(getattr(value, "shape", ())), None)


def with_small_columns(table: Table, columns: Mapping[str, pa.Table], counts: Mapping[str, int]) -> Table:
    """With the `columns` of each of its shards, which have `counts` rows. A shard that lacks one has nulls there."""
    wider, where = {pa.string(): TEXT, pa.binary(): pa.large_binary(), pa.float16(): pa.float32()}, table.where_from()
    for name in dict.fromkeys(name for own in columns.values() for name in own.column_names):
        if name in (*table.names, KEY, *HIDDEN):
            raise RecipeError(f"{where}: the table needs the name {name!r}. Rename that column with `columns`.")
        pieces = {x: own[name] if name in own.column_names else pa.nulls(counts[x]) for x, own in columns.items()}
        tables = [pa.table({name: piece.cast(wider.get(piece.type, piece.type))}) for piece in pieces.values()]
        try:
            values = pa.concat_tables(tables, promote_options="permissive")[name].combine_chunks()
        except pa.ArrowException:
            kinds = {str(piece.type): shard for shard, piece in pieces.items()}
            raise RecipeError(
                f"{where}: the column {name!r} is {format_list([f'{x} in {y}' for x, y in kinds.items()])}. "
                "Write the files with one type, or leave it out of `columns`."
            ) from None
        table = table.with_column(name, values)
    return table


@dataclass(frozen=True)
class FileRows(TensorRows):
    """Make one sample of each row of files in any registered format, for `load_file`.

        lp.file_rows("shards", "*.pt").load_file("shard", keys=["latents"])

    Args:
        root, pattern, to, keys, files: as for `safetensors_rows`. A file that is one array has it under the key `to`.
        format: as for `load_file`
    """

    format: str | None = None

    def _format(self) -> str | None:
        return self.format


@dataclass(frozen=True)
class SafetensorsRows(TensorRows):
    """Make one sample of each row of safetensors shards, for `load_safetensors`.

        lp.safetensors_rows("shards", keys=["latents", "labels"]).load_safetensors("shard")

    Args:
        root: the folder of shards
        pattern: which files in it
        to: the column for the shard's path. The row's number goes in `row`.
        keys: names or globs of the tensors that have a row for each sample. Every shard must have them, with one
            length.
        files: the shards' names, in place of `pattern`
        length_key: a metadata entry that says how many of a shard's rows are in use
    """

    pattern: Fields = "*.safetensors"
    length_key: str | None = None

    def _format(self) -> str:
        return "safetensors"

    def _in_use(self, file: File, count: int) -> int:
        stated = read_header(file).metadata.get(self.length_key or "", str(count)).strip()
        if not stated.isdecimal() or int(stated) > count:
            cause = f"its metadata says {self.length_key}={stated}, but it has {count:,} rows. Write it again."
            raise SampleError(cause, file=file.path, kind="index")
        return int(stated)
