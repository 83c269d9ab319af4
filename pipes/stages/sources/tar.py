"""Samples in tars, as WebDataset groups them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from ...core.arguments import as_list
from ...core.context import Missing, TableContext
from ...core.listing import find_some
from ...core.stage import Fields, Source
from ...core.table import NAME, SHARD, TEXT, Table, shard_columns
from ...errors import SampleError
from ...formats import tar
from ...messages import suggest
from ...storage import member_path, paths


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
