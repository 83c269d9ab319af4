"""Aligns the samples and results of several precomputed folders, and checks that they belong together."""

import json
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import pyarrow as pa

from ...core.table import CLASS, KEY, POSITION, TEXT, WEIGHT, Mask
from ...errors import RecipeError
from ...messages import format_count, redact
from ...order.hashing import Ints
from ...stored import precomputed as layout
from ...stored.precomputed import AXIS_INDEX, AXIS_VALUE, FINGERPRINT, OUTDATED, PrecomputedFolder, places_in
from ...stored.result_fields import FieldPath, Form, decode_forms, top_names
from ...stored.sample_list import ListMetadata, axis_indices, first_variants

_DRAWS = "__draws__"  # in `may_differ`, it stands for the draws of random stages


class Output:
    """One folder's sample list, aligned with the `keys` of all folders."""

    def __init__(self, folder: PrecomputedFolder, samples: pa.Table, keys: pa.Array) -> None:
        self.folder, self.samples, self.metadata = folder, samples, ListMetadata.of(samples)
        self.found = folder.results.find_current(samples)  # for each row of the list
        self.starts = first_variants(samples, self.metadata.axes)
        self.listed = places_in(keys, samples[KEY].take(self.starts))  # for each key, the number of its sample or -1
        has_failed = (self.found < 0) & (places_in(samples[FINGERPRINT], pa.array(folder.bad, TEXT)) >= 0)
        is_refused = places_in(keys, pa.array(self.metadata.refused, TEXT)) >= 0
        self.is_lacking: Mask = (self.listed < 0) | self._for_any_variant(self.found < 0)
        self.is_bad: Mask = np.where(self.listed < 0, is_refused, self._for_any_variant(has_failed))

    def _for_any_variant(self, mask: Mask) -> Mask:
        found: Mask = np.logical_or.reduceat(mask, self.starts)[self.listed]
        return found

    def forms(self) -> dict[FieldPath, Form]:
        kinds = self.folder.results.fields(self.found[self.found >= 0])
        if len(kinds) > 1:
            raise RecipeError(
                f"{self.folder}: some results have the fields {top_names(kinds[0])} and others {top_names(kinds[1])}, "
                "so the encoder changed between runs. Precompute again with a new version."
            )
        if not kinds:
            raise RecipeError(f"{self.folder}: no sample has a result yet. Run its precompute.")
        return kinds[0]

    def constants(self) -> dict[str, Any]:
        """Return the location of each constant that has been encoded, as `read_constant` takes it."""
        results, found = self.folder.results, {}
        rows = results.find(pa.array(list(self.metadata.constants.values()), TEXT))
        for name, row in zip(self.metadata.constants, rows.tolist(), strict=True):
            if row >= 0:
                shard, (cells,) = results.shards[row], results.rows.slice(row, 1).to_pylist()
                path = self.folder.path(layout.SHARDS, f"{results.names[shard]}.safetensors")
                field_paths = list(decode_forms(layout.about(results.indexes[shard])))
                found[name] = [path, cells[layout.GROUP], cells[layout.ROW], cells.get(layout.VALUES), field_paths]
        return found


