"""Stages that pick an option or a window at random. The data that they skip is never read."""

import bisect
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import torch

from ...core.arguments import as_list
from ...core.collation import Padding
from ...core.names import is_glob, matching
from ...core.rows import ABSENT, Rows, channel_dim, source_file
from ...core.stage import Declaration, Fields, RowsStage
from ...errors import SampleError
from ...tensors.lazy import Tensorlike
from ...tensors.ref import Ref
from ...tensors.tree import TENSORS, from_numpy, materialize


@dataclass(frozen=True)
class Choose(RowsStage):
    """Take one of several options at random, such as one of a sample's captions, and remove the others.

        pipe.choose("caption_*", to="caption")
        pipe.choose(["embeds_*", "mask_*"], to=["embeds", "mask"])

    Args:
        fields: a list of names, a glob, or one field that holds a list or a tensor with a row for each option. An
            option that is None is never drawn. With a glob or a list, samples may have any number of options.
        to: the field for what was taken. With several names, `fields` has one entry for each, and one draw serves all.
        weights: one number for each option; by default they are equal.
            Options that are None leave their share to the rest.
        report: a field for the position of what was taken, from 0; with a glob, for its name
    """

    fields: Fields | Sequence[Fields]
    to: Fields
    weights: Sequence[float] | None = None
    _: KW_ONLY
    report: str | None = None

    def __post_init__(self) -> None:
        self.require(self.fields and all(self._groups()), "give the fields to choose from")
        flat = all(isinstance(name, str) for group in self._groups() for name in as_list(group))
        self.require(flat and len(self._groups()) == len(as_list(self.to)), "give one entry for each name in `to`")
        if self.weights is not None:
            first = self._groups()[0]
            count_varies = isinstance(first, str) or any(map(is_glob, first))
            self.require(count_varies or len(first) == len(self.weights), "give one weight for each field")
            usable = min(self.weights, default=0) >= 0 and 0 < sum(self.weights) < math.inf
            self.require(usable, "weights must be finite, from 0 up, and not all 0")

    def _groups(self) -> list[Any]:
        return [self.fields] if isinstance(self.to, str) else as_list(self.fields)

    def is_random(self) -> bool:
        return True

    def declare(self) -> Declaration:
        reads = [name for group in self._groups() for name in as_list(group)]
        return Declaration(reads, [*as_list(self.to), *as_list(self.report)], branches=True)

    def noise_key(self) -> Sequence[str]:
        return [self.stage_name(), *as_list(self.to)]

    def _weights(self, options: Sequence[Sequence[tuple[int | str, Any]]]) -> list[float]:
        """Return the weight of each of a sample's options, which is 0 where the first group holds None."""
        count = self._common_count([len(found) for found in options])
        for group, found in zip(self._groups(), options, strict=True):
            for label, value in found:
                if value is ABSENT:
                    cause = f"it has no {group[label]!r}, unlike other samples. Choose with a glob, which allows that."
                    raise SampleError(cause, kind="missing_key")
        pairs = zip(self.weights or [1.0] * count, options[0], strict=True)
        weights = [0.0 if value is None else weight for weight, (_, value) in pairs]
        self._common_count([count if any(weights) else 0])
        return weights

    def run(self, rows: Rows) -> None:
        groups = [_options(rows, group) for group in self._groups()]
        taken = []
        for options, rng in zip(zip(*groups, strict=True), rows.rngs(), strict=True):
            weights = self._weights(options)
            possible = [index for index, weight in enumerate(weights) if weight]
            if rows.check is None:
                edges = list(itertools.accumulate(weights[index] for index in possible))
                index = possible[bisect.bisect_right(edges[:-1], rng.uniform(0, edges[-1]))]
            else:
                rows.check.num_branches = max(rows.check.num_branches, len(possible))
                index = possible[rows.check.branch % len(possible)]
            taken.append([found[index] for found in options])
        for group, name in zip(self._groups(), as_list(self.to), strict=True):
            rows.modes |= _chosen_modes(rows, group, name)
        for name in rows.names(self.declare().reads or ()):
            rows.columns.pop(name, None)
        for number, name in enumerate(as_list(self.to)):
            rows[name] = [choices[number][1] for choices in taken]
        if self.report is not None:
            rows[self.report] = [choices[0][0] for choices in taken]

    def _common_count(self, counts: list[int]) -> int:
        if not counts[0]:
            cause = f"it has no {self._groups()[0]!r} to choose from. Add one, or filter such samples out."
            raise SampleError(cause, kind="missing_key")
        if len({*counts, len(self.weights or range(counts[0]))}) > 1:
            found = [f"{count} of {group!r}" for group, count in zip(self._groups(), counts, strict=True)]
            weights = f", for {len(self.weights)} weights" if self.weights else ""
            raise SampleError(f"it has {' and '.join(found)}{weights}. Make the numbers agree.", kind="missing_key")
        return counts[0]


def _options(rows: Rows, group: Fields) -> list[Sequence[tuple[int | str, Any]]]:
    """Return each sample's options as (label for `report`, value). They do not depend on the other samples."""
    names = as_list(group)
    if any(is_glob(name) and name not in rows.columns for name in names):
        found = [x for name in names for x in (matching(name, sorted(rows.columns)) if is_glob(name) else [name])]
        columns = {name: rows[name] for name in found}
        return [
            [(name, x) for name, column in columns.items() if (x := column[index]) is not None and x is not ABSENT]
            for index in range(len(rows))
        ]
    if not isinstance(group, str):
        return [list(enumerate(values)) for values in zip(*(rows[name] for name in names), strict=True)]
    return [[item for item in enumerate(_items(group, value)) if item[1] is not None] for value in rows[group]]


