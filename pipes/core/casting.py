"""Tells a cast which tensors are small, so that a field gets the same dtype in every batch.

A vector of five values keeps its dtype if it is stacked, and is cast if it is padded beside longer ones. So a cast of
samples must know how they will be collated, and a cast of a batch must know how it was collated.
"""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from typing_extensions import Self

from ..errors import PipeError
from ..tensors.dtypes import SMALL, is_small
from ..tensors.tree import children, from_numpy, is_structure, tensors
from .collation import Collation, enclosing
from .rows import ABSENT, Rows
from .stage import RowsStage
from .tokens import Packing

IsSmall = Callable[[str, Sequence[int]], bool]  # takes a tensor's dotted path and its shape


@dataclass(frozen=True)
class Batching:
    """The settings that decide how a pipe's samples become a batch."""

    collation: Collation = field(default_factory=Collation)
    packing: Packing | None = None
    later: Sequence[RowsStage] = ()  # the sample stages between the cast and `collate`
    size: int = 1  # the number of samples, for a cast of the batch

    def in_samples(self, rows: Rows) -> IsSmall:
        """Return the `IsSmall` test for the tensors of `rows`, which are not collated yet."""
        before = replace(rows, columns=dict(rows.columns), modes=dict(rows.modes))
        preview = cache(lambda: self._preview_later_stages(before))

        def small(path: str, shape: Sequence[int]) -> bool:
            if not shape or math.prod(shape[1:]) > SMALL:  # the mode makes no difference
                return not shape
            renamed, hints = preview()
            path = renamed.get(path, path)
            return not self._is_packed(path) and self.collation.is_small(path, hints, shape)

        return small

    def in_batch(self, batch: Any) -> IsSmall:
        """Return the `IsSmall` test for the tensors of a collated batch."""
        paths, lists = {path for path, _ in tensors(batch)}, set(self._sample_lists(batch, ""))

        def small(path: str, shape: Sequence[int]) -> bool:
            if f"{path}_cu_seqlens" in paths or path in ((self.packing and self.packing.fields) or ()):
                return False
            shape = shape[1:] if lists.isdisjoint([*enclosing(path), ""]) else shape
            return is_small(shape, f"{path}_mask" in paths or self.collation.varies(path, {}))

        return small

    def _is_packed(self, path: str) -> bool:
        return self.packing is not None and (path in self.packing.fields if self.packing.fields else "." not in path)

    def _preview_later_stages(self, rows: Rows) -> tuple[dict[str, str], Mapping[str, Any]]:
        """Return the path at which each tensor reaches `collate`, and the hints of `collate_as` at that point.

        Later stages that only arrange fields or give hints are run on one sample. The others are assumed to keep names.
        """
        rows.picks = rows.picks.only([0])
        rows.columns = {
            name: [from_numpy(next((value for value in column if value is not ABSENT and value is not None), None))]
            for name, column in rows.columns.items()
        }
        before = list(tensors(rows.samples()[0]))
        for stage in self.later:
            declared = stage.declare()
            if declared.arranges or (declared.closes and declared.casts_to is None):
                with suppress(PipeError):  # it needs a field that a skipped stage makes
                    stage.run(rows)
        after = {id(tensor): path for path, tensor in tensors(rows.samples()[0])}
        return {path: after.get(id(tensor), path) for path, tensor in before}, rows.modes

    def _sample_lists(self, value: Any, path: str) -> Iterator[str]:
        """Yield the path of each list that has an item for each sample, and so no batch dimension in its tensors."""
        if isinstance(value, list) and len(value) == self.size:
            mode = self.collation.effective_mode(path, {})
            if mode == "list" or any(tuple(tensor.shape[:1]) != (self.size,) for _, tensor in tensors(value)):
                yield path
                return
        if isinstance(value, Mapping) or is_structure(value):
            for _, item_path, item in children(value, path):
                yield from self._sample_lists(item, item_path)


class CastStage(RowsStage):
    """The base class of stages that need to know their pipe's `batching`."""

    batching = Batching()

    def with_batching(self, batching: Batching) -> Self:
        stage = copy.copy(self)
        object.__setattr__(stage, "batching", batching)
        return stage
