"""Sorts a pipe's stages by where they run, and raises if they cannot work in that order."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

from ..core.arguments import as_list
from ..core.casting import Batching, CastStage
from ..core.collation import Collation
from ..core.stage import (
    BatchStage,
    CollateStage,
    Combiner,
    DeviceStage,
    FiniteStage,
    OrderSettings,
    OrderStage,
    RowsStage,
    SampleStage,
    Source,
    Stage,
    TableStage,
    VariantsStage,
)
from ..errors import RecipeError
from ..tensors.dtypes import rule_for

_NONE: Sequence[TableStage] = ()  # marks a source's built-in first stages, which no table stage conflicts with


class Chain:
    """The stages of one pipe, by kind. A mix has an inner chain for each of its sources."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        if not stages or not isinstance(stages[0], Source | Combiner):
            message = "a pipe starts with a source such as list_files or read_manifest"
            if stages:
                message += f", not {stages[0].stage_name() if isinstance(stages[0], Stage) else repr(stages[0])}"
            raise RecipeError(f"{message}.")
        self.source = stages[0]
        self.inner: list[Chain] = []  # the sources of a mix
        self.table: list[TableStage] = []
        self.given: dict[str, tuple[Any, Stage]] = {}  # each order setting, and the stage that gave it
        self.sample: list[tuple[RowsStage, int]] = []  # each with the number of table stages before it
        self.collation: Collation | None = None
        self.after: list[RowsStage | DeviceStage] = []
        self.checks_finite = True
        for source in self.source.sources if isinstance(self.source, Combiner) else ():
            self._include(Chain(source.stages))
        for stage in stages[1:]:
            self._add(stage)
        for first, second in combinations(("packing", "budget", "size", "sizes"), 2):
            if first != "size" and first in self.given and second in self.given:
                extra = "budget" if second == "budget" else "batch size"
                raise RecipeError(
                    f"{self.given[first][1].describe()} decides how many samples a batch has, and so does "
                    f"{self.given[second][1].describe()}. Leave the {extra} out."
                )
        sources = [[stage for stage, _ in pairs] for pairs in self.sample_stages()]
        self._check_variants(sources)
        for table_stages, sample_stages in zip(self.table_stages(), sources, strict=True):
            for stage in (*table_stages, *sample_stages):
                stage.check_beside(sample_stages)

    @property
    def order(self) -> OrderSettings:
        settings = OrderSettings(**{name: value for name, (value, _) in self.given.items()})
        if settings.packing is None:
            return settings
        # Packing joins different shapes, so it replaces the buckets that a recipe has set.
        return replace(settings, by=[*settings.packing.by, settings.packing.length], apart=None)

    @property
    def checked_collation(self) -> Collation:
        """The collation that `check` uses, in which the shapes of packed fields may vary."""
        collation, packing = self.collation or Collation(), self.order.packing
        packed = dict.fromkeys(() if packing is None else packing.fields or ["*"], "list")
        return replace(collation, modes={**collation.modes, **packed})

    @property
    def batching(self) -> Batching:
        return Batching(self.collation or Collation(), self.order.packing)

    def names(self) -> list[str | None]:
        """Return the name of each source, or None if its mix gives it none."""
        if not isinstance(self.source, Combiner):
            return [None]
        return [
            "/".join(filter(None, [outer, inner])) or None
            for outer, chain in zip(self.source.names or [""] * len(self.inner), self.inner, strict=True)
            for inner in chain.names()
        ]

    def table_stages(self) -> list[list[TableStage]]:
        """Return each source's table stages."""
        inner = [stages for chain in self.inner for stages in chain.table_stages()]
        return [[*stages, *self.table] for stages in inner or [[]]]

    def sample_stages(self) -> list[list[tuple[RowsStage, Sequence[TableStage]]]]:
        """Return each source's sample stages, each paired with the table stages that are written after it."""
        outer = [(stage, self.table[count:]) for stage, count in self.sample]
        if isinstance(self.source, Source):
            sources = [[*((stage, _NONE) for stage in self.source.first_stages()), *outer]]
        else:
            sources = [
                [*((x, later if later is _NONE else [*later, *self.table]) for x, later in stages), *outer]
                for chain in self.inner
                for stages in chain.sample_stages()
            ]
        for stages in sources:
            for place, (stage, later) in enumerate(stages):
                if isinstance(stage, CastStage):
                    following = [other for other, _ in stages[place + 1 :]]
                    stages[place] = stage.with_batching(replace(self.batching, later=following)), later
        return sources

    def _include(self, inner: "Chain") -> None:
        if inner.collation is not None:
            raise RecipeError("a source of a mix must end with samples. Put collate and what follows after mix.")
        self.inner.append(inner)
        self.checks_finite &= inner.checks_finite
        for name, (value, stage) in inner.given.items():
            self._set(name, value, stage)

    def _set(self, name: str, value: Any, stage: Stage) -> None:
        """Record an order setting. A later stage may set what an earlier one left unset, but not contradict it."""
        old, earlier = self.given.get(name, (value, stage))
        if old != value and name == "by" and self.inner:  # each source keeps its buckets
            value = list(dict.fromkeys(["stream", *as_list(old), *as_list(value)]))
        elif old != value and name == "apart":
            value = list(dict.fromkeys([*as_list(old), *as_list(value)]))
        elif old != value:
            raise RecipeError(f"{stage.describe()} contradicts the earlier {earlier.describe()}. Give {name} once.")
        self.given[name] = value, stage

    def _check_variants(self, sources: Sequence[Sequence[RowsStage]]) -> None:
        """Raise if a variants column is filled twice, or if buckets or batch sizes depend on it."""
        for stages in sources:
            owners: dict[str, VariantsStage] = {}
            for stage in (stage for stage in stages if isinstance(stage, VariantsStage)):
                for name in stage.declare().writes:
                    stage.require(name not in owners, f"{name!r} has variants already. Give this column another name")
                    owners[name] = stage
            for setting, (value, reader) in self.given.items():
                names = [*value.by, value.length] if setting == "packing" else as_list(value)
                for name in (name for name in names if isinstance(name, str) and name in owners):
                    raise owners[name].table_error(reader)

    def _check_keep(self, stage: Stage) -> None:
        """Raise if `stage` casts nothing and only keeps fields, which cannot undo the cast that comes before it."""
        dtypes = stage.declare().casts_to
        if not isinstance(dtypes, Mapping) or any(dtypes.values()):
            return
        for earlier in [*(other for stages in self.sample_stages() for other, _ in stages), *self.after]:
            for name in (name for name in dtypes if name != "*" and _casts(earlier, name)):
                raise RecipeError(
                    f"{stage.describe()}: keep cannot undo the earlier {earlier.describe()}. Give that stage, or the "
                    f"recipe, a mapping such as {{'*': 'bfloat16', {name!r}: None}}, and remove keep."
                )

    def _add(self, stage: Stage) -> None:
        if isinstance(stage, type) or not isinstance(stage, Stage):
            raise RecipeError(f"{stage!r} is not a stage. Pass an instance of a SampleStage, or use map.")
        if isinstance(stage, SampleStage) and not callable(stage):
            raise RecipeError(f"{stage.stage_name()} does nothing yet. Give it a method __call__(self, sample).")
        if isinstance(stage, OrderStage):
            for name, value in stage.order_settings().items():
                if value is not None:
                    self._set(name, value, stage)
        elif isinstance(stage, FiniteStage) and stage.opts_out():
            self.checks_finite = False
        elif isinstance(stage, TableStage):
            stage.check_follows([earlier for stages in self.sample_stages() for earlier, _ in stages])
            self.table.append(stage)
        elif isinstance(stage, CollateStage):
            if self.collation is not None:
                raise RecipeError("the batch is already collated here. Use collate once, before pin and to_device.")
            self.collation = stage.collation()
        elif isinstance(stage, DeviceStage | BatchStage):
            if isinstance(stage, DeviceStage) and any(map(moves_to_device, self.after)):
                raise RecipeError(f"{stage.stage_name()} cannot follow to_device. Write pin, then to_device once.")
            self._check_keep(stage)
            self.collation = self.collation or Collation()
            self.after.append(stage)
        elif not isinstance(stage, RowsStage):
            raise RecipeError(f"{stage.stage_name()} starts a pipe and cannot be chained. Combine pipes with mix.")
        elif self.collation is None:
            self.sample.append((stage, len(self.table)))
        elif stage.works_on_batches:
            if stage.declare().in_workers and (earlier := next(filter(needs_trainer, self.after), None)):
                raise RecipeError(
                    f"{stage.stage_label()} has in_workers, but {earlier.describe()} before it runs in the trainer's "
                    "process. Swap the two, or remove in_workers."
                )
            self.after.append(stage)
        else:
            raise RecipeError(
                f"{stage.stage_name()} works on samples, and here they are a batch already. "
                "Move it before collate, pin and to_device."
            )


def _casts(stage: Stage, path: str) -> bool:
    return rule_for(stage.declare().casts_to, path.partition(".")[0], path).dtype is not None


def needs_trainer(stage: Stage) -> bool:
    """Tell whether a stage after `collate` must run in the trainer's process."""
    return isinstance(stage, DeviceStage) or (stage.declare().needs_values and not stage.declare().in_workers)


def moves_to_device(stage: Stage) -> bool:
    return isinstance(stage, DeviceStage) and stage.moves
