"""Tells data files from notes and litter by their names, and words the error for those that a pipe would skip."""

import glob
import re
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from ..core.path_patterns import as_text
from ..errors import RecipeError
from ..messages import format_count, format_list
from .registry import FORMATS

# The extensions of data files are these and those of the registered formats.
_RAW = "jfif jxl exr dng psd ogv 3gp mts m2ts mxf csv tsv jsonl ndjson tags cap captions wd14"
_RAW_FORMATS = "image", "video", "audio", "text", "json", "number"
_TENSORS_AND_SHARDS = "tar tgz zip mds h5 hdf5 tfrecord tfrecords mdb meta"
_NOTE = (
    r"(?i)(^|/)(read_?me|licen[cs]e|copying|notice|notes|changelog|citation|authors|requirements|terms|dataset_infos?"
    r"|(md5|sha\d*|check)sums?)([-_. ][^/]*)?\.(txt|text|json)$"
)
COMPRESSION = re.compile(r"\.(gz|zstd?|xz|bz2|br|snappy)$")


class UnusedFilesError(RecipeError):
    """A folder holds data files that a pipe would skip."""


def is_data(names: pa.Array, raw: bool = True) -> pa.Array:
    """Return which paths are those of data files, which may be compressed."""
    endings = {name: {x.lstrip(".") for x in format.endings} for name, format in FORMATS.items()}
    of_raw = set(_RAW.split()).union(*(endings[name] for name in _RAW_FORMATS))
    every = of_raw.union(_TENSORS_AND_SHARDS.split(), *endings.values()) - {"gz"}
    data = "|".join(map(re.escape, sorted(every if raw else every - of_raw)))
    matches = pc.match_substring_regex(names, rf"(?i)(^|/)[^./][^/]*\.({data})($|{COMPRESSION.pattern})")
    return pc.and_not(matches, pc.match_substring_regex(names, _NOTE))


def unused_files_error(root: str, unused: Sequence[str], names: pa.Array) -> UnusedFilesError:
    """Return the error for `unused`, with an `ignore` that matches no other data file among `names`."""
    patterns = format_list(list(map(repr, _covering_patterns(unused, names))), 8)
    return UnusedFilesError(
        f"{root} holds {format_count(len(unused), 'data file')} that no sample uses: {format_list(unused, 8)}. "
        "If they belong to the dataset, correct the params or their names. "
        f"To leave them out, add them to `ignore`, as in ignore=[{patterns}]."
    )


def _covering_patterns(unused: Sequence[str], names: pa.Array) -> list[str]:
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
