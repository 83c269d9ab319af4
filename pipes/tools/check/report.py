"""Holds the result of a check, and writes its report and statistics files."""

import io
import json
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from ...core.table import Table
from ...errors import RecipeError
from ...output import write_file
from ...storage import paths
from ...storage.file import split_member
from ...stored.report import Problem, encode_report

STATS_EXTENSIONS = ".pt", ".pth", ".safetensors", ".npz", ".json"


@dataclass(frozen=True)
class ShapeCount:
    field: str
    dtype: str
    shape: list[int | list[int]]  # [min, max] for a dimension that may vary within a batch
    samples: int


@dataclass(frozen=True)
class ChannelStats:
    field: str
    samples: int
    mean: list[float]
    std: list[float]


@dataclass
class Report:
    samples: int = 0  # the number examined
    problems: list[Problem] = field(default_factory=list)
    excluded: list[Problem] = field(default_factory=list)  # what the pipe's `exclude` already names
    shapes: list[ShapeCount] = field(default_factory=list)
    stats: list[ChannelStats] = field(default_factory=list)  # over the good samples; one per number of channels

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def counts(self) -> dict[str, int]:
        return dict(Counter(problem.kind for problem in self.problems))

    def write(self, path: paths.PathLike) -> None:
        """Write JSON Lines for `exclude`. Lines that were already excluded stay, so it can replace the old report."""
        write_file(path, encode_report([*self.excluded, *self.problems]))

    def write_stats(self, path: paths.PathLike) -> None:
        """Write `mean` and `std` [1, C, 1, 1] for `normalize(stats_file=...)`. The extension selects the format.

        A constant channel gets the std 1.
        """
        extension = stats_extension(path)
        if not self.stats:
            raise RecipeError(
                "there are no statistics: they need good samples with latents, and a full check. "
                "To measure another field, such as pixels, name it with --latents or latents=."
            )
        if len(self.stats) > 1:
            found = ", ".join(f"{stats.field} with {len(stats.mean)} channels" for stats in self.stats)
            raise RecipeError(f"the latents are of several kinds ({found}). Check one kind at a time.")
        mean, std = torch.tensor([self.stats[0].mean, self.stats[0].std], dtype=torch.float32, device="cpu")
        terms = {"mean": mean.clone().view(1, -1, 1, 1), "std": std.masked_fill(std == 0, 1).view(1, -1, 1, 1)}
        data = io.BytesIO()
        if extension == ".json":
            data.write(json.dumps({name: term.flatten().tolist() for name, term in terms.items()}).encode())
        elif extension == ".safetensors":
            data.write(safetensors.torch.save(terms))
        elif extension == ".npz":
            np.savez(data, mean=terms["mean"].numpy(), std=terms["std"].numpy())
        else:
            torch.save(terms, data)
        write_file(path, data.getvalue())


def stats_extension(path: paths.PathLike) -> str:
    if (extension := Path(path).suffix.lower()) not in STATS_EXTENSIONS:
        raise RecipeError(f"{path}: the name of a stats file must end in one of {', '.join(STATS_EXTENSIONS)}.")
    return extension


def file_of(table: Table, row: int, column: str | None) -> str:
    """Return the sample's file in `column`, or else its first file."""
    files = table.files(row)
    path = files.get(column or "") or next(iter(files.values()), None) or table.where(row)
    return "::".join(member[:2]) if (member := split_member(path)) else path