class ChosenSamples:
    """The samples of one output that every output has, in the order of the joined table."""

    def __init__(self, output: Output, complete: Ints) -> None:
        self.output, self.axes = output, output.metadata.axes
        self._firsts = output.starts[output.listed[complete]]
        counts = np.diff(output.starts, append=len(output.samples))[output.listed[complete]]
        self.offsets = np.append(0, np.cumsum(counts))  # where each sample's variants start in `rows`
        self.owners = np.repeat(np.arange(len(complete)), counts)  # the sample of each variant
        self.rows = (self._firsts - self.offsets[:-1])[self.owners] + np.arange(len(self.owners))  # of the list

    @cached_property
    def inputs(self) -> pa.Table:
        """The columns of the input, with one row for each sample."""
        ours = [FINGERPRINT, OUTDATED, *(name.format(axis) for name in (AXIS_INDEX, AXIS_VALUE) for axis in self.axes)]
        samples = self.output.samples
        return samples.select([name for name in samples.column_names if name not in ours]).take(self._firsts)

    def indices(self, axis: str) -> Ints:
        return np.asarray(axis_indices(self.output.samples, axis)[self.rows], np.int64)

    def values(self, axis: str) -> pa.Array:
        return self.output.samples[AXIS_VALUE.format(axis)].take(self.rows).combine_chunks().fill_null("null")

    def alternatives(self, axis: str) -> pa.Array:
        """Return each sample's values on one axis, as lists."""
        others = [np.zeros(len(self.rows), np.int64), *(self.indices(name) for name in self.axes if name != axis)]
        is_first = ~np.any(others, axis=0)
        offsets = np.append(0, np.cumsum(np.bincount(self.owners[is_first], minlength=len(self._firsts))))
        return pa.LargeListArray.from_arrays(offsets, self.values(axis).filter(is_first))


def pick_names(outputs: Sequence[ChosenSamples], may_differ: Collection[str]) -> list[dict[str, str]]:
    """Return the name that decides each output's pick on each of its axes. Those with one name pick together.

    Draws without a column are shared if they come from a common stage, as a clip's frames and sound may.
    """
    sharing = list(range(len(outputs)))  # the first output that each one shares its draws with
    for (a, first), (b, second) in combinations(enumerate(outputs), 2):
        ours, theirs = first.output.metadata.draws, second.output.metadata.draws
        for stage in ours.keys() & theirs.keys() if _DRAWS not in may_differ else ():
            if ours[stage] and theirs[stage] and ours[stage] != theirs[stage]:
                raise RecipeError(
                    f"{first.output.folder} and {second.output.folder} both have draws of {json.loads(stage)[1]}, but "
                    f"their seed and variants are {ours[stage]} and {theirs[stage]}, so their results would not match. "
                    f"Precompute both with the same ones. If they need not match, pass may_differ=[{_DRAWS!r}]."
                )
            low, high = sorted([sharing[a], sharing[b]])
            sharing = [low if number == high else number for number in sharing]

    def name(axis: str, number: int) -> str:
        owner = number if axis in may_differ else sharing[number] if axis.startswith("__") else None
        first = next(place for place, output in enumerate(outputs) if axis in output.axes)
        return axis if owner is None or owner in (first, sharing[first]) else f"{axis} of folder {owner}"

    return [{axis: name(axis, number) for axis in output.axes} for number, output in enumerate(outputs)]


def require_agreement(
    outputs: Sequence[ChosenSamples], names: Sequence[dict[str, str]], may_differ: Collection[str]
) -> None:
    """Raise if two outputs have different values in a column, since their results then describe different things."""
    exempt = {KEY, POSITION, WEIGHT, CLASS, *may_differ}
    for (first, picks), (second, other_picks) in combinations(zip(outputs, names, strict=True), 2):
        shared = [x for x in first.inputs.column_names if x in second.inputs.column_names and x not in exempt]
        pairs = [(name, first.inputs[name], second.inputs[name]) for name in shared]
        pairs += [(x, first.alternatives(x), second.alternatives(x)) for x in picks if picks[x] == other_picks.get(x)]
        for name, ours, theirs in (pair for pair in pairs if not pair[1].equals(pair[2])):
            cells = zip(ours.to_pylist(), theirs.to_pylist(), strict=True)
            if rows := [row for row, (a, b) in enumerate(cells) if a != b and str(a) != str(b)]:
                key, (a, b) = first.inputs[KEY][rows[0]].as_py(), (x[rows[0]].as_py() for x in (ours, theirs))
                raise RecipeError(
                    f"{first.output.folder} and {second.output.folder} disagree about {name!r} for "
                    f"{format_count(len(rows), 'sample')}: {redact(key)} has {a!r:.80} and {b!r:.80}. Run the "
                    "precompute of both on the current data, which encodes only what has changed. If the column is "
                    f"meant to differ, pass may_differ=[{name!r}]."
                )
