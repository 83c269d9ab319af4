"""Gives each variant of a sample a row of the sample list, and a fingerprint."""

import json
from typing import Any

import numpy as np
import pyarrow as pa

from ...core.stage import VariantsStage
from ...core.table import CHUNK, TEXT
from ...core.variants import all_variants
from ...order.hashing import Ints
from ...plan.sources import PlannedSource
from ...stored.fingerprints import extended
from ...stored.precomputed import AXIS_INDEX, AXIS_VALUE, FINGERPRINT
from ...stored.settings import settings_of
from .dependencies import Dependencies


def with_variants(
    source: PlannedSource, used: Dependencies, columns: dict[str, Any], seed: int
) -> tuple[Ints, dict[str, Any]]:
    """Give the list's `columns` a row for each variant. Return the table's row for each of them too."""
    rows = np.arange(len(source.table))
    stages = {
        axis.name: planned.stage
        for planned in source.stages
        for axis in planned.axes
        if axis in used.axes and isinstance(planned.stage, VariantsStage)
    }
    counts = {name: stages[name].counts(name, source.table, rows) for name in sorted(stages)}
    named = [name for name in counts if name in stages[name].declare().writes]
    if not (counts := {name: count for name, count in counts.items() if name in named or count.max() > 1}):
        return rows, columns
    rows, indices = all_variants(counts, len(rows))
    columns, fingerprints = {name: column.take(rows) for name, column in columns.items()}, []
    values: dict[str, list[str]] = {name: [] for name in counts}
    for start in range(0, len(rows), CHUNK):
        part = slice(start, start + CHUNK)
        for name, found in values.items():
            items = stages[name].values(name, source.table, rows[part], indices[name][part])
            found += (json.dumps(settings_of(item), sort_keys=True) for item in items)
        keys, numbers = source.table.keys(rows[part]), {name: x[part].tolist() for name, x in indices.items()}
        for place, fingerprint in enumerate(columns[FINGERPRINT][part].to_pylist()):
            # The first draw adds nothing, so it is the result that release 0.2 stored.
            details: list[Any] = [[name, values[name][start + place]] for name in named]
            if used.needs_indices and (later := {name: x[place] for name, x in numbers.items() if x[place]}):
                details += [later, keys[place], seed]
            fingerprints.append(extended(fingerprint, *details) if details else fingerprint)
    columns[FINGERPRINT] = pa.array(fingerprints, TEXT)
    for name in counts:
        columns[AXIS_INDEX.format(name)] = pa.array(indices[name], pa.int32())
        columns[AXIS_VALUE.format(name)] = pa.array(values[name], TEXT)
    return rows, columns
