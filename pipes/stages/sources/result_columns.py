"""Builds the table columns that say where each sample's precomputed results are, and what shapes they have."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.arguments import as_list
from ...core.names import matching
from ...core.stage import Fields
from ...core.table import KEY, TEXT
from ...errors import RecipeError
from ...order.hashing import Ints
from ...stored import precomputed as layout
from ...stored.precomputed import AXIS_INDEX, AXIS_VALUE, SHAPE
from ...stored.result_fields import FieldPath, Form, Forms, flat_name
from ..load.results import GROUP_BITS, ResultColumns
from .outputs import ChosenSamples

Pad = Fields | Mapping[str, int] | None
_NONE = "none"  # the shape of a result that is None, as text


class LocatedResults(NamedTuple):
    columns: dict[str, pa.Array]
    labels: list[pa.Array]  # for each field, a text that is equal for samples that can be collated together
    pads: dict[str, int]  # the dimension of each padded field
    required: list[str]  # the fields that are a tensor in every result


def locate_results(samples: ChosenSamples, number: int, forms: Forms, pad: Pad) -> LocatedResults:
    """Return the columns for the fields `forms` of the folder `number`."""
    results, found, firsts = samples.output.folder.results, samples.output.found[samples.rows], samples.offsets[:-1]
    stored, names = results.rows.drop_columns([KEY, layout.FINGERPRINT]).take(found), ResultColumns.of(number)
    shards = pa.array([f"{layout.SHARDS}/{name}.safetensors" for name in results.names], TEXT)
    groups = stored[layout.GROUP].to_numpy().astype(np.int64)
    cells = {  # for each variant
        names.shard: pa.DictionaryArray.from_arrays(results.shards[found].astype(np.int32), shards),
        names.place: pa.array(groups << GROUP_BITS | stored[layout.ROW].to_numpy()),
    }
    values: list[dict[str, Any]] = [{}] * len(found)
    if "value" in forms.values():
        cells[names.values] = results.texts(layout.VALUES, found)
        values = [json.loads(text or "{}") for text in cells[names.values].to_pylist()]
    located = LocatedResults({name: column.take(firsts) for name, column in cells.items()}, [], {}, [])
    for path, form in forms.items():
        name = flat_name(path)
        if form in ("value", "none"):
            label = pa.array(["" if name in result else _NONE for result in values], pa.string())
        else:
            shapes = stored[name + SHAPE].combine_chunks()
            label, lengths, dim = _bucket_labels(shapes, path, form, pad)
            longest = np.lexsort([-lengths, samples.owners])[firsts] if samples.axes else firsts
            located.columns[name + SHAPE] = shapes.take(longest)
            located.pads.update({} if dim is None else {name: dim})
            located.required.extend([] if shapes.null_count else [name])
        located.labels.append(label.take(firsts))
        if (row := pc.index(pc.equal(label, located.labels[-1].take(samples.owners)), False).as_py()) >= 0:
            key = samples.inputs[KEY][samples.owners[row]]
            raise RecipeError(
                f"{samples.output.folder}: the variants of {key} differ in the shape of {name!r}, "
                "and must share a bucket. Name it in `pad`, or make samples of them with explode."
            )
    if samples.axes:
        cells[names.shard] = cells[names.shard].dictionary_decode()
        for axis in samples.axes:
            cells[AXIS_INDEX.format(axis)] = pa.array(samples.indices(axis), pa.int32())
            cells[AXIS_VALUE.format(axis)] = samples.values(axis)
        records = pa.StructArray.from_arrays(list(cells.values()), list(cells))
        located.columns[names.variants] = pa.LargeListArray.from_arrays(samples.offsets, records)
    return located


def _bucket_labels(shapes: pa.Array, path: FieldPath, form: Form, pad: Pad) -> tuple[pa.Array, Ints, int | None]:
    """Return each shape as text without its padded dimension, its size there, and that dimension."""
    coded = pc.binary_join(shapes.cast(pa.list_(pa.string())), "x").dictionary_encode()
    distinct = [[int(size) for size in text.split("x") if size] for text in coded.dictionary.to_pylist()]
    dim = _pad_dim(distinct, path, form, pad)
    texts = ["x".join(str(size) for place, size in enumerate(shape) if place != dim) for shape in distinct]
    lengths = [0 if dim is None else sum(shape[dim : dim + 1]) for shape in distinct]
    labels = pa.array(texts, pa.string()).take(coded.indices).fill_null(_NONE)
    return labels, np.asarray(pa.array(lengths, pa.int64()).take(coded.indices).fill_null(0)), dim


def _pad_dim(shapes: Sequence[Sequence[int]], path: FieldPath, form: Form, pad: Pad) -> int | None:
    """Return the dimension along which a field with these distinct `shapes` is padded, if it is."""
    varying = [dim for dim, sizes in enumerate(zip(*shapes, strict=False)) if len(set(sizes)) > 1]
    rank, guess = max(map(len, shapes), default=0), varying[0] if len(varying) == 1 else 0
    if pad is None:
        return guess if form == "list" and rank in (1, 2) and len(varying) < 2 else None
    pattern = next((pattern for pattern in pad_patterns(pad) if matching(pattern, names_of(path))), None)
    if pattern is None or not isinstance(pad, Mapping):
        return None if pattern is None else guess
    if not -rank <= pad[pattern] < rank:
        raise RecipeError(f"pad: {flat_name(path)!r} has no dimension {pad[pattern]}, only {rank}. Correct it.")
    return pad[pattern] % rank


def pad_patterns(pad: Pad) -> list[str]:
    return list(pad) if isinstance(pad, Mapping) else as_list(pad)


def names_of(path: FieldPath) -> list[str]:
    """Return the dotted names of a field and of the dicts around it."""
    return [flat_name(path[: length + 1]) for length in range(len(path))]
