"""Rows of an MDS folder."""

from dataclasses import KW_ONLY, dataclass

from ...core.content import Keys
from ...core.context import TableContext
from ...core.identity import content_digest
from ...core.stage import Source
from ...core.table import Table, shard_table
from ...errors import SampleError
from ...formats import mds
from ...formats.mds.index import Shard
from ...order.hashing import key_of
from ...storage import Storage, paths
from ..table.probe import Probe


@dataclass(frozen=True)
class MdsRows(Source):
    """Make one sample of each row of a folder that mosaicml-streaming wrote, for `load_mds`.

        lp.mds_rows("data", columns="width").filter({"width": {"ge": 512}}).load_mds()

    Args:
        root: the folder with `index.json`
        to: the column for the shard's path. The row's number goes in `row`.
        columns: small stored values to bring into the table, for `filter` and `batch(by=...)`: names, globs, or a
            mapping from new name to stored name. They are read once and cached.
    """

    root: paths.PathLike
    to: str = "shard"
    _: KW_ONLY
    columns: Keys = None

    def table(self, context: TableContext) -> Table:
        root, storage = paths.normalize(self.root), context.storage
        shards = {shard.name: shard for shard in mds.read_index(storage, root)}
        good = context.readable(list(shards), lambda name: mds.check_shard(storage, root, shards[name]), lambda _: 0)
        cached = list(good.values())
        if any(cached):
            storage.check_outside(root)
        storage.require_room(max(cached, default=0), f"one shard of {paths.redact(root)}")
        counts = {name: shards[name].samples for name in good}
        contents = dict(
            zip(good, storage.each(lambda name: _content(storage, root, shards[name]), list(good)), strict=True)
        )
        table = shard_table(root, counts, contents, self.to, cached, len(good) == len(shards), "mds")
        return table if self.columns is None else Probe(self.to, columns=self.columns).apply(table, context)


def _content(storage: Storage, root: str, shard: Shard) -> int | None:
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
