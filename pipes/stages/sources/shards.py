"""Defines the sources for shards whose tensors have one row per sample."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ...core.arguments import as_list
from ...core.context import TableContext
from ...core.identity import content_digest
from ...core.names import is_glob, matching
from ...core.shard_names import require_whole_sets
from ...core.stage import Fields
from ...core.table import Table
from ...errors import SampleError
from ...formats.registry import UnknownFormat, read_any, with_declared_size
from ...formats.safetensors import read_header
from ...formats.signature import formats_signature
from ...messages import suggest
from ...storage import File, Storage, paths
from .shard_source import ShardIndex, ShardSource


@dataclass(frozen=True)
class TensorRows(ShardSource):
    """Indexes shards that hold named tensors or lists, all with the same first dimension."""

    pattern: Fields = "*"
    to: str = "shard"
    keys: Fields = "*"
    files: Sequence[str] | None = None

    unpacks = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.files is None or self.pattern == type(self).pattern, "give either pattern or files")

    def table(self, context: TableContext) -> Table:
        return self._shard_table(context, self.to)

    def _list(self, context: TableContext, root: str) -> tuple[str, Sequence[str]]:
        if self.files is not None:
            return root, self.files
        names = context.find(root, self.pattern)
        require_whole_sets(context, root, names, as_list(self.pattern))
        return root, names

    def _index_settings(self) -> Sequence[Any]:
        return as_list(self.keys)

    def _index(self, storage: Storage, root: str, name: str, cached: ShardIndex | None) -> ShardIndex:
        file = storage.open(paths.join(root, name))
        index = self._from_header(storage, file)
        content = cached.content if cached and cached.stamp == file.stamp else content_digest(storage, file)
        return index._replace(content=content, stamp=file.stamp)

    def _recall(self, storage: Storage, root: str, name: str) -> ShardIndex | None:
        with suppress(SampleError, UnknownFormat):
            return self._from_header(storage, with_declared_size(storage.open(paths.join(root, name)), self._format()))
        return None

    def _read_indexes(self, context: TableContext, root: str, names: Sequence[str]) -> dict[str, ShardIndex]:
        """Also reject the shards whose tensor names differ from those of the majority."""
        indexes = super()._read_indexes(context, root, names)
        votes = Counter(tuple(index.keys) for index in indexes.values())
        usual = list(max(votes, key=lambda keys: (votes[keys], len(keys)), default=()))
        errors = []
        for name in list(indexes):
            if (keys := indexes[name].keys) != usual:
                del indexes[name]
                cause = f"it has the tensors {keys}, and other shards have {usual}. Write it again, or give `keys`."
                errors.append(
                    SampleError(cause, file=paths.redact(paths.join(root, name)), kind="missing_key", key=name)
                )
        context.reject(errors)
        return indexes

    def _content(self, file: File) -> Any:
        return read_any(file, self._format())

    def _from_header(self, storage: Storage, file: File) -> ShardIndex:
        content = self._content(file)
        content = {str(key): x for key, x in content.items()} if isinstance(content, Mapping) else {self.to: content}
        lengths: dict[str, int | None] = {}
        for pattern in as_list(self.keys):
            if not is_glob(pattern) and pattern not in content:
                cause = f"it has no tensor {pattern!r}. {suggest(pattern, content)}"
                raise SampleError(cause, file=file.path, kind="missing_key")
            lengths |= {key: row_count(content[key]) for key in matching(pattern, content)}
        count = next(iter(lengths.values()), None)
        if count is None or len(set(lengths.values())) > 1:
            cause = f"its tensors must have one number of rows, not {lengths}. Name those with rows in `keys`."
            raise SampleError(cause, file=file.path, kind="index")
        if count > file.size and all(0 in getattr(content[key], "shape", ()) for key in lengths):
            raise file.bad(f"it claims {count:,} rows without a value in any, so it is damaged. Write it again.")
        return ShardIndex([count], [storage.cache_bytes_for(file)], keys=sorted(lengths))


def row_count(value: Any) -> int | None:
    """Return the length of a list or a tensor's first dimension, or None if `value` has no rows."""
    return len(value) if isinstance(value, list) else next(iter(getattr(value, "shape", ())), None)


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

    def _index_settings(self) -> Sequence[Any]:
        return [as_list(self.keys), formats_signature()]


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
        files: the shards' names, instead of `pattern`
        length_key: a metadata entry that says how many of a shard's rows are in use
    """

    pattern: Fields = "*.safetensors"
    length_key: str | None = None

    def _index_settings(self) -> Sequence[Any]:
        return [as_list(self.keys), self.length_key]

    def _from_header(self, storage: Storage, file: File) -> ShardIndex:
        index = super()._from_header(storage, file)
        [count] = index.counts
        in_use = read_header(file).metadata.get(self.length_key or "", str(count)).strip()
        if not in_use.isdecimal() or int(in_use) > count:
            cause = f"its metadata says {self.length_key}={in_use}, but it has {count:,} rows. Write it again."
            raise SampleError(cause, file=file.path, kind="index")
        return index._replace(counts=[int(in_use)])
