"""Removes superseded results from a precomputed folder. Only files whose names fit the layout are deleted."""

from collections.abc import Collection, Iterable

import numpy as np
import pyarrow as pa

from ..core.table import KEY, TEXT, Mask
from ..formats.safetensors import read_header
from ..output import remove
from . import precomputed as layout
from .precomputed import FINGERPRINT, PrecomputedFolder, is_partial, places_in
from .precomputed_0_2 import comparable_keys
from .result_fields import decode_forms
from .shard_writer import ResultGroup, ShardWriter


def prune_folder(
    folder: PrecomputedFolder, samples: pa.Table, constants: Iterable[str], unread: Collection[str], shard_size: int
) -> int:
    """Keep the newest result of each of `samples` and `constants`, and every result that an `unread` key has had.

    Return how many results were removed.
    """
    results = folder.results
    earlier, needed_lists = _earlier_fingerprints(folder, samples, unread)
    current = pa.chunked_array([*samples[FINGERPRINT].chunks, pa.array(list(constants), TEXT)], TEXT)
    found = results.find(current)
    kept = np.append(found, results.find(earlier))
    live = np.zeros(len(results.rows), bool)
    live[kept[kept >= 0]] = True
    by_shard = np.split(live, np.cumsum([len(index) for index in results.indexes])[:-1]) if results.names else []
    used = {name for name, mask in zip(results.names, by_shard, strict=True) if mask.any()}

    def delete(names: list[str]) -> None:
        """Delete indexes first, so that readers never see half a shard."""
        for name in sorted(names, key=lambda name: not name.endswith(".parquet")):
            remove(folder.storage, folder.path(layout.SHARDS, name))

    # What frees space comes first.
    delete([name for name in folder.shard_files if name.partition(".")[0] not in used])
    failing = set(current.filter(found < 0).to_pylist()) | set(_of_keys(samples, unread))
    obsolete = [folder.problem_path(name) for name in folder.bad if name not in failing]
    obsolete += [folder.path(layout.SAMPLES, name) for name in folder.sample_lists[:-1] if name not in needed_lists]
    for part in ([], [layout.SAMPLES], [layout.SHARDS], [layout.BAD], [layout.SIGNATURES]):
        obsolete += [folder.path(*part, name) for name in folder.names(*part) if is_partial(name)]
    for path in obsolete:
        remove(folder.storage, path)
    for shard, mask in enumerate(by_shard):  # one at a time, so that it needs little space
        if mask.any() and not mask.all():
            _copy_live(folder, shard, mask, shard_size)
            delete([f"{results.names[shard]}.{extension}" for extension in ("parquet", "safetensors")])
    return int((~live).sum())


def _earlier_fingerprints(
    folder: PrecomputedFolder, samples: pa.Table, keys: Collection[str]
) -> tuple[pa.Array, set[str]]:
    """Return the stored fingerprints that `keys` have had, and the names of the lists that are needed to know them."""
    if not keys or not folder.results.names:
        return pa.array([], TEXT), set()
    rows = folder.results.rows
    stored, needed_lists = set(rows[FINGERPRINT].to_pylist()), set()
    found = set(_of_keys(rows, keys))
    for name, listed in folder.intact_lists():  # a result has the key of only one of the samples that share it
        old_keys = comparable_keys(samples, listed).filter(places_in(samples[KEY], pa.array(list(keys), TEXT)) >= 0)
        if new := stored.intersection(_of_keys(listed, [*keys, *old_keys.to_pylist()])) - found:
            found |= new
            needed_lists.add(name)
    return pa.array(list(found), TEXT), needed_lists


def _of_keys(table: pa.Table, keys: Collection[str]) -> list[str]:
    found: list[str] = table[FINGERPRINT].filter(places_in(table[KEY], pa.array(list(keys), TEXT)) >= 0).to_pylist()
    return found


def _copy_live(folder: PrecomputedFolder, shard: int, live: Mask, shard_size: int) -> None:
    index, name = folder.results.indexes[shard], folder.results.names[shard]
    forms = decode_forms(layout.about(index))
    file = folder.storage.open(folder.path(layout.SHARDS, f"{name}.safetensors"))
    tensors, groups = read_header(file).tensors, index[layout.GROUP].to_numpy()
    texts = [x for x in (KEY, FINGERPRINT, layout.VALUES, layout.FILES) if x in index.column_names]
    with ShardWriter(folder, shard_size) as writer:
        for group in np.unique(groups[live]).tolist():
            kept, prefix = index.filter(live & (groups == group)), layout.tensor_name(group, "")
            rows = kept[layout.ROW].to_pylist()
            values = {x.removeprefix(prefix): ref.tensor()[rows] for x, ref in tensors.items() if x.startswith(prefix)}
            writer.add(ResultGroup(kept.select(texts).to_pylist(), values, forms))
