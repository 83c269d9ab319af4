"""Leaving out what a check reported."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc

from ...core.context import TableContext
from ...core.exclusion import Line, is_outdated, rows_named
from ...core.stage import TableStage
from ...core.table import NAME, Table
from ...errors import warn
from ...formats.report import read_report
from ...storage import Storage, paths
from ...storage.file import split_member


@dataclass(frozen=True)
class Exclude(TableStage):
    """Leave out samples that are known to be bad.

        pipe.exclude("bad.jsonl")

    Args:
        report: a report of `latentpipes check`, or a file that lists keys or paths. A path is absolute, or relative to
            the working folder or the list's folder.

    Earlier stages no longer refuse those samples. The key of a shard stands for all of its rows. Of a key that is
    reported only as a duplicate, the first sample stays. A list that names no sample of any source is an error, unless
    its files have been deleted.
    """

    report: paths.PathLike

    is_repeatable = True

    def _lines(self, storage: Storage) -> list[dict[str, Any]]:
        report = paths.normalize(self.report)
        lines = [line | {"report": paths.redact(report)} for line in read_report(storage, report)]
        for line in lines:
            if line["key"] and line.get("kind", "listed") == "listed":
                name = line["key"].replace("\\", "/")
                line["paths"] = [name, paths.normalize(name), paths.normalize(paths.join(paths.parent(report), name))]
        return lines

    def excused(self, storage: Storage, source: int) -> list[dict[str, Any]]:
        return [line for line in self._lines(storage) if line.get("source") in (None, source)]

    def apply(self, table: Table, context: TableContext) -> Table:
        lines = self.excused(context.storage, context.source)
        out = rows_named(table, [line for line in lines if line.get("kind") != "duplicate"])
        repeated = np.flatnonzero(rows_named(table, [line for line in lines if line.get("kind") == "duplicate"]))
        _, firsts = np.unique(np.array(table.keys(repeated), str), return_index=True)
        out[np.delete(repeated, firsts)] = True
        if out.any() or context.forgiven:
            earlier = f" Faults at start that it excuses: {len(context.forgiven):,}." if context.forgiven else ""
            warn(f"Left out {out.sum():,} samples of {table.where_from()} that {self.describe()} names.{earlier}")
        return table.keep(~out)

    def check_result(self, sources: Sequence[tuple[Table, TableContext]]) -> None:
        lines = [line for line in self._lines(sources[0][1].storage) if line["key"]]
        if not lines or any(lines[0]["report"] in table.matched_reports or x.forgiven for table, x in sources):
            return
        if not any(len(table) for table, _ in sources):
            return  # there is no sample left that it could have missed
        table = next(table for table, _ in sources if len(table))
        for line in lines:
            self.require(
                any(_is_gone(line, table, context.storage) for table, context in sources if len(table)),
                f"it names no sample. It lists {line['key']!r}, and the samples of {table.where_from()} have keys such "
                f"as {table.keys(np.array([0]))[0]!r}. List their keys or paths, or leave exclude out",
            )


def _is_gone(line: Line, table: Table, storage: Storage) -> bool:
    """Return whether the line names a file that was deleted or replaced, as opposed to a misspelt or foreign one."""
    if "paths" not in line:
        file = (line.get("file") or "").partition(", line ")[0]
        file = (split_member(file) or file.split("::"))[0]
        return is_outdated(table, line) or bool(file and not storage.is_file(file))
    files = [table.text(name) for name in (NAME, *table.roots)]
    roots = (table.origin, *table.roots.values())
    places = [*line["paths"][1:], *(paths.join(root, line["paths"][0]) for root in roots)]
    name = paths.basename(places[0]).partition("#")[0]

    def occurs(ending: str) -> bool:
        return any(pc.ends_with(column, ending).true_count for column in files)

    if not occurs(os.path.splitext(name)[1] or "\0") or any(map(storage.is_file, places)):
        return False
    was_here = any(path.startswith(roots) and storage.is_folder(paths.parent(path)) for path in places)
    return was_here or not occurs(name)
