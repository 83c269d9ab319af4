"""The `exclude` stage leaves out the samples that a check report or a list names."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.bad_files import ReportLine
from ...core.context import TableContext
from ...core.stage import TableStage
from ...core.table import ITEM, NAME, Table
from ...errors import warn
from ...storage import Storage, paths
from ...storage.file import split_member
from ...stored.report import read_report
from ...stored.report_rows import is_outdated, rows_named


@dataclass(frozen=True)
class Exclude(TableStage):
    """Leave out samples that are known to be bad.

        pipe.exclude("bad.jsonl")

    Args:
        report: a report of `latentpipes check`, or a file that lists keys or paths. A path is absolute, or relative to
            the working folder or the list's folder.

    Earlier stages no longer raise for those samples. The key of a shard selects all of its rows. Of a key that is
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
                name = line["key"].replace("\\", "/").removeprefix("./")
                line["paths"] = [name, paths.normalize(name), paths.normalize(paths.join(paths.parent(report), name))]
        return lines

    def excluded_reports(self, storage: Storage, source: int) -> list[dict[str, Any]]:
        return [line for line in self._lines(storage) if line.get("source") in (None, source)]

    def apply(self, table: Table, context: TableContext) -> Table:
        lines = self.excluded_reports(context.storage, context.source)
        excluded = rows_named(table, [line for line in lines if line.get("kind") != "duplicate"])
        repeated = np.flatnonzero(rows_named(table, [line for line in lines if line.get("kind") == "duplicate"]))
        _, firsts = np.unique(np.array(table.keys(repeated), str), return_index=True)
        excluded[np.delete(repeated, firsts)] = True
        bad_keys = context.exclusions.bad_keys
        if excluded.any() or bad_keys:
            earlier = f" Errors at start-up that it silences: {len(bad_keys):,}." if bad_keys else ""
            warn(f"Left out {excluded.sum():,} samples of {table.origin_name()} that {self.describe()} names.{earlier}")
        return table.keep(~excluded)

    def check_result(self, sources: Sequence[tuple[Table, TableContext]]) -> None:
        lines = [line for line in self._lines(sources[0][1].storage) if line["key"]]
        self._check_sources(lines, sources)
        for table, context in sources:
            if table.has(ITEM):
                named = [x for x in lines if x.get("source") in (None, context.source) and x.get("kind") != "duplicate"]
                self.require(
                    not rows_named(table, named).any(),
                    "it names samples that a later explode or windows makes. Move it after that stage",
                )
        found_bad = any(context.exclusions.bad_keys for _, context in sources)
        if not lines or found_bad or any(lines[0]["report"] in table.matched_reports for table, _ in sources):
            return
        filled = [(table, context.storage) for table, context in sources if len(table)]
        for table, storage in filled:
            lines = _unexplained(lines, table, storage)
        if filled and lines:  # without samples, there is none that it could have missed
            table = filled[0][0]
            self.require(
                False,
                f"it names no sample. It lists {lines[0]['key']!r}, and the samples of {table.origin_name()} have keys "
                f"such as {table.key(0)!r}. List their keys or paths, or leave exclude out",
            )

    def _check_sources(self, lines: Sequence[ReportLine], sources: Sequence[tuple[Table, TableContext]]) -> None:
        """Raise if the mix was reordered. A report numbers the sources, and another source may have the same keys."""
        roots = [tuple(f"{root}/" for root in (table.origin, *table.roots.values())) for table, _ in sources]
        folders = {(x["source"], paths.parent(_file(x))) for x in lines if x.get("source") is not None and _file(x)}
        for source, folder in sorted(folders):
            if holders := [number for number, prefixes in enumerate(roots) if f"{folder}/".startswith(prefixes)]:
                self.require(
                    source in holders or not sources[holders[0]][1].storage.is_folder(folder),
                    f"it has files of {folder} under source {source} of a mix, but that is source {holders[0]} here. "
                    "Restore the order of the sources, or check this mix without exclude and use the new report",
                )


def _file(line: ReportLine) -> str:
    """Return the file, manifest or archive that a report's line is about."""
    file = (line.get("file") or "").partition(", line ")[0]
    return (split_member(file) or file.split("::"))[0]


def _unexplained(lines: Sequence[ReportLine], table: Table, storage: Storage) -> list[Any]:
    """Return the lines that are misspelt or foreign, as opposed to those whose file was deleted or replaced."""
    files = (file for name in {NAME, table.shards or NAME, *table.roots} for file in table.codes(name)[1] if file)
    names = {paths.basename(file.partition("?")[0]) for file in files}
    extensions = {os.path.splitext(name)[1] for name in names} - {""}
    roots = (table.origin, *table.roots.values())

    def was_removed(line: ReportLine) -> bool:
        if "paths" not in line:
            return is_outdated(table, line) or bool(_file(line) and not storage.is_file(_file(line)))
        listed, *absolute = line["paths"]
        candidates = {*absolute, *(paths.join(root, listed) for root in roots)}
        name = paths.basename(listed).partition("#")[0]
        if os.path.splitext(name)[1] not in extensions or any(map(storage.is_file, candidates)):
            return False
        was_here = (path.startswith(roots) and storage.is_folder(paths.parent(path)) for path in candidates)
        return name not in names or ("/" in listed and any(was_here))

    return [line for line in lines if not was_removed(line)]
