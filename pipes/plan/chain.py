"""A chain of stages, sorted by where each runs, and refused if it cannot work."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from ..core.arguments import as_list
from ..core.names import matching
from ..core.stage import BatchStage, RowsStage, SampleStage, Source, Stage, TableStage
from ..errors import RecipeError
from ..stages.batch.collate import Collate
from ..stages.batch.devices import Pin, ToDevice
from ..stages.batch.order import Batch, Mix, Shuffle
from ..stages.sample.values import Map
from ..stages.sources.files import GetItem
from ..stages.table.subsets import Filter

S = TypeVar("S", Batch, Shuffle)


@dataclass
class Chain:
    source: Source | Mix
    inner: list["Chain"] = field(default_factory=list)  # the sources of a mix
    table: list[TableStage] = field(default_factory=list)
    shuffle: Shuffle | None = None
    batch: Batch = field(default_factory=Batch)
    sample: list[RowsStage] = field(default_factory=list)
    collate: Collate | None = None
    after: list[RowsStage | Pin | ToDevice] = field(default_factory=list)

    @classmethod
    def of(cls, stages: Sequence[Stage]) -> "Chain":
        if not stages or not isinstance(stages[0], Source | Mix):
            start = (
                f", not {stages[0].stage_name() if isinstance(stages[0], Stage) else repr(stages[0])}" if stages else ""
            )
            raise RecipeError(f"a pipe starts with a source such as list_files or read_manifest{start}.")
        chain = cls(stages[0])
        for source in stages[0].sources if isinstance(stages[0], Mix) else ():
            chain._include(cls.of(source.stages))
        for stage in stages[1:]:
            chain._add(stage)
        return chain

    def _include(self, inner: "Chain") -> None:
        if inner.collate is not None:
            raise RecipeError("a source of a mix must end with samples. Put collate and what follows after mix.")
        self.inner.append(inner)
        self._add(inner.batch)
        if inner.shuffle is not None:
            self._add(inner.shuffle)

    def _add(self, stage: Stage) -> None:
        if isinstance(stage, type) or not isinstance(stage, Stage):
            raise RecipeError(f"{stage!r} is not a stage. Pass an instance of a SampleStage, or use map.")
        if isinstance(stage, SampleStage) and not callable(stage):
            raise RecipeError(f"{stage.stage_name()} does nothing yet. Give it a method __call__(self, sample).")
        if isinstance(stage, Shuffle):
            self.shuffle = _merged(self.shuffle or stage, stage)
        elif isinstance(stage, Batch):
            if self.inner and self.batch.by and stage.by and self.batch.by != stage.by:  # each source keeps its buckets
                by = list(dict.fromkeys(["stream", *as_list(self.batch.by), *as_list(stage.by)]))
                self.batch, stage = dataclasses.replace(self.batch, by=by), dataclasses.replace(stage, by=by)
            self.batch = _merged(self.batch, stage)
        elif isinstance(stage, TableStage):
            self._check_sees_table(stage)
            self.table.append(stage)
        elif isinstance(stage, Collate):
            if self.collate is not None:
                raise RecipeError("the batch is already collated here. Use collate once, before pin and to_device.")
            self.collate = stage
        elif isinstance(stage, Pin | ToDevice | BatchStage):
            if isinstance(stage, Pin | ToDevice) and any(isinstance(x, ToDevice) for x in self.after):
                raise RecipeError(f"{stage.stage_name()} cannot follow to_device. Write pin, then to_device once.")
            self.collate = self.collate or Collate()
            self.after.append(stage)
        elif not isinstance(stage, RowsStage):
            raise RecipeError(f"{stage.stage_name()} starts a pipe and cannot be chained. Combine pipes with mix.")
        elif self.collate is None:
            self.sample.append(stage)
        elif stage.works_on_batches:
            self.after.append(stage)
        else:
            raise RecipeError(
                f"{stage.stage_name()} works on samples, and here they are a batch already. "
                "Move it before collate, pin and to_device."
            )

    def _check_sees_table(self, stage: TableStage) -> None:
        """It runs before any sample stage wherever it is written, so it must not seem to use their work."""
        read = stage.columns_read()
        samples = self._all_samples()
        # A user's code may change any column, though that on a dataset's items has none to change.
        wary = isinstance(stage, Filter) and not any(isinstance(earlier, GetItem) for earlier in samples)
        for earlier in samples:
            is_users = isinstance(earlier, SampleStage) or (isinstance(earlier, Map) and earlier.field is None)
            written = ["*"] if wary and is_users else earlier.fields_written()
            if read is None or any(matching(pattern, read) for pattern in written):
                if isinstance(earlier, GetItem):
                    raise RecipeError(
                        f"{stage.stage_name()} runs on the table, at start, and cannot see a dataset's items. Give a "
                        "condition on the column 'index', or wrap the dataset in torch.utils.data.Subset."
                    )
                raise RecipeError(
                    f"{stage.stage_name()} runs on the table, at start, and cannot see what {earlier.stage_name()} "
                    "loads or changes. Move it before that stage; for shapes use probe, and to drop samples by "
                    "their values use `latentpipes check` with exclude."
                )

    def _all_samples(self) -> list[RowsStage]:
        first = self.source.first_stages() if isinstance(self.source, Source) else ()
        return [*first, *(stage for chain in self.inner for stage in chain._all_samples()), *self.sample]


def _merged(old: S, new: S) -> S:
    """A later order stage fills in what an earlier one left open."""
    given = {name: value for name, value in vars(new).items() if value is not None}
    for name, value in given.items():
        if getattr(old, name) not in (None, value):
            raise RecipeError(f"{new.describe()} contradicts the earlier {old.describe()}. Give {name} once.")
    return dataclasses.replace(old, **given)
