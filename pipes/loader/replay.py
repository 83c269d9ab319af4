"""Identifies the samples of a step, for `Loader.keys_at`."""

from dataclasses import dataclass

import numpy as np

from ..core.rows import SampleIndices
from ..execute.runner import Runner


@dataclass(frozen=True)
class SampleKey:
    """Says where a sample comes from."""

    key: str  # relative to the data's root; "file#row" for a row of a shard
    files: dict[str, str]  # by column
    row: int | None  # within its shard or manifest
    source: int  # its index in a mix


def keys_of(runner: Runner, indices: SampleIndices) -> list[SampleKey]:
    found = []
    for source, row in zip(indices.sources.tolist(), indices.rows.tolist(), strict=True):
        table = runner.sources[source].table
        found.append(SampleKey(table.keys(np.array([row]))[0], table.files(row), table.row_number(row), source))
    return found
