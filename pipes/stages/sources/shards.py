"""Sources with many samples a file."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from ...core.arguments import as_list
from ...core.context import Missing, TableContext
from ...core.listing import find_some
from ...core.names import is_glob, matching
from ...core.stage import Fields, Source, TableStage
from ...core.table import NAME, ROW, SHARD, TEXT, Table, shard_columns
from ...errors import SampleError
from ...formats import mds, tar
from ...formats.safetensors import read_header
from ...messages import suggest
from ...storage import File, member_path, paths


def _shard_table(root: str, counts: dict[str, int], to: str, cached: Sequence[int], complete: bool) -> Table:
    names, rows = shard_columns(list(counts), list(counts.values()))
    data = pa.table({NAME: names, ROW: rows, to: names, "row": rows})
    return Table(data, root, {to: root}, {}, {to: "row"}, to, cached, complete)


@dataclass(frozen=True)
class SafetensorsRows(Source):
    """One sample for each row of the safetensors shards under `root`, in the columns `to` and `row`.

    The shards match `pattern`, or are the named `files`. The tensors `keys` (names or globs; default: all)
    must be in every shard, with one length in each. `length_key` names a metadata entry that says how many of
    a shard's rows are in use.
    """

    root: paths.PathLike
    pattern: Fields = "*.safetensors"
    to: str = "shard"
    keys: Fields = "*"
    files: Sequence[str] | None = None
    length_key: str | None = None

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
        return _shard_table(root, counts, self.to, cached, len(found) == len(names))

    def _rows(self, file: File) -> tuple[File, frozenset[str], int]:
        header = read_header(file)
        lengths: dict[str, int | None] = {}
        for pattern in as_list(self.keys):
            if not is_glob(pattern) and pattern not in header.tensors:
                cause = f"it has no tensor {pattern!r}. {suggest(pattern, header.tensors)}"
                raise SampleError(cause, file=file.path, kind="missing_key")
            lengths |= {key: next(iter(header.tensors[key].shape), None) for key in matching(pattern, header.tensors)}
        count = next(iter(lengths.values()), None)
        if count is None or len(set(lengths.values())) > 1:
            cause = f"its tensors must have one number of rows, not {lengths}. Name those with rows in `keys`."
            raise SampleError(cause, file=file.path, kind="index")
        stated = header.metadata.get(self.length_key or "", str(count)).strip()
        if not stated.isdecimal() or int(stated) > count:
            cause = f"its metadata says {self.length_key}={stated}, but it has {count:,} rows. Write it again."
            raise SampleError(cause, file=file.path, kind="index")
        return file, frozenset(lengths), int(stated)


@dataclass(frozen=True)
class MdsRows(Source):
    """One sample for each row of the MDS folder `root`, by its `index.json`, in the columns `to` and `row`."""

    root: paths.PathLike
    to: str = "shard"

    def table(self, context: TableContext) -> Table:
        root, storage = paths.normalize(self.root), context.storage
        shards = {shard.name: shard for shard in mds.read_index(storage, root)}
        good = context.readable(list(shards), lambda name: mds.check_shard(storage, root, shards[name]), root)
        cached = list(good.values())
        if any(cached):
            storage.check_outside(root)
        storage.require_room(max(cached, default=0), f"one shard of {paths.redact(root)}")
        counts = {name: shards[name].samples for name in good}
        return replace(_shard_table(root, counts, self.to, cached, len(good) == len(shards)), format="mds")


@dataclass(frozen=True)
class TarRows(Source):
    """One sample for each group of members in the uncompressed tars under `root`, as WebDataset groups them.

    A member's name up to its first dot says which sample it belongs to. The rest (`npy`, `latent.pth`) is the
    column that holds its path, which any load stage can read. Every sample needs each of `members` (default:
    every ending that occurs).
    """

    root: paths.PathLike
    pattern: Fields = "*.tar"
    members: Sequence[str] | None = None
    missing: Missing = "error"

    def table(self, context: TableContext) -> Table:
        root, storage = paths.normalize(self.root), context.storage
        names = find_some(storage, root, as_list(self.pattern))
        found = context.readable(names, lambda name: self._samples(context, root, name), root)
        self.require(found or context.problems, f"no tar under {paths.redact(root)} can be read")
        tables = [part for part, _ in found.values()] or [pa.table({NAME: pa.array([], TEXT)})]
        data = pa.concat_tables(tables, promote_options="default")
        present = sorted(set(data.column_names) - {NAME})
        for member in self.members or ():
            self.require(member in present, f"no member ends in {member!r}. {suggest(member, present)[:-1]}")
        members = list(self.members or present)
        shards, _ = shard_columns(list(found), [len(part) for part, _ in found.values()])
        data = data.select([NAME, *members]).append_column(SHARD, shards).combine_chunks()
        table = Table(data, root, dict.fromkeys(members, root), complete=len(found) == len(names))
        table = replace(table, shards=SHARD, cached_bytes=[room for _, room in found.values()])
        for member in members:
            absent = table.stored(member).is_null().to_numpy(zero_copy_only=False)

            def file(row: int, member: str = member, table: Table = table) -> str:
                return f"{paths.redact(root)}/{table.keys(np.array([row]))[0]}.{member}"

            table = context.lacking(table, absent, f"{member} member", self.missing, file)
        return table

    def _samples(self, context: TableContext, root: str, archive: str) -> tuple[pa.Table, int]:
        file = context.storage.open(paths.join(root, archive))
        groups: dict[str, dict[str, str]] = {}
        for name, start, size in tar.read_members(context.storage, file):
            folder, slash, base = name.removeprefix("./").rpartition("/")
            stem, _, ending = base.partition(".")
            if stem and ending and not any(part.startswith(".") for part in folder.split("/")):
                group = groups.setdefault(f"{archive}::{folder}{slash}{stem}", {})
                if ending.lower() in group:
                    cause = f"the member {name} stands twice. Give each sample its own name."
                    raise SampleError(cause, file=file.path, kind="duplicate")
                group[ending.lower()] = member_path(archive, name, start, size)
        endings = {ending for group in groups.values() for ending in group}
        columns = {ending: pa.array([group.get(ending) for group in groups.values()], TEXT) for ending in endings}
        return pa.table({NAME: pa.array(list(groups), TEXT)} | columns), context.storage.room_for(file)


@dataclass(frozen=True)
class Expect(TableStage):
    """Refuse data that disagrees with its `index` file: `samples` rows or up to `slack` more, in `shards` files.

    It checks nothing once samples have been left out.
    """

    index: paths.PathLike
    samples: int | None = None
    slack: int = 0
    shards: int | None = None

    def apply(self, table: Table, context: TableContext) -> Table:
        shards = len(table.codes(table.shards)[1]) if table.shards else len(table)
        if self.shards not in (None, shards):
            cause = f"it lists {self.shards:,} shards, and there are {shards:,}."
        elif self.samples is not None and not 0 <= len(table) - self.samples <= self.slack:
            cause = f"it lists {self.samples:,} samples, and there are {len(table):,}."
        else:
            return table
        if table.complete:
            file = paths.redact(paths.normalize(self.index))
            cause += " Restore the data that is missing, or correct the index."
            context.refuse([SampleError(cause, file=file, kind="index", key=paths.basename(file))])
        return table
