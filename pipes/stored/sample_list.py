"""Builds the list of samples that a precomputed folder keeps: their keys, fingerprints and columns."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ..core.identity import group_hashes
from ..core.named_splits import named_splits
from ..core.table import GROUP, KEY, POSITION, SPLIT, TEXT, Table
from ..output import write_atomically
from ..storage.signatures import unsigned_column
from .fingerprints import redacted
from .precomputed import FINGERPRINT, SAMPLES, PrecomputedFolder, as_parquet
from .rules import RULES


class SampleList:
    """The list as a file. Ranks that see the same samples make the same file, so any of them may write it."""

    def __init__(self, samples: pa.Table, about: Mapping[str, Any]) -> None:
        self._data = as_parquet(samples, about)
        self._suffix = f"-{hashlib.blake2b(self._data, digest_size=8).hexdigest()}.parquet"

    def is_current(self, folder: PrecomputedFolder) -> bool:
        return bool(folder.sample_lists) and folder.sample_lists[-1].endswith(self._suffix)

    def publish(self, folder: PrecomputedFolder) -> None:
        folder = folder.refreshed()
        folder.mark()
        if not self.is_current(folder):
            number = int(folder.sample_lists[-1][:8]) + 1 if folder.sample_lists else 1
            write_atomically(folder.storage, folder.path(SAMPLES, f"{number:08}{self._suffix}"), [self._data])


def list_metadata(version: str, stages: str, left_out: Iterable[str]) -> dict[str, Any]:
    """Return the list's metadata. `stages` is a `settings_digest`, and `left_out` has the bad and excluded keys."""
    return {"version": version, "stages": stages, "refused": sorted(left_out), "rules": RULES}


def listed_columns(table: Table, prefix: str, fingerprints: pa.ChunkedArray) -> dict[str, pa.Array]:
    """Return one source's part of the list. A reader gives each sample the same key and split from it.

    Binary columns are left out, because they may hold whole images.
    """
    keys = {KEY: table.column(KEY), POSITION: unsigned_column(table.column(POSITION))}
    start, separator = pa.scalar(prefix, TEXT), pa.scalar("", TEXT)
    columns = {name: pc.binary_join_element_wise(start, column, separator) for name, column in keys.items()}
    columns[GROUP] = pa.array(group_hashes(table))
    if (splits := named_splits(table)).null_count < len(table):
        columns[SPLIT] = splits
    columns[FINGERPRINT] = fingerprints
    for name in table.names:
        column = redacted(table, name) if name in table.roots else table.stored(name)
        column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
        if name != FINGERPRINT and "binary" not in str(column.type):
            columns[name] = unsigned_column(column) if column.type in (pa.string(), TEXT) else column
    return columns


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
