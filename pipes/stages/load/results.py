"""Loads the results of `precompute`, and picks one variant of each sample."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from ...core.collation import Padding
from ...core.rows import Rows
from ...core.stage import Declaration
from ...core.variants import pick_variants
from ...errors import RecipeError, SampleError
from ...formats.safetensors import read_header
from ...storage import Storage, paths
from ...stored.precomputed import AXIS_INDEX, AXIS_VALUE, tensor_name
from ...stored.result_fields import flat_name, nest
from ...tensors.ref import Ref
from .rows import LoadRows

GROUP_BITS = 32  # a result's place in a shard is one integer, with its group in the high bits and its row below


class ResultColumns(NamedTuple):
    """The names of the table's columns that locate the results of one folder."""

    shard: str
    place: str
    values: str  # JSON with the results that are numbers or text; only if there are any
    variants: str  # lists of records with the columns above and those of the axes; only if there are variants

    @classmethod
    def of(cls, number: int) -> "ResultColumns":
        return cls(*(f"__{name}_{number}__" for name in cls._fields))


class ResultSchema(NamedTuple):
    """What to read from one folder. The table has it as JSON, in the metadata of the shard's column."""

    paths: Sequence[Sequence[str]]  # of each field in nested dicts
    required: Sequence[str]  # the fields that are a tensor in every result
    pads: Mapping[str, int]  # the dimension to pad, by field
    axes: Mapping[str, str]  # for each axis, the name that decides its pick
    columns: Sequence[str]  # the axes whose value the sample gets


@lru_cache(maxsize=64)
def _schema(text: bytes) -> ResultSchema:
    return ResultSchema(*json.loads(text))


@dataclass(frozen=True)
class LoadResults(LoadRows):
    """Loads the results of one folder. Each group of equally shaped rows in a file counts as a shard."""

    number: int  # of the folder

    def declare(self) -> Declaration:
        return Declaration(ResultColumns.of(self.number)[:2], writes_more=True, loads=True, branches=True)

    def run(self, rows: Rows) -> None:
        names = ResultColumns.of(self.number)
        schema = _schema(rows.table.data.field(names.shard).metadata[b"fields"])
        cells = {name: rows.columns.pop(name, None) for name in names[:3]}
        if schema.axes:
            cells = _pick(rows, names, schema)
            rows.columns |= {
                axis: list(map(json.loads, cells[AXIS_VALUE.format(axis)] or ())) for axis in schema.columns
            }
        places, fields = np.array(cells[names.place], np.int64), list(map(flat_name, schema.paths))
        groups = list(zip(cells[names.shard] or (), (places >> GROUP_BITS).tolist(), strict=True))
        before, rows.columns = rows.columns, {}
        if fields:
            numbers = (places & ((1 << GROUP_BITS) - 1)).tolist()
            open_group = partial(_open_group, rows.storage, fields, schema.required, self.stage_label())
            self._load_rows(rows, groups, numbers, open_group)
        if len(schema.required) < len(fields) or any(len(path) > 1 for path in schema.paths):
            texts = cells.get(names.values) or [None] * len(rows)
            rows.replace([_result(schema.paths, *both) for both in zip(rows.samples(), texts, strict=True)])
        rows.columns = before | rows.columns
        rows.modes |= {name: Padding(dim) if dim else "pad" for name, dim in schema.pads.items()}


def _pick(rows: Rows, names: ResultColumns, schema: ResultSchema) -> dict[str, Any]:
    """Return the cells of one variant of each sample."""
    column = rows.table.stored(names.variants)
    offsets = column.offsets.to_numpy()
    starts, ends = offsets[rows.picks.rows], offsets[rows.picks.rows + 1]
    chosen = np.zeros(len(rows), np.int64)
    if rows.check is not None:
        rows.check.num_branches = max(rows.check.num_branches, int((ends - starts).max()))
        chosen = rows.check.branch % (ends - starts)
    elif rows.picks.variants is not None:
        raise RecipeError("the folder has variants, and only one of each sample would be encoded. Use its inputs.")
    else:
        for axis, name in schema.axes.items():
            counts = column.values.field(AXIS_INDEX.format(axis)).take(ends - 1).to_numpy() + 1
            chosen = chosen * counts + pick_variants(rows, name, counts.tolist())
    records = column.values.take(starts + chosen)
    cells = {field.name: values.to_pylist() for field, values in zip(records.type, records.flatten(), strict=True)}
    return cells | {names.shard: [paths.join(rows.table.roots[names.shard], name) for name in cells[names.shard]]}


def _result(field_paths: Sequence[Sequence[str]], tensors: Mapping[str, Any], values: str | None) -> dict[str, Any]:
    found = {**tensors, **json.loads(values or "{}")}
    return nest({tuple(path): found.get(flat_name(path)) for path in field_paths})


def _open_group(
    storage: Storage, fields: Sequence[str], required: Sequence[str], label: str, shard: tuple[str, int], _: object
) -> Mapping[str, Ref]:
    path, group = shard
    stored, refs = read_header(storage.open(path)).tensors, {}
    for field in fields:
        if (name := tensor_name(group, field)) in stored:
            refs[field] = stored[name]
            refs[field].stage = label
        elif field in required:
            cause = f"it has no tensor {name!r}, unlike its index. Delete it, and run precompute again."
            raise SampleError(cause, file=paths.redact(path), kind="missing_key")
    return refs


def read_constant(storage: Storage, locations: Sequence[Any]) -> dict[str, Any]:
    """Return the fields of a constant, given its entry in `Table.constants`."""
    found: dict[str, Any] = {}
    for path, group, row, values, field_paths in locations:
        refs = _open_group(storage, list(map(flat_name, field_paths)), (), "constant", (path, group), None)
        found |= _result(field_paths, {name: ref.row_getter()(row).tensor() for name, ref in refs.items()}, values)
    return found
