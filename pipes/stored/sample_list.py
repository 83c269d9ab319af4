"""Builds the list of samples that a precomputed folder keeps: their keys, fingerprints and columns."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..core.identity import group_hashes, without_plain_groups
from ..core.named_splits import named_splits
from ..core.optional import is_optional
from ..core.table import GROUP, ITEM, KEY, POSITION, RECORD, ROW, SPLIT, TEXT, TRAIN_ONLY, Table
from ..order.hashing import Ints
from ..output import write_atomically
from ..storage import paths
from ..storage.signatures import unsigned_column
from .fingerprints import redacted
from .precomputed import AXIS_INDEX, SAMPLES, PrecomputedFolder, about, as_parquet

_UNLISTED_TYPES = re.compile(r"(binary|union|interval)(?!\w*:)|struct<>")  # but not as the name of a struct's field


class SampleList:
    """The list as a file. Ranks that see the same samples make the same file, so any of them may write it."""

    def __init__(self, samples: pa.Table, metadata: "ListMetadata") -> None:
        self._data = as_parquet(samples, vars(metadata))
        self._suffix = f"-{hashlib.blake2b(self._data, digest_size=8).hexdigest()}.parquet"

    def is_current(self, folder: PrecomputedFolder) -> bool:
        if not folder.sample_lists or not (name := folder.sample_lists[-1]).endswith(self._suffix):
            return False
        return folder.read(SAMPLES, name) == self._data  # or else it is damaged

    def publish(self, folder: PrecomputedFolder) -> None:
        folder = folder.refreshed()
        folder.mark()
        if not self.is_current(folder):
            number = int(folder.sample_lists[-1][:8]) + 1 if folder.sample_lists else 1
            write_atomically(folder.storage, folder.path(SAMPLES, f"{number:08}{self._suffix}"), [self._data])


@dataclass(frozen=True)
class ListMetadata:
    """The metadata of a sample list. The defaults are for what release 0.2 did not store."""

    version: str
    stages: str  # a `settings_digest`
    refused: Sequence[str]  # the keys that were bad or excluded before they got a fingerprint
    rules: int | None = None
    unreadable: Sequence[str] = ()  # those of `refused` that were not excluded
    paths: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # from `path_columns`
    axes: Sequence[
        str
    ] = ()  # of variants, sorted. A sample has a row for each variant, the last axis changing fastest.
    draws: Mapping[str, Any] = field(default_factory=dict)  # by a stage's noise key: its seed and counts, if known
    constants: Mapping[str, str] = field(default_factory=dict)  # the fingerprint of each

    @classmethod
    def of(cls, samples: pa.Table) -> "ListMetadata":
        return cls(**about(samples))


def first_variants(samples: pa.Table, axes: Sequence[str]) -> Ints:
    """Return the row at which each sample of a list starts."""
    indices = [np.zeros(len(samples), np.int64), *(axis_indices(samples, axis) for axis in axes)]
    return np.flatnonzero(~np.any(indices, axis=0))


def axis_indices(samples: pa.Table, axis: str) -> Ints:
    return np.asarray(samples[AXIS_INDEX.format(axis)].fill_null(0), np.int64)  # a source of a mix may lack the axis


def path_columns(tables: Sequence[Table]) -> dict[str, dict[str, Any]]:
    """Return what a load stage needs to know of each path column. The root is "" if the sources' roots differ."""
    found = {}
    for name in dict.fromkeys(name for table in tables for name in table.roots if _is_listed(table, name)):
        having = [table for table in tables if table.has(name)]
        if all(name in table.roots for table in having):
            roots = {paths.redact(table.roots[name]) for table in having}
            found[name] = {
                "root": roots.pop() if len(roots) == 1 else "",
                "format": having[0].formats.get(name),
                "rows": having[0].row_columns.get(name),
                "optional": any(is_optional(table, name) for table in having),
            }
    return found


def listed_columns(table: Table, prefix: str, path_facts: Mapping[str, Mapping[str, Any]]) -> dict[str, pa.Array]:
    """Return one source's part of the list. A reader gives each sample the same key and split from it."""
    keys = {KEY: table.column(KEY), POSITION: unsigned_column(table.column(KEY if table.has(ITEM) else POSITION))}
    start, separator = pa.scalar(prefix, TEXT), pa.scalar("", TEXT)
    columns = {name: pc.binary_join_element_wise(start, column, separator) for name, column in keys.items()}
    if prefix or any(map(without_plain_groups(table).has, (GROUP, RECORD, ROW, ITEM))):  # or else it is the key
        columns[GROUP] = pa.array(group_hashes(table))
    if (splits := named_splits(table)).null_count < len(table):
        columns[SPLIT] = splits
    if table.has(TRAIN_ONLY):
        columns[TRAIN_ONLY] = table.column(TRAIN_ONLY)
    for name in (name for name in table.names if _is_listed(table, name)):
        column = redacted(table, name) if name in table.roots else table.stored(name)
        if name in path_facts and not path_facts[name]["root"]:
            root = paths.redact(table.roots[name])
            column = pa.array([path and paths.join(root, path) for path in column.to_pylist()], TEXT)
        column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
        columns[name] = unsigned_column(column) if column.type in (pa.string(), TEXT) else column
    return columns


def _is_listed(table: Table, name: str) -> bool:
    """Leave out bytes, which may be whole images, what Parquet cannot hold, and names such as `__shard_0__`."""
    is_ours = name.startswith("__") and name.endswith("__")
    return name in table.names and not is_ours and not _UNLISTED_TYPES.search(str(table.stored(name).type))


def join_sources(parts: Sequence[dict[str, pa.Array]]) -> pa.Table:
    """Concatenate the sources' columns. A column whose types conflict becomes text, as it does in a manifest."""
    for name in dict.fromkeys(name for part in parts for name in part):
        having = [part for part in parts if name in part]
        try:
            pa.unify_schemas([pa.schema([(name, part[name].type)]) for part in having], promote_options="permissive")
        except pa.ArrowException:
            for part in having:
                part[name] = pa.array([None if x is None else str(x) for x in part[name].to_pylist()], TEXT)
    samples = pa.concat_tables(map(pa.table, parts), promote_options="permissive").combine_chunks()
    return samples.drop_columns([POSITION]) if samples[POSITION].equals(samples[KEY]) else samples
