"""Defines the source that reads the output of `precompute`."""

import json
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from typing_extensions import Self

from ...core.arguments import as_list
from ...core.context import Missing, TableContext
from ...core.names import matching
from ...core.optional import as_optional
from ...core.stage import Fields, RowsStage, Source
from ...core.table import CLASS, GROUP, KEY, NAME, POSITION, RECORD, TEXT, TRAIN_ONLY, WEIGHT, Table
from ...errors import SampleError, warn
from ...messages import format_count, format_list, suggest
from ...order.hashing import Ints
from ...storage import paths
from ...stored import precomputed as layout
from ...stored.precomputed import PrecomputedFolder
from ...stored.result_fields import Forms, top_names
from ..load.results import LoadResults, ResultColumns, ResultSchema
from ..table.weight import as_inherited
from .outputs import ChosenSamples, Output, pick_names, require_agreement
from .result_columns import Pad, locate_results, names_of, pad_patterns

SHAPES = "shapes"
_MAX_FAILED, _MAX_FAILED_SHARE = 10, 0.01  # more bad samples than both of these must be excluded explicitly


@dataclass(frozen=True)
class PrecomputedRows(Source):
    """Make one sample of each input of `precompute`, with its newest results, still unread.

        lp.precomputed_rows(["cache/video", "cache/text"], columns="caption", version=["wan2.1", "t5"])

    The table has the input's columns; `<field>_shape` for each result, of its longest variant; and `shapes`, a text
    that is equal for samples that can be collated together. Each visit picks one variant and reads only that.

    Args:
        root: one output folder, or several that were made from the same samples
        keys: the results that a sample gets, as names or globs
        columns: the input's columns that a sample gets, including those of `variants`
        pad: the results that `collate` pads, or a mapping from them to a dimension. By default they are those that the
            encoder gave as lists of tensors with one or two dimensions, and the dimension is the one that varies.
        missing: for a sample that still lacks a result in some folder, "error" or "drop"
        version: the encoder's version, or one for each folder; by default that of the folder's last run
        may_differ: the columns about which the folders may disagree; the last folder's value is used
        weights: draw samples as often as the input's `weight` stage did

    Samples that precompute reported as bad are left out, with a warning. If they are over 10 and over 1%, they must be
    excluded.
    """

    root: paths.PathLike | Sequence[paths.PathLike]
    _: KW_ONLY
    keys: Fields = "*"
    columns: Fields = ()
    pad: Pad = None
    missing: Missing = "error"
    version: str | Sequence[str | None] | None = None
    may_differ: Fields = ()
    weights: bool = True

    is_repeatable = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(as_list(self.root), "give at least one folder")
        self.require(len(self._versions()) == len(as_list(self.root)), "give one version, or one for each folder")

    def _versions(self) -> Sequence[str | None]:
        return [self.version] * len(as_list(self.root)) if isinstance(self.version, str | None) else self.version

    def first_stages(self) -> Sequence[RowsStage]:
        return [LoadResults(number) for number in range(len(as_list(self.root)))]

    def with_captions(self, names: Sequence[str]) -> Self:
        return replace(self, columns="*")

    def table(self, context: TableContext) -> Table:
        folders = [PrecomputedFolder(context.storage, root) for root in as_list(self.root)]
        lists = [folder.samples(version) for folder, version in zip(folders, self._versions(), strict=True)]
        keys = pc.unique(pa.chunked_array([chunk for samples in lists for chunk in samples[KEY].chunks], TEXT))
        outputs = [Output(folder, samples, keys) for folder, samples in zip(folders, lists, strict=True)]
        forms = self._chosen_fields(outputs)
        complete = self._complete_rows(Table(pa.table({NAME: keys}), folders[0].root), outputs, context)
        chosen = [ChosenSamples(output, complete) for output in outputs]
        names = pick_names(chosen, as_list(self.may_differ))
        require_agreement(chosen, names, as_list(self.may_differ))
        table = self._input_table(chosen)
        located = [locate_results(samples, number, forms[number], self.pad) for number, samples in enumerate(chosen)]
        columns = {name: column for results in located for name, column in results.columns.items()}
        labels = [label for results in located for label in results.labels]
        columns[SHAPES] = pc.binary_join_element_wise(*labels, ",").dictionary_encode()
        for name, column in columns.items():
            table = table.with_column(name, column)
        shards = {ResultColumns.of(number).shard: folder.root for number, folder in enumerate(folders)}
        table = replace(table, roots={**shards, **table.roots})
        schemas = [
            ResultSchema(list(x), y.required, y.pads, axes, [])
            for x, y, axes in zip(forms, located, names, strict=True)
        ]
        constants: dict[str, list[Any]] = {}
        for name, location in (item for output in outputs for item in output.constants().items()):
            constants.setdefault(name, []).append(location)
        return replace(
            self._with_schemas(table, schemas, [name for fields in forms for name in top_names(fields)]),
            complete=len(complete) == len(keys),
            encoders=[output.metadata.version for output in outputs],
            constants=constants,
            lacks_groups=not table.has(GROUP) and any(output.metadata.rules is None for output in outputs),
        )

    def _input_table(self, chosen: Sequence[ChosenSamples]) -> Table:
        """Return the inputs' keys and columns, with what load stages need to know of their paths."""
        columns, facts = {NAME: chosen[0].inputs[KEY]}, dict[str, Any]()
        for samples in chosen:
            for name in samples.inputs.column_names:
                if name != KEY and (self.weights or name not in (WEIGHT, CLASS)):
                    columns[name], facts[name] = samples.inputs[name], samples.output.metadata.paths.get(name)
        if POSITION in columns:  # the keys of release 0.2, which its states need to resume
            columns |= {RECORD: columns[NAME], NAME: columns.pop(POSITION)}
        roots, formats, row_columns = (
            {name: known[fact] for name, known in facts.items() if known and known[fact] is not None}
            for fact in ("root", "format", "rows")
        )
        data, origin = pa.table(columns).combine_chunks(), chosen[0].output.folder.root
        table = Table(data, origin, roots, row_columns=row_columns, formats=formats)
        for name in (name for name, known in facts.items() if known and known["optional"]):
            table = as_optional(table, name)
        return as_inherited(table)

    def _with_schemas(self, table: Table, schemas: Sequence[ResultSchema], results: Sequence[str]) -> Table:
        """Decide which columns a sample gets, and tell each folder's load stage what to read."""
        ours = [ResultColumns.of(number) for number in range(len(schemas))]
        owners = {axis: number for number, x in enumerate(schemas) for axis in x.axes if not axis.startswith("__")}
        internal = {TRAIN_ONLY}.union(*ours)
        known = [*(name for name in table.names if name not in internal), *owners]
        wanted: set[str] = set()
        for pattern in as_list(self.columns):
            names = matching(pattern, known)
            wanted.update(name for name in names if name == pattern or name not in results)
            self.require(names, f"there is no column {pattern!r}. {suggest(pattern, known)[:-1]}")
        for number, schema in enumerate(schemas):
            schema = schema._replace(
                columns=[axis for axis in schema.axes if owners.get(axis) == number and axis in wanted]
            )
            table = table.with_metadata(ours[number].shard, {b"fields": json.dumps(schema)})
        fetched = (wanted - owners.keys()).union(*(names[:3] for names in ours))
        return replace(table, unfetched=sorted(set(table.names) - fetched))

    def _chosen_fields(self, outputs: Sequence[Output]) -> list[Forms]:
        """Return the fields to read from each folder, with their forms."""
        stored = [output.forms() for output in outputs]
        every = list(dict.fromkeys(name for forms in stored for path in forms for name in names_of(path)))
        for name in (*as_list(self.keys), *pad_patterns(self.pad)):
            self.require(matching(name, every), f"there is no result {name!r}. {suggest(name, every)[:-1]}")
        self.require(as_list(self.keys), "keys must name a result")
        wanted = {name for pattern in as_list(self.keys) for name in matching(pattern, every)}
        chosen: list[Forms] = [{x: form for x, form in forms.items() if wanted & {*names_of(x)}} for forms in stored]
        tops = [name for forms in chosen for name in top_names(forms)]
        duplicated = sorted({name for name in tops if tops.count(name) > 1})
        self.require(
            not duplicated, f"several folders have the result {format_list(duplicated)}. To combine datasets, use mix"
        )
        return chosen

    def _complete_rows(self, table: Table, outputs: Sequence[Output], context: TableContext) -> Ints:
        """Return the rows that have a result in every folder, and warn or raise for the others."""
        excluded, counted = {line["key"] for line in context.exclusions.lines}, set[str]()
        for output in outputs:
            bad, metadata = set(table.keys(np.flatnonzero(output.is_bad))), output.metadata
            context.exclusions.bad_keys |= excluded.intersection([*bad, *metadata.refused])
            failed = bad.difference(metadata.refused).union(metadata.unreadable) - excluded
            total, report = len(output.starts) + len(metadata.unreadable), f"{output.folder}/{layout.REPORT}"
            if len(failed) > max(_MAX_FAILED, _MAX_FAILED_SHARE * total):
                raise SampleError(
                    f"{len(failed):,} of its {total:,} samples failed to encode; {report} has the causes. Correct "
                    f"them and run precompute again. To train without them, add exclude({report!r}) to this pipe or, "
                    "if it is a mix, to that of precompute.",
                    file=str(output.folder),
                )
            if new := bad.union(metadata.unreadable) - counted:
                context.dropped += len(new)
                warn(f"Left out {format_count(len(new), 'bad sample')}; see {report}.")
            table, counted = table.mark_dropped(output.is_bad), counted | new
        for output in outputs:
            for mask, what in (
                (output.listed < 0, f"entry in {output.folder}, which was made from other samples"),
                (output.is_lacking, f"result in {output.folder}, whose precompute is not finished"),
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
