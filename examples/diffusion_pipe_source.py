"""A source of your own: the cache of diffusion-pipe, whose shards are `torch.save` files end to end."""

import sqlite3
import tempfile
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import latentpipes as lp


@dataclass(frozen=True)
class DiffusionPipeItems(lp.extend.Source):
    """One sample for each item in the `metadata.db` under `root`, with its place in the column `item`."""

    root: str

    def table(self, context):
        with tempfile.TemporaryDirectory() as folder:  # SQLite wants a local file, and may write beside it
            copy = Path(folder, "metadata.db")
            copy.write_bytes((lp.Location(self.root) / "metadata.db").read_bytes())
            with closing(sqlite3.connect(copy)) as db:
                items = db.execute("SELECT shard, shard_index FROM items ORDER BY rowid").fetchall()
                spans = {
                    shard: db.execute(f"SELECT offset, size FROM shard_{shard:d} ORDER BY rowid").fetchall()
                    for shard in {shard for shard, _ in items}
                }
        rows = [
            {"id": f"{shard}/{index}", "item": f"shard_{shard}.bin", "offset": offset, "size": size}
            for shard, index in items
            for offset, size in [spans[shard][index]]
        ]
        return context.table(rows, key="id", root=self.root, ranges={"item": ("offset", "size")})


def diffusion_pipe_cache(root: str) -> lp.Pipe:
    return lp.Pipe([DiffusionPipeItems(root)]).select("item").load_torch("item").drop("item")
