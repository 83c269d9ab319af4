"""Arithmetic on latents."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace

import torch
from typing_extensions import Self

from ...core.arguments import as_list
from ...core.rows import Rows, channel_dim, origin
from ...core.stage import Declaration, Fields, RowsStage
from ...errors import RecipeError, SampleError
from ...formats.registry import read_any
from ...storage import Storage, paths
from ...tensors.computed import Affine, Converted, Gaussian
from ...tensors.dtypes import Dtype, to_dtype
from ...tensors.lazy import Shape, Tensorlike, narrow
from ...tensors.tree import materialize

Numbers = float | torch.Tensor | Sequence[float] | None


def _result_dtype(dtype: Dtype | None, value: Tensorlike) -> torch.dtype:
    if dtype is not None:
        return to_dtype(dtype)
    return value.dtype if value.dtype.is_floating_point else torch.float32


@dataclass(frozen=True)
class SampleLatent(RowsStage):
    """Draw a latent from a VAE's stored moments: mean + std × noise, with new noise each epoch.

        pipe.sample_latent("mean", "logvar", to="latents")
        pipe.sample_latent(moments="npy", std=True)

    Args:
        mean: the field with the mean
        logvar: the field with the log-variance
        to: the field for the result, which takes the place of those that it is made from
        std: a field with the standard deviation, in place of `logvar`. With `moments`, true says that the second half
            is one.
        moments: one field whose halves are the two
        dim: the dimension of those halves; by default the first that is not 1
        clamp: bounds for the log-variance or the std
        mode: give the mean, without noise
        dtype: what the float32 arithmetic is rounded to, once; null is the mean's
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
        self.require(self.dtype is None or to_dtype(self.dtype).is_floating_point, "dtype must be a float")

    def is_random(self) -> bool:
        return not self.mode

    def declare(self) -> Declaration:
        return Declaration([self.mean, self._spread()] if self.moments is None else [self.moments], [self.to])

    def noise_key(self) -> Sequence[str]:
        return [self.stage_name(), self.to]

    def _spread(self) -> str:
        return self.std if isinstance(self.std, str) else "std" if self.std else self.logvar

    def run(self, rows: Rows) -> None:
        spread = self._spread()
        if self.moments is not None:
            pairs = [self._halves(value) for value in rows.tensors(self.moments)]
        else:
            pairs = list(zip(rows.tensors(self.mean), rows.tensors(self.mean if self.mode else spread), strict=True))
        for mean, other in pairs:
            if tuple(mean.shape) != tuple(other.shape):
                cause = f"{self.mean} is {list(mean.shape)} and {spread} is {list(other.shape)}; they must match."
                raise SampleError(cause, file=origin(mean), kind="shape")
        for name in (self.mean, spread) if self.moments is None else (self.moments,):
            rows.columns.pop(name, None)
        if self.mode:
            rows[self.to] = [Converted(mean, _result_dtype(self.dtype, mean)) for mean, _ in pairs]
        else:
            rows[self.to] = [
                Gaussian(mean, other, (not self.std, self.clamp), rng.seed, _result_dtype(self.dtype, mean))
                for (mean, other), rng in zip(pairs, rows.rngs(), strict=True)
            ]

    def _halves(self, value: Tensorlike) -> tuple[Tensorlike, Tensorlike]:
        dim = channel_dim(value.shape, self.dim)
        half, odd = divmod(value.shape[dim], 2)
        if odd:
            cause = f"{self.moments} is {list(value.shape)}, which cannot be halved along {dim}. Give `dim`."
            raise SampleError(cause, file=origin(value), kind="shape")
        return narrow(value, dim, 0, half), narrow(value, dim, half, half)


@dataclass(frozen=True)
class Normalize(RowsStage):
    """Shift and scale latents: (x - mean) / std × scale.

        pipe.normalize("latents", scale=0.18215)
        pipe.normalize("latents", stats_file="stats.pt")

    Args:
        fields: those to normalize
        mean, std: numbers, or one value a channel
        scale: a number
        stats_file: a .pt, .safetensors, .npz or .json file that holds `mean` and `std`
        dim: the channels' dimension; by default the first that is not 1
        dtype: what the float32 arithmetic is rounded to, once; null is the field's own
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
        self.require(all(t is None or t.dim() <= 1 for t in terms), "mean and std take one value a channel")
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
        for name in rows.names(as_list(self.fields)):
            values = rows.tensors(name)
            terms: dict[Shape, Affine.Terms] = {}
            for value in values:
                if value.shape not in terms:
                    mean, std = (self._aligned(term, name, value) for term in self._terms)
                    terms[tuple(value.shape)] = mean, std, self.scale
            rows[name] = [Affine(value, terms[value.shape], _result_dtype(self.dtype, value)) for value in values]

    def _aligned(self, term: torch.Tensor | None, name: str, value: Tensorlike) -> torch.Tensor | None:
        if term is None or not term.dim():
            return term
        dim = channel_dim(value.shape, self.dim)
        if value.shape[dim] != len(term):
            cause = f"{name} is {list(value.shape)}, and the statistics are for {len(term)} channels along {dim}."
            raise SampleError(f"{cause} Correct them, or give `dim`.", file=origin(value), kind="shape")
        return term.view(-1, *[1] * (len(value.shape) - dim - 1))
