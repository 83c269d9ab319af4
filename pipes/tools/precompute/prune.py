"""Removing what is superseded. Only files with the layout's own names are ever deleted."""

import numpy as np
import pyarrow as pa

from ...core.table import KEY, Mask
from ...formats.safetensors import read_header
from ...output import remove
from ...stored import precomputed as layout
from ...stored.precomputed import FINGERPRINT, PrecomputedFolder, Results
from .folder import is_partial
from .shards import ResultGroup, ShardWriter


def prune_folder(folder: PrecomputedFolder, fingerprints: pa.ChunkedArray, shard_size: int) -> int:
    """Keep the newest result of each of `fingerprints`. Returns how many results went."""
    results, storage = folder.results, folder.storage
    found = results.find(fingerprints)
    live = np.zeros(len(results.rows), bool)
    live[found[found >= 0]] = True
    stale = np.unique(results.shards[~live]).tolist()
    mixed = sorted(set(stale).intersection(results.shards[live].tolist()))
    whole = set(results.names).difference(results.names[shard] for shard in stale)

    def delete(names: list[str]) -> None:
        """Indexes first, so that a shard is never seen in part."""
        for name in sorted(names, key=lambda name: not name.endswith(".parquet")):
            remove(storage, folder.path(layout.SHARDS, name))

    moving = {results.names[shard] for shard in mixed}
    delete([name for name in folder.shard_files if name.partition(".")[0] not in whole | moving])  # room comes first
    for shard in mixed:  # one at a time, so that it needs little room
        _copy_live(folder, results, shard, live[results.shards == shard], shard_size)
        delete([f"{results.names[shard]}.{ending}" for ending in ("parquet", "safetensors")])
    failing = set(fingerprints.filter(found < 0).to_pylist())
    needless = [folder.path(layout.BAD, f"{name}.json") for name in folder.bad if name not in failing]
    needless += [folder.path(layout.SAMPLES, name) for name in folder.sample_lists[:-1]]
    for part in ([], [layout.SAMPLES], [layout.SHARDS], [layout.BAD]):
        needless += [folder.path(*part, name) for name in folder.names(*part) if is_partial(name)]
    for path in needless:
        remove(storage, path)
    return int((~live).sum())


def _copy_live(folder: PrecomputedFolder, results: Results, shard: int, live: Mask, shard_size: int) -> None:
    index, forms = results.indexes[shard], layout.about(results.indexes[shard])["fields"]
    file = folder.storage.open(folder.path(layout.SHARDS, f"{results.names[shard]}.safetensors"))
    tensors, groups = read_header(file).tensors, index[layout.GROUP].to_numpy()
    with ShardWriter(folder, forms, shard_size, float("inf")) as writer:
        for group in np.unique(groups[live]).tolist():
            own = index.filter(live & (groups == group))
            rows = own[layout.ROW].to_pylist()
            values = {name: tensors[layout.tensor_name(group, name)].tensor()[rows] for name in forms}
            writer.add(ResultGroup(own[KEY].to_pylist(), own[FINGERPRINT].to_pylist(), values))
