"""Naming the samples of a step."""

from dataclasses import dataclass

import numpy as np

from ..core.rows import SampleIndices
from ..execute.runner import Runner


@dataclass(frozen=True)
class SampleKey:
    key: str  # relative to the data's root; "file#row" for a row of a shard
    files: dict[str, str]  # by column
    row: int | None  # within its shard or manifest
    source: int  # of a mix


def keys_of(runner: Runner, picks: SampleIndices) -> list[SampleKey]:
    found = []
    for source, row in zip(picks.sources.tolist(), picks.rows.tolist(), strict=True):
        table = runner.sources[source].table
        found.append(SampleKey(table.keys(np.array([row]))[0], table.files(row), table.row_number(row), source))
    return found
