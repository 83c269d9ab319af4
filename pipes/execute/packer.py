"""Collates a pack: concatenates the tokens of the chosen fields, and records where each sample starts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from typing import Any

import torch

from ..core.collation import Collation
from ..core.rows import WHOLE, Rows, source_file
from ..core.tokens import Packing, patch_grid
from ..errors import RecipeError, SampleError
from ..tensors.columns import ranges_in
from ..tensors.dtypes import Dtypes, rule_for
from ..tensors.finite import name_overflow_errors
from ..tensors.lazy import Tensorlike, fill
from ..tensors.scratch import BLOCK, scratch
from ..tensors.tree import TENSORS, from_numpy
from .collator import Mismatch, collate
from .shared_memory import Allocate

Patch = Sequence[int] | None


@dataclass(frozen=True)
class Packer:
    """Replaces `collate` in a pipe that packs its samples."""

    packing: Packing
    lengths: Sequence[int]  # the tokens per sample in each bucket, according to the table

    def __call__(self, rows: Rows, collation: Collation, allocate: Allocate, dtypes: Dtypes) -> dict[str, Any]:
        if WHOLE in rows.columns:
            raise RecipeError("pack needs samples that are dicts. Nest or unpack their fields after collate.")
        fields = self.packing.fields or {name: None for name, column in rows.columns.items() if _has_tokens(column[0])}
        others = {name: values for name, values in rows.columns.items() if name not in fields}
        other_dtypes = {x: dtypes[x] for x in dtypes if x not in fields} if isinstance(dtypes, Mapping) else dtypes
        with rows.storage.prefetch(span for column in rows.columns.values() for span in ranges_in(column)):
            batch: dict[str, Any] = collate(replace(rows, columns=others), collation, allocate, other_dtypes)
            tensors = {name: rows.tensors(name) for name in fields}
            all_grids = {name: [_grid(name, value, fields[name]) for value in tensors[name]] for name in fields}
            all_counts = {name: [math.prod(grid) for grid in all_grids[name]] for name in fields}
            self._check_lengths(rows, tensors, all_counts)
            for name, patch in fields.items():
                values, grids, counts = tensors[name], all_grids[name], all_counts[name]
                with name_overflow_errors(name):
                    tokens = self._joined(name, values, grids, patch, allocate, dtypes)
                packed = {
                    name: tokens,
                    f"{name}_cu_seqlens": torch.tensor([0, *accumulate(counts)], dtype=torch.int32, device="cpu"),
                    f"{name}_max_seqlen": max(counts),
                }
                if patch is not None:
                    packed[f"{name}_grid"] = torch.tensor(grids, device="cpu")
                for taken in packed.keys() & batch.keys():
                    raise RecipeError(f"packing {name!r} would replace {taken}. Rename one of them with select.")
                batch |= packed
        return batch

    def _check_lengths(
        self, rows: Rows, tensors: Mapping[str, Sequence[Tensorlike]], counts: Mapping[str, Sequence[int]]
    ) -> None:
        """Raise if a sample has more tokens than the table says.

        The table describes the first of `fields`. If they are unset, it describes a field of exactly that length, or
        else all of them.
        """
        names = list(counts)[:1] if self.packing.fields else list(counts)
        for place, found in enumerate(zip(*(counts[name] for name in names), strict=True)):
            limit, count = self.lengths[rows.picks.bucket_at(place)], max(found)
            if count > limit and limit not in found:
                name = names[found.index(count)]
                value = tensors[name][place]
                fix = (
                    " or the patch size" if self.packing.fields else ", or list the field it describes first in fields"
                )
                cause = (
                    f"{name} is {list(value.shape)}, which makes {count:,} tokens, and the column "
                    f"{self.packing.length!r} allows it {limit:,}. Correct the column{fix}."
                )
                raise SampleError(cause, file=source_file(value), kind="shape")

    def _joined(
        self,
        name: str,
        values: Sequence[Tensorlike],
        grids: Sequence[Sequence[int]],
        patch: Patch,
        allocate: Allocate,
        dtypes: Dtypes,
    ) -> torch.Tensor:
        counts = [math.prod(grid) for grid in grids]
        result = rule_for(dtypes, name).result
        forms = [
            (x.shape[1:] if patch is None else [math.prod(x.shape) // max(count, 1)], result(x.dtype))
            for x, count in zip(values, counts, strict=True)
        ]
        for place, form in enumerate(forms):
            if form != forms[0]:
                fix = "A pack's tokens need one size and dtype: give pack this field's patch size, or cast it."
                raise Mismatch(name, (0, place), values, fix, "shape" if form[1] == forms[0][1] else "dtype")
        (token, dtype), start = forms[0], 0
        out = allocate((sum(counts) + -sum(counts) % self.packing.pad_to, *token), dtype)
        for shape, members in groupby(range(len(values)), lambda place: tuple(values[place].shape)):
            places = list(members)
            per_block = max(BLOCK // max(math.prod(shape), 1), 1)
            for first in range(0, len(places), per_block):
                group = [values[place] for place in places[first : first + per_block]]
                part = out[start : start + len(group) * counts[places[0]]]
                start += len(part)
                if patch is None or not part.numel():
                    fill(group, part.view(len(group), *shape))
                else:
                    _patchify(group, grids[places[0]], patch, part)
        out[start:].zero_()
        return out


def _has_tokens(value: Any) -> bool:
    return isinstance(value := from_numpy(value), TENSORS) and len(value.shape) > 0


def _grid(name: str, value: Tensorlike, patch: Patch) -> list[int]:
    if (grid := patch_grid(value.shape, patch)) is None:
        need = "has no dimension of tokens" if patch is None else f"does not divide into patches of {list(patch)}"
        cause = f"{name} is {list(value.shape)}, which {need}. Correct the fields of pack."
        raise SampleError(cause, file=source_file(value), kind="shape")
    return grid


def _patchify(group: Sequence[Tensorlike], grid: Sequence[int], patch: Sequence[int], out: torch.Tensor) -> None:
    """Rearrange B tensors [C, f * pf, h * ph, w * pw] to [B * f * h * w, C * pf * ph * pw]."""
    with scratch((len(group), *group[0].shape), out.dtype) as block:
        fill(group, block)
        split = block.view(len(group), -1, *(size for pair in zip(grid, patch, strict=True) for size in pair))
        tokens = split.permute(0, *range(2, split.ndim, 2), 1, *range(3, split.ndim, 2))
        out.view(tokens.shape).copy_(tokens)
