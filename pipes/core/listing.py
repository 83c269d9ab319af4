"""Finds files by glob pattern."""

import fnmatch
import re
from collections.abc import Callable, Sequence
from functools import lru_cache

from ..errors import RecipeError, SampleError
from ..messages import format_list
from ..storage import Storage, paths
from .names import is_glob
from .spelling import any_case

OnSkipped = Callable[[Sequence[SampleError]], None]  # receives an error for each file that matches but is compressed

_COMPRESSED = (".gz", ".zst", ".xz", ".bz2")

_CLUTTER = re.compile(  # what tools and file systems leave in a folder
    r"\.(_.*|git.*|hg|svn|dvc|cache|.*_cache|ipynb_checkpoints|snapshots?|zfs|trash.*|venv|nfs.*|ds_store|thumbnails)",
    re.IGNORECASE,
)


def is_clutter(name: str) -> bool:
    return _CLUTTER.fullmatch(name) is not None


def find(
    storage: Storage, root: str, patterns: Sequence[str], recursive: bool = True, on_skipped: OnSkipped | None = None
) -> list[str]:
    """Return the sorted paths, relative to `root`, of the files that match one of `patterns`.

    A pattern without a slash matches the file's name, at any depth if `recursive`. One with a slash matches
    the whole relative path, where `**` matches any number of folders. Only a part that starts with a dot matches a name
    that does. Extensions match in any letter case.
    """
    split = [(["**"] if recursive and "/" not in pattern else []) + _parts(pattern) for pattern in patterns]
    deepest = None if any("**" in parts for parts in split) else max(map(len, split), default=1) - 1
    hidden = {part for parts in split for part in parts[:-1] if part.startswith(".")}
    found: list[str] = []
    compressed: list[str] = []

    def enter(prefix: str, name: str) -> bool:
        return not name.startswith(".") or any(fnmatch.fnmatchcase(name, part) for part in hidden)

    for prefix, names in storage.walk(root, deepest, enter):
        folders = prefix.split("/")[:-1]
        globs = [parts[-1] for parts in split if _folders_match(parts[:-1], folders)]
        matches = dict.fromkeys(filter(_matcher(*map(any_case, globs)), names))
        found += [prefix + name for name in matches]
        if on_skipped is not None and len(matches) < len(names):
            match = _matcher(*(any_case(glob) for glob in globs if any_case(glob) != glob))
            packed = (name for name in names if name.lower().endswith(_COMPRESSED) and name not in matches)
            compressed += [prefix + x for x in packed if match(plain := x.rpartition(".")[0]) and plain not in matches]
    if on_skipped is not None and compressed:
        cause = (
            "this file matches the pattern but is compressed. Unpack it, or add a `pattern` for it. To skip it, "
            "write the extension's dot in brackets, as in '*[.]tar', or `exclude` the report of a check."
        )
        files = [paths.redact(paths.join(root, name)) for name in sorted(compressed)]
        on_skipped([SampleError(cause, file=file, kind="passed_over") for file in files])
    return sorted(found)


@lru_cache(maxsize=256)
def _matcher(*patterns: str) -> Callable[[str], object]:
    options = [r"(?!\.)" * (not pattern.startswith(".")) + fnmatch.translate(pattern) for pattern in patterns]
    return re.compile("|".join(options) or "(?!)").match


def _parts(pattern: str) -> list[str]:
    parts = [part for part in pattern.split("/") if part != "."] or [pattern]
    return [*parts, "*"] if parts[-1] == "**" else parts


def _folders_match(patterns: Sequence[str], folders: Sequence[str]) -> bool:
    if patterns and patterns[0] == "**" and _folders_match(patterns[1:], folders):
        return True
    if not patterns or not folders:
        return not patterns and not folders
    rest = patterns if patterns[0] == "**" else patterns[1:]
    return bool(_matcher(patterns[0])(folders[0])) and _folders_match(rest, folders[1:])


def find_some(
    storage: Storage, root: str, patterns: Sequence[str], recursive: bool = True, on_skipped: OnSkipped | None = None
) -> list[str]:
    """Call `find`, and if nothing matches raise an error that lists what the folder holds."""
    if found := find(storage, root, patterns, recursive, on_skipped):
        return found
    shown = paths.redact(root)
    if not storage.is_folder(root):
        raise RecipeError(f"{shown}: contents is no such folder. Correct the path.")
    files, folders = storage.list_folder(root)
    contents = format_list(sorted(files + [f"{name}/" for name in folders]), 8)
    raise RecipeError(
        f"{shown}: no file matches {' or '.join(patterns)}; "
        f"the folder {f'holds {contents}' if contents else 'is empty'}. Correct the path or the pattern."
    )


def expand(storage: Storage, path: str) -> tuple[str, list[str]]:
    """Resolve a path or glob to a root folder and the relative names of its files."""
    if not is_glob(path) or storage.is_file(path):
        return paths.parent(path), [paths.basename(path)]
    parts = path.split("/")
    first = next(
        index
        for index, part in enumerate(parts)
        if index == len(parts) - 1 or (is_glob(part) and not storage.is_folder("/".join(parts[: index + 1])))
    )
    root = "/".join(parts[:first]) or "/"
    return root, find_some(storage, root, ["/".join(parts[first:])], recursive=False, on_skipped=_raise_first)


def _raise_first(errors: Sequence[SampleError]) -> None:
    raise errors[0]
