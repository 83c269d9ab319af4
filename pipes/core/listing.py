"""Finding files by pattern."""

import fnmatch
import re
from collections.abc import Sequence

from ..errors import RecipeError
from ..messages import some
from ..storage import Storage, paths
from .names import is_glob


def find(storage: Storage, root: str, patterns: Sequence[str], recursive: bool = True) -> list[str]:
    """Sorted paths, relative to `root`, of the files that are not hidden and match one of `patterns`.

    A pattern without a slash is for the file's name: at any depth if `recursive`. One with a slash is for
    the whole relative path, where `**` stands for any folders.
    """
    split = [(["**"] if recursive and "/" not in pattern else []) + _parts(pattern) for pattern in patterns]
    deepest = None if any("**" in parts for parts in split) else max(map(len, split), default=1) - 1
    found: list[str] = []
    for prefix, names in storage.walk(root, deepest):
        folders = prefix.split("/")[:-1]
        if fitting := [parts[-1] for parts in split if _folders_match(parts[:-1], folders)]:
            match = re.compile(f"(?!\\.)(?:{'|'.join(map(fnmatch.translate, fitting))})").match
            found += [prefix + name for name in filter(match, names)]
    found.sort()
    return found


def _parts(pattern: str) -> list[str]:
    parts = [part for part in pattern.split("/") if part != "."] or [pattern]
    return [*parts, "*"] if parts[-1] == "**" else parts


def _folders_match(patterns: Sequence[str], folders: Sequence[str]) -> bool:
    if patterns and patterns[0] == "**":
        return any(_folders_match(patterns[1:], folders[skip:]) for skip in range(len(folders) + 1))
    if not patterns or not folders:
        return not patterns and not folders
    return fnmatch.fnmatchcase(folders[0], patterns[0]) and _folders_match(patterns[1:], folders[1:])


def find_some(storage: Storage, root: str, patterns: Sequence[str], recursive: bool = True) -> list[str]:
    """`find`, where finding nothing is an error that says what is there instead."""
    if found := find(storage, root, patterns, recursive):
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