def _chosen_modes(rows: Rows, group: Fields, to: str) -> dict[str, Any]:
    """Return the `collate_as` hints for the option that is taken. If any option is padded, it is."""
    found = [item for name in rows.names(as_list(group)) for item in rows.moved_modes(name, to).items()]
    modes = dict(sorted(found, key=lambda item: item[1] == "pad" or isinstance(item[1], Padding)))
    if isinstance(group, str) and group in rows.columns and isinstance(from_numpy(rows[group][0]), TENSORS):
        hint = modes.pop(to, None)  # it describes the whole tensor, whose first dimension is gone
        if isinstance(hint, Padding) and hint.dim:
            modes[to] = hint._replace(dim=hint.dim - (hint.dim > 0))
    return modes


def _items(name: str, value: Any) -> Sequence[Any]:
    value = from_numpy(value)
    if isinstance(value, Ref) and value.shape:
        return list(map(value.row_getter(), range(value.shape[0])))
    if isinstance(value, TENSORS) and value.shape:
        return list(materialize(value))
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Mapping):
        raise SampleError(f"{name!r} is a dict of {list(value)}. Give a list, or make fields of it.", kind="dtype")
    return [] if value is ABSENT else [value]  # manifests often write a list of one item this way


@dataclass(frozen=True)
class Narrow(RowsStage):
    """Keep a window of a tensor, such as some frames of a long latent.

        pipe.narrow("latents", dim=1, length=13, start="random")

    Args:
        fields: the fields to cut, which all get the same window
        dim: the dimension to cut along
        length: the entries to keep
        start: a number (negative: from the end), "center" or "random"
        step: the distance between the entries
        report: a field for where the window started
        short: for a tensor that ends before the window does, "error" to make it a bad sample, or "pad" to fill up with
            `pad_value` and add the field `<field>_mask`, which is true for the entries that are not padding
        pad_value: the value of the padding

    Only the window is read, unless a stage that computes comes first.
    """

    fields: Fields
    _: KW_ONLY
    dim: int
    length: int
    start: int | Literal["random", "center"] = 0
    step: int = 1
    report: str | None = None
    short: Literal["error", "pad"] = "error"
    pad_value: float = 0

    def __post_init__(self) -> None:
        self.require(self.length > 0 and self.step > 0, "length and step must be at least 1")

    def is_random(self) -> bool:
        return self.start == "random"

    def declare(self) -> Declaration:
        masks = [f"{name}_mask" for name in as_list(self.fields) if self.short == "pad"]
        return Declaration(as_list(self.fields), [*as_list(self.fields), *masks, *as_list(self.report)])

    def noise_key(self) -> Sequence[str]:
        return [self.stage_name(), *as_list(self.fields)]

    def run(self, rows: Rows) -> None:
        columns = {name: rows.tensors(name) for name in rows.require_names(as_list(self.fields))}
        span = (self.length - 1) * self.step + 1
        starts = []
        for values, rng in zip(zip(*columns.values(), strict=True), rows.rngs(), strict=True):
            size = min(value.shape[channel_dim(value.shape, self.dim)] for value in values)
            if isinstance(self.start, int):
                starts.append(self.start + size * (self.start < 0))
            else:
                starts.append(rng.integers(max(size - span, 0) + 1) if self.is_random() else (size - span) // 2)
        starts = [max(start, 0) for start in starts] if self.short == "pad" else starts
        for name, column in columns.items():
            rows[name] = [self._cut(name, x, start, span) for x, start in zip(column, starts, strict=True)]
            if self.short == "pad":
                self.require(f"{name}_mask" not in rows.columns, f"it would replace {name}_mask. Drop or rename that")
                padded = [self._padded(value) for value in rows[name]]
                rows[name], rows[f"{name}_mask"] = [value for value, _ in padded], [mask for _, mask in padded]
        if self.report is not None:
            rows[self.report] = starts

    def _cut(self, name: str, value: Tensorlike, start: int, span: int) -> Tensorlike:
        dim = channel_dim(value.shape, self.dim)
        span = min(span, value.shape[dim] - start) if self.short == "pad" else span
        if start < 0 or span <= 0 or start + span > value.shape[dim]:
            cause = (
                f"the slice is out of range: {name} is {list(value.shape)}, and {self.length} entries from "
                f"{self.start} are needed along dimension {dim}. Lower the length, pass short='pad', or filter it out."
            )
            raise SampleError(cause, file=source_file(value), kind="shape")
        if isinstance(value, Ref):
            return value.narrow(dim, start, math.ceil(span / self.step), self.step)
        part: Tensorlike = materialize(value)[(slice(None),) * dim + (slice(start, start + span, self.step),)]
        return part

    def _padded(self, value: Tensorlike) -> tuple[Tensorlike, torch.Tensor]:
        """Return a window that has the whole length, and its mask."""
        dim = channel_dim(value.shape, self.dim)
        if missing := self.length - value.shape[dim]:
            widths = [0, 0] * (len(value.shape) - 1 - dim) + [0, missing]  # from the last dimension
            value = torch.nn.functional.pad(materialize(value), widths, value=self.pad_value)
        return value, torch.arange(self.length, device="cpu") < self.length - missing
