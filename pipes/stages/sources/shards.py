"""Rows of files whose tensors have one entry for each sample."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...core.arguments import as_list
from ...core.context import TableContext
from ...core.listing import find_some
from ...core.names import is_glob, matching
from ...core.stage import Fields, Source
from ...core.table import Table, shard_table
from ...errors import SampleError
from ...formats.registry import read_any
from ...formats.safetensors import read_header
from ...messages import suggest
from ...storage import File, paths


@dataclass(frozen=True)
class _TensorRows(Source):
    root: paths.PathLike
    pattern: Fields = "*"
    to: str = "shard"
    keys: Fields = "*"
    files: Sequence[str] | None = None

    def _format(self) -> str | None:
        raise NotImplementedError

    def _in_use(self, file: File, count: int) -> int:
        return count

    def table(self, context: TableContext) -> Table:
        root, storage = paths.normalize(self.root), context.storage
        names = find_some(storage, root, as_list(self.pattern)) if self.files is None else self.files
        found = context.readable(names, lambda name: self._rows(storage.open(paths.join(root, name))), root)
        usual = Counter(keys for _, keys, _ in found.values()).most_common()
        keys = max(usual, key=lambda entry: (entry[1], len(entry[0])))[0] if usual else frozenset()
        odd = {name: found.pop(name) for name in list(found) if found[name][1] != keys}
        cause = "it has the tensors {}, and other shards have {}. Write it again, or give `keys`."
        context.refuse(
            [
                SampleError(cause.format(sorted(own), sorted(keys)), file=file.path, kind="missing_key", key=name)
                for name, (file, own, _) in odd.items()
            ]
        )
        cached = [storage.room_for(file) for file, _, _ in found.values()]
        counts = {name: count for name, (_, _, count) in found.items()}
        return shard_table(root, counts, self.to, cached, len(found) == len(names), self._format())

    def _rows(self, file: File) -> tuple[File, frozenset[str], int]:
        content = read_any(file, self._format())
        content = content if isinstance(content, Mapping) else {self.to: content}
        lengths: dict[str, int | None] = {}
        for pattern in as_list(self.keys):
            if not is_glob(pattern) and pattern not in content:
                cause = f"it has no tensor {pattern!r}. {suggest(pattern, content)}"
                raise SampleError(cause, file=file.path, kind="missing_key")
            lengths |= {key: _length(content[key]) for key in matching(pattern, map(str, content))}
        count = next(iter(lengths.values()), None)
        if count is None or len(set(lengths.values())) > 1:
            cause = f"its tensors must have one number of rows, not {lengths}. Name those with rows in `keys`."
            raise SampleError(cause, file=file.path, kind="index")
        return file, frozenset(lengths), self._in_use(file, count)


def _length(value: Any) -> int | None:
    return len(value) if isinstance(value, list) else next(iter(getattr(value, "shape", ())), None)


@dataclass(frozen=True)
class FileRows(_TensorRows):
    """One sample for each row of the files under `root`, in any registered format, in the columns `to` and `row`.

    Load them with `load_file(to, keys=...)`. The arguments are those of `safetensors_rows`, and `format` is that
    of `load_file`. A file that is one array has it under the key `to`.
    """

    format: str | None = None

    def _format(self) -> str | None:
        return self.format


@dataclass(frozen=True)
class SafetensorsRows(_TensorRows):
    """One sample for each row of the safetensors shards under `root`, in the columns `to` and `row`.

    The shards match `pattern`, or are the named `files`. The tensors `keys` (names or globs; default: all)
    must be in every shard, with one length in each. `length_key` names a metadata entry that says how many of
    a shard's rows are in use.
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
