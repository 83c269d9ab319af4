"""Records the bad samples of a `precompute` run in its folder."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from ...core.table import TEXT
from ...errors import SampleError
from ...stored.precomputed import FINGERPRINT, PrecomputedFolder, places_in
from ...stored.report import Problem, problem_of
from ..check.tables import with_content
from .inputs import Inputs

_UNKNOWN = Problem("unreadable", None, None, None, None, "it failed, and the note with the cause is damaged.")


def record_bad(folder: PrecomputedFolder, inputs: Inputs, row: int, error: SampleError) -> Problem:
    """Record a bad sample at once, so that readers can tell it from one that is not encoded yet."""
    problem = _for_sample(problem_of(error), inputs, row)
    folder.write_problem(inputs.samples[FINGERPRINT][row].as_py(), problem)
    return problem


def write_report(folder: PrecomputedFolder, inputs: Inputs) -> None:
    """Write the problems of all ranks, and repeat until nothing changes, because another rank may finish meanwhile."""
    written = None
    known = [*inputs.excluded, *inputs.problems]
    while (problems := [*known, *recorded_problems(folder.refreshed(), inputs).values()]) != written:
        # Without a source, a line also applies where the output is read as one source of a mix.
        lines = problems if inputs.plan.chain.inner else [replace(problem, source=None) for problem in problems]
        if not folder.refreshed().update_report(lines):
            return
        written = problems


def recorded_problems(folder: PrecomputedFolder, inputs: Inputs) -> dict[int, Problem]:
    """Return a problem for each current sample that has failed and has no result, by its row."""
    if not folder.bad:
        return {}
    fingerprints = inputs.samples[FINGERPRINT]
    rows = np.flatnonzero(places_in(fingerprints, pa.array(folder.bad, TEXT)) >= 0)
    rows = rows[folder.results.find_current(inputs.samples.take(rows)) < 0] if len(rows) else rows
    rows = rows[np.unique(inputs.owners[rows], return_index=True)[1]]  # one line for all variants of a sample
    failed = inputs.cells(FINGERPRINT, rows)
    distinct = list(dict.fromkeys(failed))
    problems = dict(zip(distinct, folder.storage.each(folder.read_problem, distinct), strict=True))
    pairs = zip(rows.tolist(), failed, strict=True)
    return {row: _for_sample(problems[name] or _UNKNOWN, inputs, row) for row, name in pairs}


def _for_sample(problem: Problem, inputs: Inputs, row: int) -> Problem:
    (source,), rows = inputs.locate(np.array([row]))
    table = inputs.plan.sources[source].table
    file = problem.file or table.where(int(rows[0]))
    problem = replace(problem, key=table.keys(rows)[0], source=int(source), file=file)
    return with_content(problem, [built.table for built in inputs.plan.tables])
