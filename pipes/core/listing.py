"""Finding files by pattern."""

import fnmatch
import re
from collections.abc import Callable, Sequence
from functools import lru_cache

from ..errors import RecipeError, SampleError, warn
from ..messages import some
from ..storage import Storage, paths
from .names import is_glob

Passed = Callable[[Sequence[SampleError]], None]  # takes what looks like data and is left out

_CLUTTER = re.compile(  # what tools and file systems leave in a folder
    r"\.(_.*|git.*|hg|svn|dvc|cache|.*_cache|ipynb_checkpoints|snapshots?|zfs|trash.*|venv|nfs.*|ds_store|thumbnails)",
    re.IGNORECASE,
)


def is_clutter(name: str) -> bool:
    return _CLUTTER.fullmatch(name) is not None


def warn_of(passed: Sequence[SampleError]) -> None:
    if passed:
        listing = some([f"{error.file}: {error.cause}" for error in passed], 5, "\n  ")
        warn(f"Some of what looks like data is left out:\n  {listing}")


def find(
    storage: Storage, root: str, patterns: Sequence[str], recursive: bool = True, passed: Passed | None = warn_of
) -> list[str]:
    """Sorted paths, relative to `root`, of the files that match one of `patterns`.

    A pattern without a slash is for the file's name: at any depth if `recursive`. One with a slash is for
    the whole relative path, where `**` stands for any folders. Only a part that starts with a dot matches a name
    that does.
    """
    split = [(["**"] if recursive and "/" not in pattern else []) + _parts(pattern) for pattern in patterns]
    deepest = None if any("**" in parts for parts in split) else max(map(len, split), default=1) - 1
    named = {part for parts in split for part in parts[:-1] if part.startswith(".")}
    found: list[str] = []
    left: dict[str, str] = {}  # why, by a file or by the hidden folder that it is in

    def enter(prefix: str, name: str) -> bool:
        if not name.startswith(".") or any(fnmatch.fnmatchcase(name, part) for part in named):
            return bool(named) or _why(prefix, name)[0] not in left  # one find in a hidden folder says enough
        return passed is not None and not is_clutter(name)

    for prefix, names in storage.walk(root, deepest, enter):
        folders = prefix.split("/")[:-1]
        match = _matcher(False, *(parts[-1] for parts in split if _folders_match(parts[:-1], folders)))
        own = list(filter(match, names))
        found += [prefix + name for name in own]
        if passed is not None and len(own) < len(names):
            alike = _matcher(True, *(parts[-1] for parts in split if _folders_match(parts[:-1], folders, True)))
            left |= dict(
                _why(prefix, name) for name in filter(alike, set(names).difference(own)) if not is_clutter(name)
            )
    if passed is not None:
        passed(
            [
                SampleError(why, file=paths.redact(paths.join(root, x)), kind="passed_over")
                for x, why in sorted(left.items())
            ]
        )
    found.sort()
    return found


@lru_cache(maxsize=256)
def _matcher(loosely: bool, *patterns: str) -> Callable[[str], object]:
    """`loosely`: also hidden, in another letter case, or compressed."""
    if loosely:
        patterns = tuple(pattern + packed for pattern in patterns for packed in ("", ".gz", ".zst", ".xz", ".bz2"))
    options = [r"(?!\.)" * (not loosely and not own.startswith(".")) + fnmatch.translate(own) for own in patterns]
    return re.compile("|".join(options) or "(?!)", re.IGNORECASE * loosely).match


def _why(prefix: str, name: str) -> tuple[str, str]:
    if hidden := re.match(r"(.*?/)??\.[^/]*/", prefix):
        return hidden[0], "this folder is hidden. Name it in the pattern, or give it as the root."
    if name.startswith("."):
        return prefix + name, "this file is hidden. Rename it, or add a pattern that starts with a dot."
    return prefix + name, "it matches but for its letter case or a compression's ending. Add a pattern for it."


def _parts(pattern: str) -> list[str]:
    parts = [part for part in pattern.split("/") if part != "."] or [pattern]
    return [*parts, "*"] if parts[-1] == "**" else parts


def _folders_match(patterns: Sequence[str], folders: Sequence[str], loosely: bool = False) -> bool:
    if patterns and patterns[0] == "**" and _folders_match(patterns[1:], folders, loosely):
        return True
    if not patterns or not folders:
        return not patterns and not folders
    rest = patterns if patterns[0] == "**" else patterns[1:]
    return bool(_matcher(loosely, patterns[0])(folders[0])) and _folders_match(rest, folders[1:], loosely)


def find_some(
    storage: Storage, root: str, patterns: Sequence[str], recursive: bool = True, passed: Passed = warn_of
) -> list[str]:
    """`find`, where finding nothing is an error that says what is there instead."""
    if found := find(storage, root, patterns, recursive, passed):
        return found
    shown = paths.redact(root)
    if not storage.is_folder(root):
        raise RecipeError(f"{shown}: there is no such folder. Correct the path.")
    files, folders = storage.list_folder(root)
    there = some(sorted(files + [f"{name}/" for name in folders]), 8)
    raise RecipeError(
        f"{shown}: no file matches {' or '.join(patterns)}; "
        f"the folder {f'holds {there}' if there else 'is empty'}. Correct the path or the pattern."
    )


def expand(storage: Storage, path: str) -> tuple[str, list[str]]:
    """A file, or a glob of files, as a root and the names below it."""
    if not is_glob(path) or storage.is_file(path):
        return paths.parent(path), [paths.basename(path)]
    parts = path.split("/")
    first = next(
        place
        for place, part in enumerate(parts)
        if place == len(parts) - 1 or (is_glob(part) and not storage.is_folder("/".join(parts[: place + 1])))
    )
    root = "/".join(parts[:first]) or "/"
    return root, find_some(storage, root, ["/".join(parts[first:])], recursive=False)
