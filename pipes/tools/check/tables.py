"""Finds the problems that the tables show before any sample is opened."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from ...core.bad_files import BadFilePolicy
from ...core.stage import AnyPipe
from ...core.table import KEY, NAME, Table
from ...errors import SampleError
from ...plan import Plan, compile
from ...stored.report import Problem, problem_in, problem_of


def checked_plan(pipe: AnyPipe, seed: int) -> tuple[Plan, list[Problem]]:
    """Compile `pipe` without its bad and duplicate rows, and return their problems too."""
    errors: list[SampleError] = []
    plan = compile(pipe, seed, bad_files=BadFilePolicy(collected=errors))
    problems = [problem_of(error) for error in errors]
    for number, built in enumerate(plan.tables):
        table = built.table
        if table.row_numbers() is None:  # otherwise keys are numbered, and cannot repeat
            names = table.text(KEY)
            firsts = pc.index_in(names, value_set=names).to_numpy()
            is_first = firsts == np.arange(len(table))
            for row in np.flatnonzero(~is_first).tolist():
                key = names[row].as_py()
                message = f"the key {key!r} is also in {table.where(int(firsts[row]))}. Keep one."
                problems.append(Problem("duplicate", key, number, table.where(row), None, message))
            built.table = table.keep(is_first)
    return plan, list(dict.fromkeys(problems))


def already_excluded(plan: Plan) -> list[Problem]:
    """Return the lines of every report that the pipe excludes, once for each source that they apply to."""
    found = [
        problem_in(line, number) for number, built in enumerate(plan.tables) for line in built.context.exclusions.lines
    ]
    return list(dict.fromkeys(found))


def with_content(problem: Problem, tables: Sequence[Table]) -> Problem:
    """Add the content digest of a row's shard, by which `exclude` notices that the shard was rewritten."""
    content = tables[problem.source or 0].contents.get((problem.key or "").rpartition("#")[0])
    return problem if content is None else replace(problem, content=f"{content:016x}")


def by_shard(problems: Sequence[Problem], tables: Sequence[Table]) -> list[Problem]:
    """Report a problem once for a shard if all of its rows have it."""
    sizes: dict[tuple[int | None, str | None], int] = {}
    for number, table in enumerate(tables):
        if problems and table.shards and table.row_numbers() is not None:
            codes, names = table.codes(NAME)
            counts = np.bincount(codes, minlength=len(names)).tolist()
            sizes |= {(number, name): count for name, count in zip(names, counts, strict=True)}
    shards = [replace(problem, key=(problem.key or "").rpartition("#")[0]) for problem in problems]
    rows = Counter(shards)
    merged = (
        shard if shard.kind != "not_finite" and 1 < rows[shard] == sizes.get((shard.source, shard.key)) else problem
        for problem, shard in zip(problems, shards, strict=True)
    )
    return list(dict.fromkeys(merged))
