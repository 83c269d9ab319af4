"""Removes superseded results from a precomputed folder. Only files whose names fit the layout are deleted."""

import numpy as np
import pyarrow as pa

from ..core.table import KEY, Mask
from ..formats.safetensors import read_header
from ..output import remove
from . import precomputed as layout
from .precomputed import FINGERPRINT, PrecomputedFolder, is_partial
from .shard_writer import ResultGroup, ShardWriter


def prune_folder(folder: PrecomputedFolder, fingerprints: pa.ChunkedArray, shard_size: int) -> int:
    """Keep the newest result of each of `fingerprints`. Return how many results were removed."""
    results, storage = folder.results, folder.storage
    found = results.find(fingerprints)
    live = np.zeros(len(results.rows), bool)
    live[found[found >= 0]] = True
    stale = np.unique(results.shards[~live]).tolist()
    mixed = sorted(set(stale).intersection(results.shards[live].tolist()))
    whole = set(results.names).difference(results.names[shard] for shard in stale)

    def delete(names: list[str]) -> None:
        """Delete indexes first, so that readers never see half a shard."""
        for name in sorted(names, key=lambda name: not name.endswith(".parquet")):
            remove(storage, folder.path(layout.SHARDS, name))

    moving = {results.names[shard] for shard in mixed}
    delete([name for name in folder.shard_files if name.partition(".")[0] not in whole | moving])  # free space first
    for shard in mixed:  # one at a time, so that it needs little space
        _copy_live(folder, shard, live[results.shards == shard], shard_size)
        delete([f"{results.names[shard]}.{extension}" for extension in ("parquet", "safetensors")])
    failing = set(fingerprints.filter(found < 0).to_pylist())
    obsolete = [folder.problem_path(name) for name in folder.bad if name not in failing]
    obsolete += [folder.path(layout.SAMPLES, name) for name in folder.sample_lists[:-1]]
    for part in ([], [layout.SAMPLES], [layout.SHARDS], [layout.BAD]):
        obsolete += [folder.path(*part, name) for name in folder.names(*part) if is_partial(name)]
    for path in obsolete:
        remove(storage, path)
    return int((~live).sum())


def _copy_live(folder: PrecomputedFolder, shard: int, live: Mask, shard_size: int) -> None:
    index, name = folder.results.indexes[shard], folder.results.names[shard]
    forms = layout.about(index)["fields"]
    file = folder.storage.open(folder.path(layout.SHARDS, f"{name}.safetensors"))
    tensors, groups = read_header(file).tensors, index[layout.GROUP].to_numpy()
    with ShardWriter(folder, forms, shard_size, float("inf")) as writer:
        for group in np.unique(groups[live]).tolist():
            kept = index.filter(live & (groups == group))
            rows = kept[layout.ROW].to_pylist()
            values = {field: tensors[layout.tensor_name(group, field)].tensor()[rows] for field in forms}
            writer.add(ResultGroup(kept[KEY].to_pylist(), kept[FINGERPRINT].to_pylist(), values))
