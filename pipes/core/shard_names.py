"""Reads what the names of shards say: which are leftovers, which are missing from a set, and their partitions."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from urllib.parse import unquote

import pyarrow as pa

from ..errors import SampleError
from ..messages import format_list
from ..storage import paths
from .context import TableContext
from .spelling import any_case
from .table import TEXT

_NUMBERED = re.compile(r"(|.*\D)(\d{1,6})([-_]of[-_])(\d{1,6})(?!\d)([^/]*)")
_HASH = re.compile(r"-[0-9a-f]{16}(?=\.)")  # older releases of `datasets` end each shard's name with its own
_INTEGER = re.compile(r"-?[0-9]{1,18}")
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


def is_leftover(name: str, patterns: Sequence[str] = ()) -> bool:
    """Tell whether Spark and pyarrow skip the relative path `name`, and no part of a pattern asks for it with a `_`."""
    asked = [part for pattern in patterns for part in pattern.split("/") if part.startswith("_")]
    skipped = [part for part in name.split("/") if part.startswith("_") and "=" not in part]
    return not all(any(fnmatch.fnmatchcase(part, any_case(glob)) for glob in asked) for part in skipped)


def partitions_of(name: str) -> dict[str, str | None]:
    """Return the columns that the `key=value` folders of a relative path give."""
    pairs = (folder.partition("=") for folder in name.split("/")[:-1])
    return {unquote(key): None if value == _NO_VALUE else unquote(value) for key, sign, value in pairs if key and sign}


def typed_partitions(names: Sequence[str]) -> list[dict[str, pa.Scalar]]:
    """Return `partitions_of` each path. A column whose values are all whole numbers has integers, as in pyarrow."""
    found = list(map(partitions_of, names))
    texts = {key for cells in found for key, x in cells.items() if x is not None and not _INTEGER.fullmatch(x)}
    return [
        {key: pa.scalar(value, TEXT).cast(TEXT if key in texts else pa.int64()) for key, value in cells.items()}
        for cells in found
    ]


def require_whole_sets(context: TableContext, root: str, names: Sequence[str], patterns: Sequence[str]) -> None:
    """Reject the shards that names such as `train-00002-of-00004` promise, and that `patterns` would have matched."""
    globs, errors = [any_case(pattern.rpartition("/")[2]) for pattern in patterns], []
    for present, absent in _gaps(names):
        wanted = [name for name in absent if any(fnmatch.fnmatchcase(paths.basename(name), glob) for glob in globs)]
        for ignored in context.ignored:
            wanted = ignored.others(root, wanted)
        cause = (
            f"{len(wanted):,} of the shards that belong with {present} are missing: {format_list(wanted, 3)}. "
            "Copy them, or give a `pattern` that matches only the others, or `exclude` the report of a check."
        )
        errors += [SampleError(cause, file=paths.redact(paths.join(root, x)), kind="passed_over") for x in wanted[:1]]
    context.reject_skipped(errors)


def _gaps(names: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield one name of each incomplete set, and the names that it lacks. A set is numbered from 0 or from 1."""
    families: dict[tuple[str, int], list[re.Match[str]]] = defaultdict(list)
    for match in filter(None, (_NUMBERED.fullmatch(name) for name in names if "of" in name)):
        families[re.sub(r"\d+", "", match[1] + _HASH.sub("", match[5])), int(match[4])].append(match)
    for (_, total), family in families.items():
        if len({int(match[2]) for match in family}) == len(family) >= total:
            continue  # one set, whose names or folders have other numbers too, such as a worker's
        sets: dict[tuple[str, str], dict[int, re.Match[str]]] = defaultdict(dict)
        for match in family:
            sets[match[1], _HASH.sub("", match[5])][int(match[2])] = match
        for found in sets.values():
            name, (before, digits, of, count, after) = found[min(found)][0], found[min(found)].groups()
            first = int(total in found and 0 not in found)
            absent = [number for number in range(first, first + total) if number not in found]
            yield name, [f"{before}{number:0{len(digits)}}{of}{count}{after}" for number in absent]
