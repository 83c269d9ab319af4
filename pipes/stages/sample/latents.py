"""Stages that sample and normalize latents."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace

import torch
from typing_extensions import Self

from ...core.arguments import as_list
from ...core.rows import Rows, channel_dim, source_file
from ...core.stage import Declaration, Fields, RowsStage
from ...errors import RecipeError, SampleError
from ...formats.registry import read_any
from ...storage import Storage, paths
from ...tensors.computed import Affine, Checked, Converted, Gaussian
from ...tensors.dtypes import Dtype, to_dtype
from ...tensors.finite import automatic_checks
from ...tensors.lazy import Lazy, Shape, Tensorlike, narrow
from ...tensors.tree import materialize

Numbers = float | torch.Tensor | Sequence[float] | None


def _result_dtype(dtype: Dtype | None, value: Tensorlike) -> torch.dtype:
    if dtype is not None:
        return to_dtype(dtype)
    return value.dtype if value.dtype.is_floating_point else torch.float32


def _checked(values: Sequence[Lazy], name: str, stage: str) -> Sequence[Lazy]:
    """Wrap a stage's results so that NaN or Inf makes a bad sample, unless the automatic checks are off."""
    return [Checked(value, f"after {stage}, {name}", stage) for value in values] if automatic_checks.get() else values


@dataclass(frozen=True)
class SampleLatent(RowsStage):
    """Draw a latent from a VAE's stored moments: mean + std × noise, with new noise each epoch.

        pipe.sample_latent("mean", "logvar", to="latents")
        pipe.sample_latent(moments="npy", std=True)

    NaN or Inf in the result makes a bad sample.

    Args:
        mean: the field with the mean
        logvar: the field with the log-variance
        to: the field for the result, which replaces the input fields
        std: a field with the standard deviation, instead of `logvar`. With `moments`, true says that the second half
            is one.
        moments: one field whose halves are the two
        dim: the dimension of those halves; by default the first that is not 1
        clamp: bounds for the log-variance or the std
        mode: give the mean, without noise
        dtype: what the float32 arithmetic is rounded to, once; null keeps the mean's dtype
    """

    mean: str = "mean"
    logvar: str = "logvar"
    _: KW_ONLY
    to: str = "latents"
    std: str | bool = False
    moments: str | None = None
    dim: int | None = None
    clamp: tuple[float, float] | None = None
    mode: bool = False
    dtype: Dtype | None = "float32"

    def __post_init__(self) -> None:
        self.require(self.clamp is None or self.clamp[0] <= self.clamp[1], "clamp is (lowest, highest)")
        names_fields = (self.mean, self.logvar) != ("mean", "logvar") or isinstance(self.std, str)
        self.require(self.moments is None or not names_fields, "give either moments, or the fields of the two halves")
        self.require(self.moments is not None or self.dim is None, "dim is for moments")
        self.require(not self.std or self.logvar == "logvar", "give either logvar or std")
        self.require(self.dtype is None or to_dtype(self.dtype).is_floating_point, "dtype must be a float")

    def is_random(self) -> bool:
        return not self.mode

    def declare(self) -> Declaration:
        return Declaration([self.mean, self._spread_field()] if self.moments is None else [self.moments], [self.to])

    def noise_key(self) -> Sequence[str]:
        return [self.stage_name(), self.to]

    def _spread_field(self) -> str:
        return self.std if isinstance(self.std, str) else "std" if self.std else self.logvar

    def run(self, rows: Rows) -> None:
        spread = self._spread_field()
        if self.moments is not None:
            pairs = [self._halves(value) for value in rows.tensors(self.moments)]
        else:
            pairs = list(zip(rows.tensors(self.mean), rows.tensors(self.mean if self.mode else spread), strict=True))
        for mean, other in pairs:
            if tuple(mean.shape) != tuple(other.shape):
                cause = f"{self.mean} is {list(mean.shape)} and {spread} is {list(other.shape)}; they must match."
                raise SampleError(cause, file=source_file(mean), kind="shape")
        rows.modes = rows.moved_modes(self.moments or self.mean, self.to) | rows.modes
        for name in (self.mean, spread) if self.moments is None else (self.moments,):
            rows.columns.pop(name, None)
        if self.mode:
            means = [Converted(mean, _result_dtype(self.dtype, mean)) for mean, _ in pairs]
            rows[self.to] = _checked(means, self.to, "sample_latent")
            return
        is_portable = rows.picks.portable_noise
        checked_as = f"after sample_latent, {self.to}" if automatic_checks.get() else None
        form = Gaussian.Form(not self.std, self.clamp, is_portable, checked_as)
        seeds = [
            rng.integers(1 << 64) if is_portable else rng.seed for rng in replace(rows, repeats_draws=False).rngs()
        ]
        rows[self.to] = [
            Gaussian(mean, other, form, seed, _result_dtype(self.dtype, mean))
            for (mean, other), seed in zip(pairs, seeds, strict=True)
        ]

    def _halves(self, value: Tensorlike) -> tuple[Tensorlike, Tensorlike]:
        dim = channel_dim(value.shape, self.dim)
        half, odd = divmod(value.shape[dim], 2)
        if odd:
            cause = f"{self.moments} is {list(value.shape)}, which cannot be halved along {dim}. Give `dim`."
            raise SampleError(cause, file=source_file(value), kind="shape")
        return narrow(value, dim, 0, half), narrow(value, dim, half, half)


