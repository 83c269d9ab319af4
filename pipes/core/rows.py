"""Holds the samples of a batch as one list for each field, so that a stage's overhead is paid once per batch."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import torch

from ..errors import RecipeError, SampleError, StateError
from ..messages import suggest
from ..order.hashing import Ints, key_of, words
from ..storage import File, MemoryFile, Storage
from ..storage.file import WHOLE as WHOLE_FILE
from ..tensors.columns import ranges_in
from ..tensors.lazy import Lazy, Tensorlike
from ..tensors.tree import TENSORS, deep_copy, from_numpy, leaves, materialize
from .names import is_glob, matching
from .rng import Rng
from .table import KEY, SOURCE, Table

T = TypeVar("T")

WHOLE = "__whole__"  # the only field of a sample that is not a dict
PADDING = "__padding__"
STEP, SLOT, STEP_SIZE = "__step__", "__slot__", "__step_size__"
ABSENT: Any = type("Absent", (), {"__repr__": lambda self: "<absent>"})()  # the value of a field that a sample lacks


class NoSuchField(RecipeError):
    """A stage needs a field that does not exist. The pipe is at fault, unless other samples have the field."""


class OptimizerStep(NamedTuple):
    """The optimizer step that a batch belongs to. Without a loader, each sample is a step by itself."""

    number: int = 0  # over all epochs
    in_epoch: int = 0
    size: int = 1  # the samples of all ranks and micro-batches, without padding
    is_planned: bool = True  # False if the trainer accumulates in a run whose older rules plan single batches
    is_fixed: bool = False  # every pass repeats one epoch, as in validation


@dataclass
class SampleIndices:
    """The source, table row and epoch position of each sample of a batch. Noise is independent of the rows."""

    seed: int
    epoch: int
    bucket: int
    positions: Ints
    sources: Ints
    rows: Ints
    padding: bool = False  # the samples are repeats that only keep a rank in step
    by_key: bool = False  # a sample's key decides its noise, instead of its bucket and position
    segment: int = 0  # the part of the epoch; a change of the data starts a new one
    buckets: Ints | None = None  # each sample's bucket, in a pack
    step: OptimizerStep = field(default_factory=OptimizerStep)
    slots: Ints | None = None  # each sample's place in its optimizer step; None without a loader
    variants: Mapping[str, Ints] | None = None  # forces each sample's index on each axis, and 0 on an axis left out
    picked: Mapping[str, Ints] = field(default_factory=dict)  # each sample's index on the axes of the stages so far
    portable_noise: bool = True  # False in a run whose older rules draw normal noise from torch

    def __len__(self) -> int:
        return len(self.positions)

    def only(self, places: Ints | list[int]) -> "SampleIndices":
        arrays = {name: getattr(self, name) for name in ("positions", "sources", "rows", "buckets", "slots")}
        variants = self.variants and {axis: indices[places] for axis, indices in self.variants.items()}
        picked = {axis: indices[places] for axis, indices in self.picked.items()}
        kept = {name: array[places] for name, array in arrays.items() if array is not None}
        return replace(self, variants=variants, picked=picked, **kept)

    def bucket_at(self, place: int) -> int:
        return self.bucket if self.buckets is None else int(self.buckets[place])


@dataclass
class CheckRun:
    """The settings that `check` passes to the stages while it runs them on one sample."""

    headers_only: bool = False  # a quick check, which decodes no pixels
    branch: int = 0  # the option that a branching stage takes instead of a random one
    num_branches: int = 1  # the most options that a stage has found so far; the sample is run once for each


@dataclass
class Rows:
    """The samples that a `RowsStage` works on. `rows[name]` holds the value of a field for each sample."""

    columns: dict[str, Sequence[Any]]
    picks: SampleIndices
    storage: Storage
    table: Table  # the table that the samples come from
    modes: dict[str, Any] = field(default_factory=dict)  # the hints of `collate_as`, by path
    noise_key: object = None  # the key of the running stage
    collated: bool = False  # the one "sample" is a whole batch
    occurrence: int = 0  # how many stages before the running one have its key, whether they are random or not
    check: CheckRun | None = None  # set only while `check` runs the stages
    repeats_draws: bool = False  # after `variants(n)`, a sample's key and variant decide its noise in every epoch

    def __len__(self) -> int:
        return len(self.picks)

    def __getitem__(self, name: str) -> Sequence[Any]:
        if name not in self.columns:
            if name in (KEY, SOURCE, PADDING, STEP, SLOT, STEP_SIZE):
                return self._builtin_field(name)
            if WHOLE in self.columns:
                raise NoSuchField(f"there is no field {name!r}: the sample is no longer a dict here.")
            files = {source_file(column[0]) for column in self.columns.values()} - {None}
            where = f" in the sample from {files.pop()}" if len(files) == 1 else ""
            raise NoSuchField(f"there is no field {name!r}{where}. {suggest(name, self.columns)}")
        return self.columns[name]

    def _builtin_field(self, name: str) -> list[Any]:
        if self.collated:
            raise RecipeError(f"{name} is not available after the samples are collated. Select it before collate.")
        picks = self.picks
        if name == KEY:
            return self.table.keys(picks.rows)
        if name == SOURCE:
            return list(picks.sources.tolist())
        if name == PADDING:
            return [picks.padding] * len(self)
        step = self.optimizer_step()
        if name == SLOT:
            return [0] * len(self) if picks.slots is None else picks.slots.tolist()
        return [step.number if name == STEP else step.size] * len(self)

    def optimizer_step(self) -> OptimizerStep:
        if not self.picks.step.is_planned:
            raise StateError(
                "the run began with release 0.2 or earlier and is planned without accumulate, so stratified, "
                f"{STEP}, {SLOT} and {STEP_SIZE} cannot span an optimizer step. Pass accumulate=1 to have them "
                "describe one batch of all ranks, or load no state and call loader.seek(step)."
            )
        return self.picks.step

    def __setitem__(self, name: str, values: Sequence[Any]) -> None:
        self.columns[name] = values

    def moved_modes(self, old: str, new: str) -> dict[str, Any]:
        """Return the `collate_as` hints of the field `old` and of the paths inside it, renamed to `new`."""
        return {new + path[len(old) :]: mode for path, mode in self.modes.items() if f"{path}.".startswith(f"{old}.")}

    def names(self, patterns: Iterable[str]) -> list[str]:
        """Expand the globs in `patterns`. A glob may match nothing, and a plain name is returned unchecked."""
        found = [matching(name, self.columns) if is_glob(name) else (name,) for name in patterns]
        return list(dict.fromkeys(name for names in found for name in names))

    def require_names(self, patterns: Sequence[str]) -> list[str]:
        """Return `names(patterns)`, and raise if that leaves a stage nothing to work on."""
        names = self.names(patterns)
        if not names:
            raise NoSuchField(f"no field matches {list(patterns)}. The fields are {list(self.columns)}.")
        return names

    def tensors(self, name: str) -> list[Tensorlike]:
        values = [value if isinstance(value, TENSORS) else from_numpy(value) for value in self[name]]
        for value in values:
            if value is ABSENT:
                raise SampleError(f"it has no {name!r}, unlike other samples.", kind="missing_key")
            if not isinstance(value, TENSORS):
                raise SampleError(
                    f"{name!r} is a {type(value).__name__} where a tensor is needed. Load it first, or give "
                    f"the key of a tensor inside it, such as '{name}.0'."
                )
        return values

    def require_paths(self, paths: Iterable[str]) -> None:
        """Raise for a path that is neither a field nor a dotted path into one."""
        for path in paths:
            if path not in self.columns:
                known = dict.fromkeys(inner for sample in self.samples() for inner, _ in leaves(sample))
                if not any(f"{inner}.".startswith(f"{path}.") for inner in known):
                    raise RecipeError(f"there is no field {path!r}. {suggest(path, known)}")

    def rngs(self, *purpose: str) -> list[Rng]:
        """Return each sample's generator for the running stage. Each `purpose` gives an independent one."""
        picks = self.picks
        if picks.by_key or self.repeats_draws:
            key = key_of("by key", picks.seed, 0 if self.repeats_draws else picks.epoch, self.noise_key, *purpose)
            # The first variant adds nothing to the key, so it has the draws of a pipe without variants.
            picked = [(axis, indices.tolist()) for axis, indices in picks.picked.items()]
            keys = [
                key_of(key, sample_key, *([axis, indices[place]] for axis, indices in picked if indices[place]))
                for place, sample_key in enumerate(self.table.keys(picks.rows))
            ]
            return [Rng(sample_key, picks.portable_noise) for sample_key in keys]
        epoch = [picks.epoch, picks.segment] if picks.segment else picks.epoch
        bucket = picks.bucket if picks.buckets is None else "pack"
        key = key_of(picks.seed, epoch, bucket, self.noise_key, *purpose)
        hashes = words(key if picks.buckets is None else words(key, picks.buckets), picks.positions)
        return [Rng(sample_key, picks.portable_noise) for sample_key in hashes.tolist()]

    def open(self, name: str, value: Any, whole: bool = False) -> File:
        if isinstance(value, str):
            return self.storage.open_whole(value) if whole else self.storage.open(value)
        if isinstance(value, bytes):
            return MemoryFile("", value)  # the runner names the sample's file in an error
        if value is None:
            raise SampleError(f"{name!r} is empty where a path is needed. Fill it in.", kind="missing")
        raise RecipeError(f"{name!r} must hold paths, not {type(value).__name__}. Is it loaded twice?")

    def read(self, name: str, read: Callable[[File], T], whole: bool = False) -> dict[Any, T]:
        """Return the result of `read` for each distinct path in a field. `whole` says that it needs every byte."""
        try:
            distinct = list(dict.fromkeys(self[name]))
        except TypeError:
            distinct = list(self[name])  # not paths, so `open` will raise

        def read_one(value: Any) -> T:
            file = self.open(name, value, whole)
            with self.storage.prefetch([(file, 0, file.size)] if whole and file.size <= WHOLE_FILE else ()):
                return read(file)

        return dict(zip(distinct, self.storage.each(read_one, distinct), strict=True))

    def loaded(self, values: Sequence[T]) -> list[T]:
        """Return `values` with every lazy tensor read into a plain one."""
        with self.storage.prefetch(ranges_in(values)):
            return [materialize(value) for value in values]

    def samples(self) -> Sequence[Any]:
        if WHOLE in self.columns:
            return self.columns[WHOLE]
        items = self.columns.items()
        return [
            {name: column[index] for name, column in items if column[index] is not ABSENT} for index in range(len(self))
        ]

    def replace(self, samples: Sequence[Any]) -> None:
        self.columns = {}
        self.update([sample if isinstance(sample, dict | Mapping) else {WHOLE: sample} for sample in samples])
        if WHOLE in self.columns and len(self.columns) > 1:
            raise RecipeError("some samples are dicts and others are not. Give all of them one form.")

    def update(self, fields: Sequence[Mapping[str, Any]]) -> None:
        for name in dict.fromkeys(name for sample in fields for name in sample):
            if not isinstance(name, str):
                raise RecipeError(f"a field's name must be text, not {name!r}. Nest such a dict inside a field.")
            self.columns[name] = [sample.get(name, ABSENT) for sample in fields]


def per_sample(paths: Sequence[Any], contents: Mapping[Any, Any]) -> list[Any]:
    """Return the content for each path. Samples that share a file get a copy each, as they would in two batches."""
    unused = dict(contents)
    return [unused.pop(path) if path in unused else deep_copy(contents[path]) for path in paths]


def source_file(value: Any) -> str | None:
    """Return the file that a value will be read from, or None if it is already loaded."""
    return next((file.path for file, _, _ in value.ranges()), None) if isinstance(value, Lazy) else None


def channel_dim(shape: Sequence[int] | torch.Size, dim: int | None) -> int:
    """Return `dim` as a non-negative index. The default is the first dimension whose size is not 1."""
    if dim is None:
        dim = next((index for index, size in enumerate(shape) if size != 1), 0)
    if not -len(shape) <= dim < len(shape):
        raise SampleError(f"a tensor of shape {list(shape)} has no dimension {dim}.", kind="shape")
    return dim % len(shape)
