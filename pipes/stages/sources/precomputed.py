"""Defines the source that reads the output of `precompute`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import lru_cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from typing_extensions import Self

from ...core.arguments import as_list
from ...core.context import Missing, TableContext
from ...core.names import matching
from ...core.rows import Rows
from ...core.stage import Declaration, Fields, RowsStage, Source
from ...core.table import KEY, NAME, POSITION, RECORD, TEXT, Mask, Table
from ...errors import RecipeError, SampleError, warn
from ...formats.safetensors import read_header
from ...messages import format_count, format_list, suggest
from ...order.hashing import Ints
from ...storage import Storage, paths
from ...stored import precomputed as layout
from ...stored.precomputed import FINGERPRINT, SHAPE, PrecomputedFolder, places_in
from ...tensors.ref import Ref
from ..load.rows import LoadRows

SHAPES = "shapes"
_GROUP_BITS = 32  # a sample's place in a shard is one integer, with its group in the high bits and its row below


class _Output:
    """Aligns the samples and results of one folder with the `keys` of all folders."""

    def __init__(self, folder: PrecomputedFolder, samples: pa.Table, keys: pa.Array) -> None:
        self.folder, self.samples = folder, samples
        self.listed = places_in(keys, samples[KEY])
        self.found = np.where(self.listed < 0, -1, folder.results.find(samples[FINGERPRINT])[self.listed])
        failed = places_in(samples[FINGERPRINT], pa.array(folder.bad, TEXT))[self.listed] >= 0
        rejected = places_in(keys, pa.array(layout.about(samples)["refused"], TEXT)) >= 0
        self.bad: Mask = (self.found < 0) & np.where(self.listed < 0, rejected, failed)

    def fields(self) -> dict[str, str]:
        kinds = self.folder.results.fields(self.found[self.found >= 0])
        if len(kinds) > 1:
            raise RecipeError(
                f"{self.folder}: some results have the fields {list(kinds[0])} and others {list(kinds[1])}, so the "
                "encoder changed between runs. Precompute again with a new version."
            )
        if not kinds:
            raise RecipeError(f"{self.folder}: no sample has a result yet. Run its precompute.")
        return kinds[0]


@dataclass(frozen=True)
class PrecomputedRows(Source):
    """Make one sample of each input of `precompute`, with its newest results, still unread.

        lp.precomputed_rows(["cache/video", "cache/text"], columns="caption")

    The table has the input's columns, where the later folder wins; `<field>_shape` for each result; and `shapes`, a
    text that is equal for samples that can be collated together.

    Args:
        root: one output folder, or several that were made from the same samples
        keys: the results that a sample gets, as names or globs
        columns: the input's columns that a sample gets
        pad: the results that `collate` pads along their first dimension; by default those that the encoder gave as
            lists of [length] or [length, width] tensors
        missing: for a sample that still lacks a result in some folder, "error" or "drop"

    Samples that precompute reported as bad are left out, with a warning.
    """

    root: paths.PathLike | Sequence[paths.PathLike]
    _: KW_ONLY
    keys: Fields = "*"
    columns: Fields = ()
    pad: Fields | None = None
    missing: Missing = "error"

    is_repeatable = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(as_list(self.root), "give at least one folder")

    def first_stages(self) -> Sequence[RowsStage]:
        return [LoadResults(number) for number in range(len(as_list(self.root)))]

    def with_captions(self, names: Sequence[str]) -> Self:
        return replace(self, columns="*")

    def table(self, context: TableContext) -> Table:
        folders = [PrecomputedFolder(context.storage, root) for root in as_list(self.root)]
        lists = [folder.samples() for folder in folders]
        keys = pc.unique(pa.chunked_array([chunk for samples in lists for chunk in samples[KEY].chunks], TEXT))
        outputs = [_Output(folder, samples, keys) for folder, samples in zip(folders, lists, strict=True)]
        fields = self._chosen_fields(outputs)
        complete = self._complete_rows(Table(pa.table({NAME: keys}), folders[0].root), outputs, context)
        columns = {NAME: keys.take(complete)}
        for output in outputs:
            inputs = output.samples.drop_columns([KEY, FINGERPRINT]).take(output.listed[complete])
            columns |= dict(zip(inputs.column_names, inputs.columns, strict=True))
        if POSITION in columns:  # the keys of release 0.2, which its states need to resume
            columns |= {RECORD: columns[NAME], NAME: columns.pop(POSITION)}
        field_metadata, bucket_shapes = {}, []
        for number, (output, forms) in enumerate(zip(outputs, fields, strict=True)):
            results, found = output.folder.results, output.found[complete]
            stored = results.rows.drop_columns([KEY, FINGERPRINT]).take(found)
            shards = pa.array([f"{layout.SHARDS}/{name}.safetensors" for name in results.names], TEXT)
            shard, place = _columns(number)
            columns[shard] = pa.DictionaryArray.from_arrays(results.shards[found].astype(np.int32), shards)
            groups = stored[layout.GROUP].to_numpy().astype(np.int64)
            columns[place] = pa.array(groups << _GROUP_BITS | stored[layout.ROW].to_numpy())
            columns |= {name + SHAPE: stored[name + SHAPE] for name in forms}
            padded = [name for name, form in forms.items() if self._pads(name, form, stored[name + SHAPE])]
            bucket_shapes += [pc.list_slice(stored[name + SHAPE], int(name in padded), 1 << 20) for name in forms]
            field_metadata[shard] = json.dumps([list(forms), padded])
        texts = [pc.binary_join(shapes.cast(pa.list_(pa.string())), "x") for shapes in bucket_shapes]
        columns[SHAPES] = pc.binary_join_element_wise(*texts, ",").combine_chunks().dictionary_encode()
        data = pa.table(columns).combine_chunks()
        schema = [
            x.with_metadata({"fields": field_metadata[x.name]}) if x.name in field_metadata else x for x in data.schema
        ]
        roots = {_columns(number)[0]: folder.root for number, folder in enumerate(folders)}
        table = Table(pa.table(data.columns, schema=pa.schema(schema)), folders[0].root, roots)
        fetched = {name for number in range(len(folders)) for name in _columns(number)}
        for pattern in as_list(self.columns):
            names = matching(pattern, table.names)
            fetched.update(name for name in names if name == pattern or not any(name in x for x in fields))
            self.require(names, f"there is no column {pattern!r}. {suggest(pattern, table.names)[:-1]}")
        return replace(table, complete=len(complete) == len(keys), unfetched=sorted(set(table.names) - fetched))

    def _chosen_fields(self, outputs: Sequence[_Output]) -> list[dict[str, str]]:
        """Return the fields to read from each folder, with their forms."""
        stored = [output.fields() for output in outputs]
        every = [name for fields in stored for name in fields]
        for name in (*as_list(self.keys), *as_list(self.pad)):
            self.require(matching(name, every), f"there is no result {name!r}. {suggest(name, every)[:-1]}")
        self.require(as_list(self.keys), "keys must name a result")
        wanted = {name for pattern in as_list(self.keys) for name in matching(pattern, every)}
        duplicated = sorted(name for name in wanted if every.count(name) > 1)
        self.require(
            not duplicated, f"several folders have the result {format_list(duplicated)}. To combine datasets, use mix"
        )
        return [{name: form for name, form in fields.items() if name in wanted} for fields in stored]

    def _pads(self, name: str, form: str, shapes: pa.ChunkedArray) -> bool:
        if self.pad is not None:
            return any(matching(pattern, [name]) for pattern in as_list(self.pad))
        return form == "list" and pc.max(pc.list_value_length(shapes)).as_py() in (1, 2)

    def _complete_rows(self, table: Table, outputs: Sequence[_Output], context: TableContext) -> Ints:
        """Return the rows that have a result in every folder, and warn or raise for the others."""
        excluded = {line["key"] for line in context.exclusions.lines}
        for output in outputs:
            left_out = [*table.keys(np.flatnonzero(output.bad)), *layout.about(output.samples)["refused"]]
            context.exclusions.bad_keys |= excluded.intersection(left_out)
            if count := int((output.bad & ~table.drop_mask()).sum()):
                context.dropped += count
                warn(f"Left out {format_count(count, 'bad sample')}; see {output.folder}/{layout.REPORT}.")
            table = table.mark_dropped(output.bad)
        for output in outputs:
            for mask, what in (
                (output.listed < 0, f"entry in {output.folder}, which was made from other samples"),
                (output.found < 0, f"result in {output.folder}, whose precompute is not finished"),
            ):
                if self.missing == "drop":
                    table = context.handle_missing(table, mask, what, "drop", str)
                    continue
                cause, file = "{} has no {}. Run it again, or pass missing='drop'.", str(output.folder)
                lacking = table.keys(np.flatnonzero(mask & ~table.drop_mask()))
                errors = [SampleError(cause.format(key, what), file=file, kind="missing", key=key) for key in lacking]
                context.reject(errors, f"of {len(table):,} samples have no {what}")
                table = table.mark_dropped(mask)
        return np.flatnonzero(~table.drop_mask())


def _columns(number: int) -> tuple[str, str]:
    """Return the names of the columns with each sample's shard in the folder `number`, and its place there."""
    return f"__shard_{number}__", f"__place_{number}__"