@dataclass(frozen=True)
class Normalize(RowsStage):
    """Shift and scale latents: (x - mean) / std × scale.

        pipe.normalize("latents", scale=0.18215)
        pipe.normalize("latents", stats_file="stats.pt")

    NaN or Inf in the result makes a bad sample.

    Args:
        fields: the fields to normalize
        mean, std: numbers, or one value for each channel
        scale: a number
        stats_file: a .pt, .safetensors, .npz or .json file that holds `mean` and `std`
        dim: the channels' dimension; by default the first that is not 1
        dtype: what the float32 arithmetic is rounded to, once; null keeps the field's dtype
    """

    fields: Fields
    mean: Numbers = None
    std: Numbers = None
    _: KW_ONLY
    scale: float = 1.0
    stats_file: paths.PathLike | None = None
    dim: int | None = None
    dtype: Dtype | None = "float32"
    _terms: list[torch.Tensor | None] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        given = self.mean is not None or self.std is not None
        self.require(not given or self.stats_file is None, "give either stats_file or mean and std")
        self.require(self.dtype is None or to_dtype(self.dtype).is_floating_point, "dtype must be a float")
        terms = [
            None if term is None else torch.as_tensor(term, dtype=torch.float32, device="cpu").detach().squeeze()
            for term in (self.mean, self.std)
        ]
        self.require(all(t is None or t.isfinite().all() for t in terms), "mean and std must be finite")
        self.require(math.isfinite(self.scale), "scale must be finite")
        self.require(all(t is None or t.dim() <= 1 for t in terms), "mean and std take one value per channel")
        self.require(terms[1] is None or terms[1].all(), "std cannot be 0")
        object.__setattr__(self, "_terms", terms)

    def prepared(self, storage: Storage) -> Self:
        if self.stats_file is None:
            return self
        file = storage.open(paths.normalize(self.stats_file))
        stats = materialize(read_any(file))
        if not isinstance(stats, dict) or not {"mean", "std"} <= stats.keys():
            raise RecipeError(f"{file.path}: a stats file must hold 'mean' and 'std'.")
        try:
            return replace(self, mean=stats["mean"], std=stats["std"], stats_file=None)
        except (RecipeError, TypeError, ValueError) as error:
            raise RecipeError(f"{file.path}: {error}") from None

    def declare(self) -> Declaration:
        return Declaration(as_list(self.fields), as_list(self.fields))

    def run(self, rows: Rows) -> None:
        for name in rows.require_names(as_list(self.fields)):
            values = rows.tensors(name)
            terms: dict[Shape, Affine.Terms] = {}
            for value in values:
                if value.shape not in terms:
                    mean, std = (self._aligned(term, name, value) for term in self._terms)
                    terms[tuple(value.shape)] = mean, std, self.scale
            results = [Affine(value, terms[value.shape], _result_dtype(self.dtype, value)) for value in values]
            has_floats = any(value.dtype.is_floating_point for value in values)  # pixels cannot give NaN
            rows[name] = _checked(results, name, "normalize") if has_floats else results

    def _aligned(self, term: torch.Tensor | None, name: str, value: Tensorlike) -> torch.Tensor | None:
        if term is None or not term.dim():
            return term
        dim = channel_dim(value.shape, self.dim)
        if value.shape[dim] != len(term):
            cause = f"{name} is {list(value.shape)}, and the statistics are for {len(term)} channels along {dim}."
            raise SampleError(f"{cause} Correct them, or give `dim`.", file=source_file(value), kind="shape")
        return term.view(-1, *[1] * (len(value.shape) - dim - 1))
