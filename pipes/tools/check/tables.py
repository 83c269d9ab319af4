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
        if table.row_numbers() is None:  # a key with a row's number, such as "0.parquet#7", cannot repeat
            names = table.text(KEY)
            firsts = pc.index_in(names, value_set=names).to_numpy()  # the first row with each row's key
            is_first = firsts == np.arange(len(table))
            for row in np.flatnonzero(~is_first).tolist():
                key = names[row].as_py()
                message = f"the key {key!r} is also in {table.where(int(firsts[row]))}. Keep one."
                problems.append(Problem("duplicate", key, number, table.where(row), None, message))
            built.table = table.keep(is_first)  # the plan has not computed its buckets yet
    return plan, list(dict.fromkeys(problems))


def already_excluded(plan: Plan) -> list[Problem]:
    """Return the lines of the reports given to `exclude` stages, once for each source that they apply to."""
    found = [
        problem_in(line, number) for number, built in enumerate(plan.tables) for line in built.context.exclusions.lines
    ]
    return list(dict.fromkeys(found))


def with_content(problem: Problem, tables: Sequence[Table]) -> Problem:
    """Add the content digest of a row's shard, by which `exclude` notices that the shard was rewritten."""
    content = None if problem.source is None else tables[problem.source].contents.get(_shard_name(problem))
    return problem if content is None else replace(problem, content=f"{content:016x}")


def by_shard(problems: Sequence[Problem], tables: Sequence[Table]) -> list[Problem]:
    """Report a problem once for a shard if all of its rows have it. NaN and Inf stay with their rows, as they are
    faults of values and not of the file.
    """
    row_counts: dict[tuple[int | None, str | None], int] = {}  # by source and shard
    for number, table in enumerate(tables):
        if problems and table.shards and table.row_numbers() is not None:  # its samples are numbered rows of shards
            codes, shards = table.codes(NAME)
            counts = np.bincount(codes, minlength=len(shards)).tolist()
            row_counts |= {(number, shard): count for shard, count in zip(shards, counts, strict=True)}
    shard_problems = [replace(problem, key=_shard_name(problem)) for problem in problems]
    affected_rows = Counter(shard_problems)
    merged = []
    for problem, shard_problem in zip(problems, shard_problems, strict=True):
        count = affected_rows[shard_problem]
        covers_shard = count > 1 and count == row_counts.get((problem.source, shard_problem.key))
        merged.append(shard_problem if covers_shard and problem.kind != "not_finite" else problem)
    return list(dict.fromkeys(merged))


def _shard_name(problem: Problem) -> str:
    """Return "0.parquet" for the key "0.parquet#7", and "" for a key without a row."""
    return (problem.key or "").rpartition("#")[0]
