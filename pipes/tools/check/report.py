"""What a check found, and the files that it is saved in."""

import io
import json
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from ...core.table import Table
from ...errors import RecipeError, SampleError
from ...output import write_file
from ...storage import paths
from ...storage.file import split_member
from ...stored.report import REPORT_VERSION

STATS_ENDINGS = ".pt", ".pth", ".safetensors", ".npz", ".json"


@dataclass(frozen=True)
class Problem:
    """One line of a report. Its fields are a stored format."""

    kind: str
    key: str | None  # of the sample, or of a whole shard; an orphan has none
    source: int | None  # of a mix; None for all
    file: str | None
    stage: str | None
    message: str
    content: str | None = None  # for a row of a shard, the shard's content digest

    def line(self) -> str:
        entry = {name: value for name, value in asdict(self).items() if name != "content" or value}
        return f"{json.dumps({'version': REPORT_VERSION} | entry)}\n"


def problem_of(error: SampleError) -> Problem:
    file = error.file and paths.redact(error.file)
    return Problem(error.kind, error.key, error.source, file, error.stage, paths.redact(error.cause))


@dataclass(frozen=True)
class ShapeCount:
    field: str
    dtype: str
    shape: list[int | list[int]]  # [least, most] for a size that collating lets vary
    samples: int


@dataclass(frozen=True)
class ChannelStats:
    field: str
    samples: int
    mean: list[float]
    std: list[float]


@dataclass
class Report:
    samples: int = 0  # that were examined
    problems: list[Problem] = field(default_factory=list)
    excluded: list[Problem] = field(default_factory=list)  # what the pipe's `exclude` already names
    shapes: list[ShapeCount] = field(default_factory=list)
    stats: list[ChannelStats] = field(default_factory=list)  # of good samples; one for each number of channels

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def counts(self) -> dict[str, int]:
        return dict(Counter(problem.kind for problem in self.problems))

    def write(self, path: paths.PathLike) -> None:
        """As JSON Lines, for `exclude`. What was already excluded stays in, so it can replace the older report."""
        write_file(path, "".join(problem.line() for problem in (*self.excluded, *self.problems)).encode())

    def write_stats(self, path: paths.PathLike) -> None:
        """`mean` and `std` [1, C, 1, 1] for `normalize(stats_file=...)`, in the format of the name's ending.

        A constant channel gets the std 1.
        """
        ending = stats_ending(path)
        if not self.stats:
            raise RecipeError("there are no statistics: they need good samples with latents, and a full check.")
        if len(self.stats) > 1:
            found = ", ".join(f"{stats.field} with {len(stats.mean)} channels" for stats in self.stats)
            raise RecipeError(f"the latents are of several kinds ({found}). Check one kind at a time.")
        mean, std = (
            torch.tensor(x, dtype=torch.float32, device="cpu") for x in (self.stats[0].mean, self.stats[0].std)
        )
        terms = {"mean": mean.view(1, -1, 1, 1), "std": std.masked_fill(std == 0, 1).view(1, -1, 1, 1)}
        data = io.BytesIO()
        if ending == ".json":
            data.write(json.dumps({name: term.flatten().tolist() for name, term in terms.items()}).encode())
        elif ending == ".safetensors":
            data.write(safetensors.torch.save(terms))
        elif ending == ".npz":
            np.savez(data, mean=terms["mean"].numpy(), std=terms["std"].numpy())
        else:
            torch.save(terms, data)
        write_file(path, data.getvalue())


def stats_ending(path: paths.PathLike) -> str:
    if (ending := Path(path).suffix.lower()) not in STATS_ENDINGS:
        raise RecipeError(f"{path}: the name of a stats file must end in one of {', '.join(STATS_ENDINGS)}.")
    return ending


def file_of(table: Table, row: int, column: str | None) -> str:
    """The sample's file in `column`, else its first."""
    files = table.files(row)
    path = files.get(column or "") or next(iter(files.values()), None) or table.where(row)
    return "::".join(member[:2]) if (member := split_member(path)) else path
