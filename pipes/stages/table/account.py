"""The `account_for` stage makes sure that a pipe skips no data file by mistake."""

import glob
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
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
from ...errors import RecipeError, SampleError
from ...formats.registry import FORMATS
from ...messages import format_count, format_list
from ...storage import Storage, paths
from ...storage.file import split_member

# The extensions of data files are these and those of the registered formats.
_RAW = "jfif jxl exr dng psd ogv 3gp mts m2ts mxf csv tsv jsonl ndjson"
_RAW_FORMATS = "image", "video", "audio", "text", "json", "number"
_TENSORS_AND_SHARDS = "tar tgz zip mds h5 hdf5 tfrecord tfrecords mdb meta"
_NOTE = (
    r"(?i)(^|/)(read_?me|licen[cs]e|copying|notice|notes|changelog|citation|authors|requirements|terms|dataset_infos?"
    r"|(md5|sha\d*|check)sums?)([-_. ][^/]*)?\.(txt|text|json)$"
)
_PACKED = re.compile(r"\.(gz|zstd?|xz|bz2|br|snappy)$")
_PATTERNS_SHOWN = 8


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

    Data files are images, clips, sounds, tensors, shards, captions and metadata, but no READMEs, licences or hidden
    files. A file is used if a column has its path, or if it was read to build the table, as a manifest is. So this
    stage goes after the last `pair` or `join`, and before any that leaves out samples.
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
        names = _listed(table, context.storage, excused)
        known = pa.chunked_array([relative_to(root, folder, column) for folder, column in _path_columns(table)], TEXT)
        is_known = pc.is_in(names, value_set=known)
        others = names.filter(pc.invert(is_known))
        others = others.filter(pa.array(~excused.matches(root, others)))
        if unused := _unused(others.filter(is_data(others, self.raw)).to_pylist(), table, context.storage, root):
            self._reject(unused, pa.concat_arrays([names.filter(is_known), others]), table, context, root)
        is_ignored = np.zeros(len(table), bool)
        for name, folder in table.roots.items() if ignored.patterns else ():
            if isinstance(table.data, ShardRows):
                shards = ignored.matches(folder, as_text(table.data.shards))
                is_ignored |= np.repeat(shards, np.diff(table.data.edges))
            else:
                is_ignored |= ignored.matches(folder, table.text(name))
        self.require(not len(table) or not is_ignored.all(), "every sample needs a file that `ignore` matches")
        return table.mark_dropped(is_ignored)

    def _reject(self, unused: list[str], names: pa.Array, table: Table, context: TableContext, root: str) -> None:
        """Raise for the files that no check has reported, or report them to the check that is running."""
        reported = {error.file for error in context.bad_files.collected or ()}
        for line in context.exclusions.lines:
            reported |= {line.get("file"), paths.redact(paths.join(table.origin, line["key"] or ""))}
        files = {name: file for name in unused if (file := paths.redact(paths.join(root, name))) not in reported}
        if context.bad_files.is_collecting:
            cause = "no sample uses this file. Move it away, or list it in `ignore`."
            context.reject([SampleError(cause, file=file, kind="passed_over") for file in files.values()])
        elif files:
            raise UnusedFilesError(root, list(files), covering_patterns(list(files), names))


class UnusedFilesError(RecipeError):
    """Data files that a pipe would skip. `patterns` is the `ignore` that settles it."""

    patterns: Sequence[str] = ()

    def __init__(self, root: str, names: Sequence[str] = (), patterns: Sequence[str] = ()) -> None:
        shown = format_list(list(map(repr, patterns)), _PATTERNS_SHOWN)
        message = (
            f"{paths.redact(root)} holds {format_count(len(names), 'data file')} that no sample uses: "
            f"{format_list(names, 8)}. If they belong to the dataset, correct the params or their names. "
            f"To leave them out, add them to `ignore`, as in ignore=[{shown}]."
        )
        super().__init__(message if names else root)  # an unpickled error gets only its message
        self.patterns = patterns


def _listed(table: Table, storage: Storage, excused: PathPatterns) -> pa.Array:
    """Return the files below the root of `excused`, without the folders that it matches and unused hidden ones."""
    root, folders = excused.root, [f"{folder}/" for folder in table.roots.values()]

    def enter(prefix: str, name: str) -> bool:
        is_shown = is_listed(name) or any(x.startswith(paths.join(root, f"{prefix}{name}/")) for x in folders)
        return is_shown and bool(excused.others(root, [prefix + name]))

    return as_text([prefix + name for prefix, _, x in storage.walk(root, enter, strict=False) for name in x.files])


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
    return sorted(x for x in unused if not {resolved(paths.join(root, y)) for y in (x, _PACKED.sub("", x))} & used)


def is_data(names: pa.Array, raw: bool = True) -> pa.Array:
    """Return which paths are those of data files, which may be compressed."""
    endings = {name: {x.lstrip(".") for x in format.endings} for name, format in FORMATS.items()}
    of_raw = set(_RAW.split()).union(*(endings[name] for name in _RAW_FORMATS))
    every = of_raw.union(_TENSORS_AND_SHARDS.split(), *endings.values()) - {"gz"}
    data = "|".join(map(re.escape, sorted(every if raw else every - of_raw)))
    matches = pc.match_substring_regex(names, rf"(?i)(^|/)[^./][^/]*\.({data})($|{_PACKED.pattern})")
    return pc.and_not(matches, pc.match_substring_regex(names, _NOTE))


def covering_patterns(unused: Sequence[str], names: pa.Array) -> list[str]:
    """Return a few patterns for `ignore` that match all of `unused`, and no other data file among `names`."""

    def patterns(name: str) -> Iterator[str]:
        """Yield the patterns for a file, from the widest to the narrowest."""
        *folders, base = glob.escape(name).split("/")
        extensions = [f".{base.split('.', n)[-1]}" for n in range(base.count("."), 0, -1)]
        prefixes = ["".join(f"{x}/" for x in folders[:depth]) for depth in range(len(folders) + 1)]
        yield from (prefix[:-1] for prefix in prefixes[1:])
        yield from (f"{prefix}*{x.lower()}" for prefix in prefixes for x in extensions if len(unused) > 1)

    others = names.filter(pc.and_not(is_data(names), pc.is_in(names, value_set=as_text(unused))))
    kinds = pc.unique(pc.replace_substring_regex(others, r"[^/.]+(\.[^/]*)$", r"x\1"))  # without the stems
    taken = {pattern for name in kinds.to_pylist() for pattern in patterns(name)}
    return list(dict.fromkeys(next((x for x in patterns(name) if x not in taken), name) for name in unused))


def _path_columns(table: Table) -> Iterator[tuple[str, pa.Array]]:
    """Yield each column of paths with its root, except the members of archives, which were opened to list them."""
    for name, folder in table.roots.items():
        column = as_text(table.data.shards) if isinstance(table.data, ShardRows) else table.stored(name)
        column = (column.dictionary if pa.types.is_dictionary(column.type) else column).cast(TEXT)
        if not split_member(next(filter(None, (cell.as_py() for cell in column)), "")):
            yield folder, column
