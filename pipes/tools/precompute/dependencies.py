"""Finds the columns, files and stages that decide the encoder's input, from what the stages declare."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.names import is_glob, matching
from ...core.rows import Rows, SampleIndices
from ...core.stage import Declaration, RowsStage, is_automatic
from ...core.table import KEY, SOURCE, Table
from ...core.variants import Axis
from ...errors import PipeError, RecipeError
from ...plan.sources import PlannedSource, PlannedStage

Trace = frozenset[str | int | Axis]  # what a field was made from: columns by name, stages by number, and variants

_NOTHING: Trace = frozenset()
_UNNAMED = "\0"  # a placeholder for the fields that stages write without declaring their names
_INDICES = -1  # in a trace: the indices of the variants matter, as they do to noise, and not only their values


@dataclass(frozen=True)
class Dependencies:
    columns: Sequence[str]  # sorted; `__key__` and `__source__` may be among them
    files: Sequence[str]  # the columns that hold paths
    stages: Mapping[int, PlannedStage]  # by their number among the sample stages and then the batch stages
    source: PlannedSource  # the source to run, which raises if a file contradicts this analysis
    axes: Collection[Axis]  # the variants that reach the encoder
    needs_indices: bool  # two variants with equal values may still differ
    drawing: Collection[int]  # the stages that draw anew for each variant of `variants(n)`


def find_dependencies(source: PlannedSource, batch_stages: Sequence[PlannedStage], keep: Sequence[str]) -> Dependencies:
    """Trace each field back to its inputs.

    A stage that does not declare what it reads or writes is assumed to read or write everything, except that
    loading a file is assumed to add fields and not to overwrite any.
    """
    table, stages = source.table, [*source.stages, *batch_stages]
    fields: dict[str, Trace] = {name: frozenset([name]) for name in table.names if name not in table.unfetched}
    fields[_UNNAMED] = _NOTHING
    common: set[str | int | Axis] = set()  # the stages that every field depends on, and what `keep` does
    all_draws = [axis for planned in source.stages for axis in planned.axes if axis.is_draws]
    earlier_axes, drawing = list[Axis](), set[int]()
    files, untouched = set(table.roots), dict[int, dict[str, Trace]]()
    kept, unnamed = dict[str, Trace](), _NOTHING  # `keep` takes a field's last value, even if a stage then drops it
    for number, planned in enumerate([*stages, None]):
        kept |= {name: fields[name] for name in keep if name in fields}
        unnamed |= fields[_UNNAMED]
        if number == len(source.stages):
            common.update(*(kept.get(name, unnamed | {name}.intersection(table.names)) for name in keep))
        if planned is None or is_automatic(stage := planned.stage):
            continue
        declared = stage.declare()
        if planned.axes:
            earlier_axes += planned.axes
            _add_variants(planned, fields)
            continue
        if declared.arranges and (arranged := _arranged(source, stage, fields)) is not None:
            fields = arranged
            common.add(number)
            continue
        trace = _read(stage, declared, fields) | {number}
        is_after_draws = any(axis.is_draws for axis in earlier_axes)
        if all_draws and number < len(source.stages) and _draws_variants(stage, is_after_draws):
            trace |= {*(earlier_axes if is_after_draws else all_draws), _INDICES}
            drawing.add(number)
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
        {number: planned for number, planned in enumerate(stages) if number in found},
        dataclasses.replace(source, stages=guarded),
        {cause for cause in found if isinstance(cause, Axis)},
        _INDICES in found,
        {number for number in drawing if number in found},
    )


def _add_variants(planned: PlannedStage, fields: dict[str, Trace]) -> None:
    """Trace the columns of a variants stage. An item stands for itself, so editing one caption encodes only that."""
    declared, trace = planned.stage.declare(), _NOTHING
    for name in declared.reads or ():
        if (of_list := fields.pop(name, _NOTHING)) != {name}:  # a stage has changed the list
            trace |= of_list | {_INDICES}
    fields |= {axis.name: trace | {axis} for axis in planned.axes if axis.name in declared.writes}


def _draws_variants(stage: RowsStage, is_after_draws: bool) -> bool:
    """Tell whether a stage may draw. A user's function must be declared random, or else follow `variants(n)`.

    Nothing can come before the stage that gets a dataset's items, so that one always may.
    """
    gets_items = stage.declare().loads and stage.declare().writes_more
    return stage.is_random() or (users_object(stage) is not None and (is_after_draws or gets_items))


def users_object(stage: RowsStage) -> Any:
    """Return the user's code that a stage runs: the stage itself, the function of `map`, a dataset, or None."""
    if not type(stage).__module__.startswith("latentpipes."):
        return stage
    declared = stage.declare()
    return (
        next(iter(vars(stage).values())) if declared.needs_values and (declared.loads or declared.writes_more) else None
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
