"""The `account_for` stage makes sure that a pipe skips no data file by mistake."""

import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.arguments import as_list
from ...core.context import TableContext
from ...core.listing import is_listed
from ...core.path_patterns import PathPatterns, as_text, relative_to
from ...core.shards import ShardRows
from ...core.stage import Declaration, Fields, TableStage
from ...core.table import TEXT, Table
from ...errors import SampleError
from ...formats.data_files import COMPRESSION, is_data, unused_files_error
from ...storage import Storage, paths
from ...storage.file import split_member


@dataclass(frozen=True)
class AccountFor(TableStage):
    """Raise at start if a folder holds a data file that the pipe does not use. Every recipe does this.

        lp.list_files("data", "*.pt").account_for("data", ignore=["old", "*.wav"])

    Args:
        root: the dataset's folder
        ignore: names or globs of files and folders to leave out, together with the samples that need them. They are
            relative to `root`, and `*` also matches slashes.
        unneeded: such patterns for files that the pipe may use or not, such as sidecar files without a sample
        raw: false if the pipe reads a cache, which needs none of the images, clips, sounds and text it was made from

    Data files are images, clips, sounds, tensors, shards, captions and metadata, but no READMEs, licences, check
    reports or hidden files. A file is used if a column has its path, or if it was read to build the table, as a
    manifest is. So this stage goes after the last `pair` or `join`, and before any that leaves out samples.
    """

    root: paths.PathLike
    ignore: Fields = ()
    _: KW_ONLY
    unneeded: Fields = ()
    raw: bool = True

    adds_columns_only = True
    is_repeatable = True

    def declare(self) -> Declaration:
        return Declaration(())

    def ignored_files(self) -> PathPatterns:
        return PathPatterns(paths.normalize(self.root), as_list(self.ignore))

    def apply(self, table: Table, context: TableContext) -> Table:
        ignored = self.ignored_files()
        root = ignored.root
        excused = PathPatterns(root, [*ignored.patterns, *as_list(self.unneeded)])
        # What the source listed and `pair` found is in a complete table, which spares most files any further work.
        names = _listed(table, context.storage, excused, context.unmatched if table.complete else {})
        names = names.filter(pa.array(~excused.matches(root, names)))
        names = names.filter(is_data(names, self.raw))
        names = names.filter(pc.invert(_is_in_columns(names, table, root))) if len(names) else names
        if unused := _unused(names.to_pylist(), table, context.storage, root):
            self._reject(unused, table, context, excused)
        is_ignored = np.zeros(len(table), bool)
        for name, folder in table.roots.items() if ignored.patterns else ():
            if isinstance(table.data, ShardRows):
                shards = ignored.matches(folder, as_text(table.data.shards))
                is_ignored |= np.repeat(shards, np.diff(table.data.edges))
            else:
                is_ignored |= ignored.matches(folder, table.text(name))
        self.require(not len(table) or not is_ignored.all(), "every sample needs a file that `ignore` matches")
        return table.mark_dropped(is_ignored)

    def _reject(self, unused: list[str], table: Table, context: TableContext, excused: PathPatterns) -> None:
        """Raise for the files that no check has reported, or report them to the check that is running."""
        root = excused.root
        files = {name: paths.redact(paths.join(root, name)) for name in unused}
        # An orphan among these may be a misnamed sidecar, so it must not pass as harmless.
        collected, skipped = context.bad_files.collected or [], set(files.values())
        collected[:] = [error for error in collected if error.kind != "orphan" or error.file not in skipped]
        reported = {error.file for error in collected}
        for line in context.exclusions.lines:
            reported |= {line.get("file"), paths.redact(paths.join(table.origin, line["key"] or ""))}
        files = {name: file for name, file in files.items() if file not in reported}
        files = {name: file for name, file in files.items() if not _is_report(context.storage, paths.join(root, name))}
        if context.bad_files.is_collecting:
            cause = "no sample uses this file. Correct its name, move it away, or list it in `ignore`."
            context.reject([SampleError(cause, file=file, kind="passed_over") for file in files.values()])
        elif files:
            names = _listed(table, context.storage, excused, {})
            names = names.filter(pc.or_(_is_in_columns(names, table, root), ~excused.matches(root, names)))
            raise unused_files_error(paths.redact(root), list(files), names)


def _is_report(storage: Storage, path: str) -> bool:
    """Return whether a file is the report of a check, which is empty if that found nothing."""
    with suppress(SampleError):
        if path.endswith(".jsonl"):
            file = storage.open(path)
            return not file.size or bool(re.match(rb'{"version": \d+, "kind": ', file.read(0, min(file.size, 32))))
    return False


def _listed(table: Table, storage: Storage, excused: PathPatterns, known: Mapping[str, list[str]]) -> pa.Array:
    """Return the files below the root of `excused`, without the folders that it matches and unused hidden ones.

    `known` has the files to return for some folders.
    """
    root, folders = excused.root, [f"{folder}/" for folder in table.roots.values()]

    def enter(prefix: str, name: str) -> bool:
        is_shown = is_listed(name) or any(x.startswith(paths.join(root, f"{prefix}{name}/")) for x in folders)
        return is_shown and bool(excused.others(root, [prefix + name]))

    walk = storage.walk(root, enter, strict=False)
    return as_text([prefix + name for prefix, _, x in walk for name in known.get(paths.join(root, prefix), x.files)])


def _is_in_columns(names: pa.Array, table: Table, root: str) -> pa.Array:
    used = pa.chunked_array([relative_to(root, folder, column) for folder, column in _path_columns(table)], TEXT)
    if 4 * len(names) < len(used):  # looking names up is cheaper than putting them in a hash table
        used = used.filter(pc.is_in(used, value_set=names))
    return pc.is_in(names, value_set=used)


def _unused(names: list[str], table: Table, storage: Storage, root: str) -> list[str]:
    """Return those of `names` that were not opened, and that no column has in another spelling or through a link."""
    unused = [name for name in names if not storage.was_opened(paths.join(root, name))]
    if not unused:
        return []
    real = cache(lambda folder: folder if paths.is_url(folder) else os.path.realpath(folder))

    def resolved(path: str) -> str:
        path = os.path.realpath(path) if path in links else f"{real(paths.parent(path))}/{paths.basename(path)}"
        return unicodedata.normalize("NFC", path)

    links = set(filter(os.path.islink, (paths.join(root, name) for name in unused)))
    columns = _path_columns(table)
    used = {resolved(paths.join(folder, x)) for folder, column in columns for x in column.drop_null().to_pylist()}
    return sorted(x for x in unused if not {resolved(paths.join(root, y)) for y in (x, COMPRESSION.sub("", x))} & used)


def _path_columns(table: Table) -> Iterator[tuple[str, pa.Array]]:
    """Yield each column of paths with its root, except the members of archives, which were opened to list them."""
    for name, folder in table.roots.items():
        column = as_text(table.data.shards) if isinstance(table.data, ShardRows) else table.stored(name)
        column = (column.dictionary if pa.types.is_dictionary(column.type) else column).cast(TEXT)
        if not split_member(next(filter(None, (cell.as_py() for cell in column)), "")):
            yield folder, column
