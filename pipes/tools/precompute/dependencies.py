"""Finds the columns, files and stages that decide the encoder's input, from what the stages declare."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...core.names import is_glob, matching
from ...core.rows import Rows, SampleIndices
from ...core.stage import Declaration, RowsStage, is_automatic_check
from ...core.table import KEY, SOURCE, Table
from ...errors import PipeError, RecipeError
from ...plan.sources import PlannedSource, PlannedStage

Trace = frozenset[str | int]  # what a field was made from: columns by name, and stages by number

_NOTHING: Trace = frozenset()
_UNNAMED = "\0"  # a placeholder for the fields that stages write without declaring their names


@dataclass(frozen=True)
class Dependencies:
    columns: Sequence[str]  # sorted; `__key__` and `__source__` may be among them
    files: Sequence[str]  # the columns that hold paths
    stages: Sequence[PlannedStage]
    source: PlannedSource  # the source to run, which raises if a file contradicts this analysis


def find_dependencies(source: PlannedSource, batch_stages: Sequence[PlannedStage]) -> Dependencies:
    """Trace each field back to its inputs.

    A stage that does not declare what it reads or writes is assumed to read or write everything, except that
    loading a file is assumed to add fields and not to overwrite any.
    """
    table, stages = source.table, [*source.stages, *batch_stages]
    fields: dict[str, Trace] = {name: frozenset([name]) for name in table.names if name not in table.unfetched}
    fields[_UNNAMED] = _NOTHING
    common: set[str | int] = set()  # the stages that every field depends on
    files, untouched = set(table.roots), dict[int, dict[str, Trace]]()
    for number, (stage, *_) in enumerate(stages):
        declared = stage.declare()
        if is_automatic_check(stage):
            continue
        if declared.arranges and (arranged := _arranged(source, stage, fields)) is not None:
            fields = arranged
            common.add(number)
            continue
        trace = _read(stage, declared, fields) | {number}
        opens = declared.loads and not declared.needs_values and declared.reads
        if opens:
            files.update(x for x in matching(opens[0], fields) if fields[x] == {x} and _is_text(table, x))
        written = [name for pattern in declared.writes for name in matching(pattern, fields) or [pattern]]
        if declared.writes_more and opens and number < len(source.stages):
            untouched[number] = {name: origin for name, origin in fields.items() if name not in (*written, _UNNAMED)}
        elif declared.writes_more or declared.arranges:
            written += fields
        elif not written:  # such as a cast
            common.add(number)
        if number in untouched or any(map(is_glob, declared.writes)):
            written.append(_UNNAMED)
        for name in written:
            fields[name] = trace | fields.get(name, _NOTHING)
    found = common.union(*fields.values())
    found |= {rows for shards, rows in table.row_columns.items() if shards in found}
    columns = sorted(cause for cause in found if isinstance(cause, str))
    guarded = list(source.stages)
    for number in untouched.keys() - found:
        protected = [name for name, trace in untouched[number].items() if trace <= found]
        guarded[number] = guarded[number]._replace(stage=_GuardedLoad(guarded[number].stage, protected))
    return Dependencies(
        columns,
        [name for name in columns if name in files],
        [planned for number, planned in enumerate(stages) if number in found],
        dataclasses.replace(source, stages=guarded),
    )


def _is_text(table: Table, name: str) -> bool:
    return "string" in str(table.stored(name).type)


def _read(stage: RowsStage, declared: Declaration, fields: dict[str, Trace]) -> Trace:
    """Return what a stage reads. Any argument that names a field counts, because a miss would mix up results."""
    if declared.reads is None:
        return _NOTHING.union(*fields.values(), [KEY] * (stage.is_random() or declared.arranges))
    named = [x for x in vars(stage).values() if isinstance(x, str) and x in fields and x not in declared.writes]
    names = [name for pattern in (*declared.reads, *named) for name in matching(pattern, fields)]
    names += [_UNNAMED for pattern in declared.reads if pattern not in fields]
    identity = {KEY, SOURCE}.intersection([*declared.reads, *[KEY] * stage.is_random()])
    return _NOTHING.union(identity, *(fields[name] for name in names))


def _arranged(source: PlannedSource, stage: RowsStage, fields: dict[str, Trace]) -> dict[str, Trace] | None:
    """Run a stage that only rearranges fields on their traces. Return None if it needs an undeclared field."""
    first, reads, unnamed = np.zeros(1, np.int64), stage.declare().reads, fields[_UNNAMED]
    asked = {name: unnamed for name in reads or () if not is_glob(name) and name not in (KEY, SOURCE)}
    columns = {name: [trace] for name, trace in (asked | fields).items()}
    rows = Rows({**columns}, SampleIndices(0, 0, 0, first, first, first), source.storage, source.table)
    try:
        stage.run(rows)
    except PipeError:
        return None
    matched = unnamed if reads is None or any(map(is_glob, reads)) else _NOTHING  # a glob may match unnamed fields
    return {_UNNAMED: matched} | {name: _merged(values[0]) | matched for name, values in rows.columns.items()}


def _merged(value: object) -> Trace:
    """Join the traces in `value`. Any other leaf is the sample's key, its source or its padding flag."""
    if isinstance(value, frozenset):
        return value
    if isinstance(value, dict | list | tuple):
        return _NOTHING.union(*map(_merged, value.values() if isinstance(value, dict) else value))
    return frozenset([KEY if isinstance(value, str) else SOURCE])


@dataclass(frozen=True)
class _GuardedLoad(RowsStage):
    """Wraps a load whose files are in no fingerprint, and raises if it changes one of `fields`."""

    stage: RowsStage
    fields: Sequence[str]

    def stage_label(self) -> str:
        return self.stage.stage_label()

    def declare(self) -> Declaration:
        return self.stage.declare()

    def run(self, rows: Rows) -> None:
        before = dict(rows.columns)
        self.stage.run(rows)
        for name in self.fields:
            if rows.columns.get(name) is not before.get(name):
                raise RecipeError(
                    f"its file overwrites the field {name!r}, so precompute cannot tell what the encoder gets. "
                    "Name what to load, with `keys`."
                )
