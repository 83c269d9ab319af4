"""The folder of results from the writer's side: its marker, its list of samples, and its bad samples."""

import fnmatch
import hashlib
from contextlib import suppress
from dataclasses import fields, replace

import numpy as np
import pyarrow as pa

from ...core.listing import is_clutter
from ...core.table import TEXT
from ...errors import RecipeError, SampleError
from ...messages import format_list
from ...output import PARTIAL, write_atomically
from ...stored import precomputed as layout
from ...stored.precomputed import FINGERPRINT, PrecomputedFolder, places_in
from ...stored.report import read_report
from ..check.report import Problem, problem_of
from ..check.tables import with_content
from .inputs import Inputs

_MARKER_TEXT = b"""This folder was written by latentpipes.precompute.
The last file in samples/ lists the samples and their fingerprints. Each Parquet file in shards/ says where in the
safetensors file of the same name the result for a fingerprint is: in the tensors "<group>/<field>", at `row`.
"""


def is_partial(name: str) -> bool:
    return fnmatch.fnmatchcase(name, PARTIAL.format("*"))


def anew(folder: PrecomputedFolder) -> PrecomputedFolder:
    """As it is now. A storage keeps the listings that it has had from a server."""
    return PrecomputedFolder(folder.storage.changed(None, None, None), folder.root)


def refuse_other_things(folder: PrecomputedFolder) -> None:
    if folder.storage.is_file(folder.root):
        raise RecipeError(f"{folder} is a file. Give a folder for the results.")
    files, folders = folder.storage.list_folder(folder.root)
    others = [name for name in (*files, *folders) if not (is_clutter(name) or is_partial(name) or name == "lost+found")]
    if others and not anew(folder).is_marked():  # after the listing, since another rank may be starting
        raise RecipeError(
            f"{folder} holds other things ({format_list(sorted(others), 5)}). Give a new or empty folder for the "
            "results."
        )


class SampleList:
    """The inputs as a file. Ranks that see the same inputs make the same file, so any of them may write it."""

    def __init__(self, inputs: Inputs) -> None:
        self._data = layout.as_parquet(inputs.samples, inputs.about)
        self._ending = f"-{hashlib.blake2b(self._data, digest_size=8).hexdigest()}.parquet"

    def is_current(self, folder: PrecomputedFolder) -> bool:
        return bool(folder.sample_lists) and folder.sample_lists[-1].endswith(self._ending)

    def publish(self, folder: PrecomputedFolder) -> None:
        folder = anew(folder)
        if not folder.is_marked():
            write_atomically(folder.storage, folder.path(layout.MARKER), [_MARKER_TEXT])
        if not self.is_current(folder):
            number = int(folder.sample_lists[-1][:8]) + 1 if folder.sample_lists else 1
            write_atomically(folder.storage, folder.path(layout.SAMPLES, f"{number:08}{self._ending}"), [self._data])


def note_bad(folder: PrecomputedFolder, inputs: Inputs, row: int, error: SampleError) -> Problem:
    """At once, so that readers can tell a bad sample from one that is still to do."""
    problem, (fingerprint,) = _of_sample(problem_of(error), inputs, row), inputs.cells(FINGERPRINT, np.array([row]))
    if fingerprint not in folder.bad:  # other ranks may be reading it
        write_atomically(folder.storage, folder.path(layout.BAD, f"{fingerprint}.json"), [_lines([problem])])
    return problem


def _of_sample(problem: Problem, inputs: Inputs, row: int) -> Problem:
    (source,), own = inputs.locate(np.array([row]))
    table = inputs.plan.sources[source].table
    problem = replace(
        problem, key=table.keys(own)[0], source=int(source), file=problem.file or table.where(int(own[0]))
    )
    return with_content(problem, [built.table for built in inputs.plan.tables])


def write_report(folder: PrecomputedFolder, inputs: Inputs) -> None:
    """Of all ranks so far. It looks again after writing, so that of two ranks that end together, none is lost."""
    written = None
    while (data := _lines([*inputs.excluded, *inputs.problems, *_noted(anew(folder), inputs)])) != written:
        with suppress(SampleError):  # it is not there yet, or another rank is replacing it
            if anew(folder).storage.open(folder.path(layout.REPORT)).read() == data:
                return
        write_atomically(folder.storage, folder.path(layout.REPORT), [written := data])


def _noted(folder: PrecomputedFolder, inputs: Inputs) -> list[Problem]:
    """A line for each current sample that has failed and has no result."""
    if not folder.bad:
        return []
    fingerprints = inputs.samples[FINGERPRINT]
    rows = np.flatnonzero(places_in(fingerprints, pa.array(folder.bad, TEXT)) >= 0)
    rows = rows[folder.results.find(fingerprints.take(rows)) < 0] if len(rows) else rows
    own = inputs.cells(FINGERPRINT, rows)

    def read(fingerprint: str) -> Problem:
        (line,) = read_report(folder.storage, folder.path(layout.BAD, f"{fingerprint}.json"))
        return Problem(**{item.name: line[item.name] for item in fields(Problem) if item.name in line})

    notes = dict(zip(distinct := list(dict.fromkeys(own)), folder.storage.each(read, distinct), strict=True))
    return [_of_sample(notes[fingerprint], inputs, row) for fingerprint, row in zip(own, rows.tolist(), strict=True)]


def _lines(problems: list[Problem]) -> bytes:
    return "".join(problem.line() for problem in problems).encode()