_parse_json = lru_cache(maxsize=64)(json.loads)


@dataclass(frozen=True)
class LoadResults(LoadRows):
    """Loads the results of one folder. Each group of equally shaped rows in a file counts as a shard."""

    number: int  # of the folder

    def declare(self) -> Declaration:
        return Declaration(_columns(self.number), writes_more=True, loads=True)

    def run(self, rows: Rows) -> None:
        shard, place = _columns(self.number)
        places = np.array(rows.columns.pop(place), np.int64)
        groups = list(zip(rows.columns.pop(shard), (places >> _GROUP_BITS).tolist(), strict=True))
        fields, padded = _parse_json(rows.table.data.field(shard).metadata[b"fields"])
        if fields:
            numbers = (places & ((1 << _GROUP_BITS) - 1)).tolist()
            self._load_rows(rows, groups, numbers, partial(_open_group, rows.storage, fields, self.stage_label()))
        rows.modes |= dict.fromkeys(padded, "pad")


def _open_group(
    storage: Storage, fields: Sequence[str], label: str, shard: tuple[str, int], numbers: list[int]
) -> Mapping[str, Ref]:
    path, group = shard
    stored, refs = read_header(storage.open(path)).tensors, {}
    for field in fields:
        if (name := layout.tensor_name(group, field)) not in stored:
            cause = f"it has no tensor {name!r}, unlike its index. Delete it, and run precompute again."
            raise SampleError(cause, file=paths.redact(path), kind="missing_key")
        refs[field] = stored[name]
        refs[field].stage = label
    return refs
