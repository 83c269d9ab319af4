"""Which columns, files and stages decide what reaches the encoder, by what the stages declare."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..core.names import is_glob, matching
from ..core.rows import Picks, Rows
from ..core.stage import RowsStage
from ..core.table import KEY, SOURCE
from ..errors import PipeError
from ..plan.sources import PlannedSource, PlannedStage

Trace = frozenset[str | int]  # what a field was made from: columns by name, and stages by number


@dataclass(frozen=True)
class Causes:
    columns: Sequence[str]  # sorted; `__key__` may be among them
    files: Sequence[str]  # those of the columns that hold paths
    stages: Sequence[PlannedStage]


def causes_of(source: PlannedSource, stages: Sequence[PlannedStage]) -> Causes:
    """Where a stage does not say what it reads or writes, that is taken to be everything."""
    table = source.table
    fields: dict[str, Trace] = {name: frozenset([name]) for name in table.names}
    common: set[str | int] = set()  # of every field
    files = set(table.roots)
    for number, planned in enumerate(stages):
        stage, declared = planned.stage, planned.stage.declare()
        if declared.arranges and (arranged := _arranged(source, stage, fields)) is not None:
            fields = arranged
            common.add(number)
            continue
        patterns = ["*"] if declared.reads is None else declared.reads
        reads = [name for pattern in patterns for name in matching(pattern, fields)]
        trace: Trace = frozenset(
            [number, *{KEY, SOURCE}.intersection(patterns), *(x for y in reads for x in fields[y])]
        )
        trace |= {KEY} if stage.is_random() or (declared.arranges and declared.reads is None) else set()
        if declared.loads and not declared.needs_values:
            files.update(x for pattern in patterns[:1] for x in matching(pattern, fields) if fields[x] == {x})
        if declared.writes_more or declared.arranges or any(map(is_glob, declared.writes)):
            common |= trace
        elif not declared.writes:  # such as a cast
            common.add(number)
        for name in (x for pattern in declared.writes for x in (matching(pattern, fields) or [pattern])):
            fields[name] = trace | fields.get(name, frozenset())
    found = common.union(*fields.values())
    found |= {rows for shards, rows in table.row_columns.items() if shards in found}
    columns = sorted(cause for cause in found if isinstance(cause, str))
    return Causes(
        columns, [name for name in columns if name in files], [x for number, x in enumerate(stages) if number in found]
    )


def _arranged(source: PlannedSource, stage: RowsStage, fields: dict[str, Trace]) -> dict[str, Trace] | None:
    """Such a stage never looks into a value, so it can run on traces. None if it needs a field that nobody declared."""
    first = np.zeros(1, np.int64)
    unnamed: dict[str, Trace] = {x: frozenset() for x in stage.declare().reads or () if not is_glob(x)}
    unnamed = {name: trace for name, trace in unnamed.items() if name not in (KEY, SOURCE)}
    columns = {name: [trace] for name, trace in (unnamed | fields).items()}
    rows = Rows({**columns}, Picks(0, 0, 0, first, first, first), source.storage, source.table, set())
    try:
        stage.run(rows)
    except PipeError:
        return None
    return {name: _merged(values[0]) for name, values in rows.columns.items()}


def _merged(value: object) -> Trace:
    """Besides traces, there can only be the sample's key, its source, and whether it is padding."""
    if isinstance(value, frozenset):
        return value
    if isinstance(value, dict | list | tuple):
        return frozenset().union(*map(_merged, value.values() if isinstance(value, dict) else value))
    return frozenset([KEY if isinstance(value, str) else SOURCE])
