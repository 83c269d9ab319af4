"""Defines the source for rows of an MDS folder."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from ...core.context import TableContext
from ...core.identity import content_digest
from ...core.names import Keys
from ...core.table import Table
from ...errors import SampleError
from ...formats import mds
from ...order.hashing import key_of
from ...storage import Storage, paths
from ..table.probe import Probe
from .shard_source import ShardIndex, ShardSource


@dataclass(frozen=True)
class MdsRows(ShardSource):
    """Make one sample of each row of a folder that mosaicml-streaming wrote, for `load_mds`.

        lp.mds_rows("data", columns="width").filter({"width": {"ge": 512}}).load_mds()

    Args:
        root: the folder with `index.json`
        to: the column for the shard's path. The row's number goes in `row`.
        columns: small stored values to bring into the table, for `filter` and `batch(by=...)`: names, globs, or a
            mapping from new name to stored name. They are read once and cached.
    """

    to: str = "shard"
    _: KW_ONLY
    columns: Keys = None

    def table(self, context: TableContext) -> Table:
        table = self._shard_table(context, self.to)
        context.storage.require_room(max(table.cached_bytes, default=0), f"one shard of {paths.redact(table.origin)}")
        return table if self.columns is None else Probe(self.to, columns=self.columns).apply(table, context)

    def _list(self, context: TableContext, root: str) -> tuple[str, Sequence[str]]:
        return root, [shard.name for shard in mds.read_index(context.storage, root)]

    def _index(self, storage: Storage, root: str, name: str, cached: ShardIndex | None) -> ShardIndex:
        size = mds.check_shard(storage, root, mds.find_shard(storage, root, name))
        return self._recall(storage, root, name)._replace(cached_bytes=[size])

    def _recall(self, storage: Storage, root: str, name: str) -> ShardIndex:
        shard = mds.find_shard(storage, root, name)
        return ShardIndex([shard.samples], [0], _content(storage, root, shard))


def _content(storage: Storage, root: str, shard: mds.Shard) -> int | None:
    """Hash what the index says of a shard. Without a hash or compression, the index is the same for any order of rows
    of one size, so a writer's first shard is sampled too. Sampling all would cost a request for each.
    """
    described = [shard.samples, shard.raw_bytes, shard.zip_bytes, sorted(shard.hashes.items())]
    if shard.hashes or shard.compression or not shard.name.endswith(".00000.mds"):
        return key_of(described)
    try:
        file = storage.open(paths.join(root, shard.name))
        return key_of(described, content_digest(storage, file)) if file.size == shard.raw_bytes else None
    except SampleError:
        return None
