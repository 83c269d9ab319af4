"""Finds files by glob pattern."""

import fnmatch
import os
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import lru_cache

from ..errors import RecipeError, SampleError
from ..messages import format_list
from ..storage import Storage, paths
from .names import is_glob
from .path_patterns import PathPatterns
from .spelling import any_case

OnSkipped = Callable[[Sequence[SampleError]], None]  # receives an error for each file that matches but is compressed
Parts = tuple[str, ...]  # a pattern, split at its slashes

_COMPRESSED = (".gz", ".zst", ".xz", ".bz2")
_SYSTEM_FOLDERS = {"@eaDir", "#recycle", "$RECYCLE.BIN", "System Volume Information", "lost+found", "__MACOSX"}

_CLUTTER = re.compile(  # what tools and file systems leave in a folder
    r"\.(_.*|git.*|hg|svn|dvc|cache|.*_cache|ipynb_checkpoints|snapshots?|zfs|trash.*|venv|nfs.*|ds_store|thumbnails)",
    re.IGNORECASE,
)


def is_clutter(name: str) -> bool:
    return _CLUTTER.fullmatch(name) is not None


def is_listed(folder: str) -> bool:
    """Return whether a wildcard matches a folder of this name."""
    return not folder.startswith(".") and folder not in _SYSTEM_FOLDERS


def find(
    storage: Storage,
    root: str,
    patterns: Sequence[str],
    recursive: bool = True,
    on_skipped: OnSkipped | None = None,
    ignored: Sequence[PathPatterns] = (),
    unique: bool = True,
    unmatched: dict[str, list[str]] | None = None,
) -> list[str]:
    """Return the sorted paths, relative to `root`, of the files that match one of `patterns` and are not `ignored`.

    A pattern without a slash matches the file's name, at any depth if `recursive`. One with a slash matches
    the whole relative path, where `**` matches any number of folders. Only a part that starts with a dot matches a name
    that does. Extensions match in any letter case. If `unique`, a folder that links lead to is listed once.

    A source of samples gives `unmatched`, which receives the names of the other files by folder. Then `unique` also
    leaves out links to another match. Links to one file elsewhere, as in the Hub's cache, all stay.
    """
    start = [("**",) * (recursive and "/" not in pattern) + _parts(pattern) for pattern in patterns]
    remaining = {"": _with_empty_matches(start)}  # by folder, the ends of the patterns that are left to match there
    found: list[str] = []
    compressed: list[str] = []
    links: list[str] = []
    seen: dict[str, list[Collection[str]]] = {}

    def enter(prefix: str, name: str) -> Hashable:
        ends = [x if x[0] == "**" else x[1:] for x in remaining[prefix] if len(x) > 1 and _enters(x[0], name)]
        if not ends or not all(rule.others(root, [prefix + name]) for rule in ignored):
            return None
        remaining[f"{prefix}{name}/"] = _with_empty_matches(ends)
        return remaining[f"{prefix}{name}/"] if unique else prefix + name

    for prefix, real, (names, _, linked) in storage.walk(root, enter):
        globs = sorted(parts[0] for parts in remaining[prefix] if len(parts) == 1)
        matches = dict.fromkeys(filter(_matcher(*map(any_case, globs)), names))
        earlier = seen.setdefault(real, []) if unique else []
        found += [prefix + x for x in matches if not earlier or not any(x in other for other in earlier)]
        earlier.append(matches)
        links += [prefix + name for name in linked if name in matches]
        others = [name for name in names if name not in matches] if len(matches) < len(names) else []
        if unmatched is not None:
            unmatched[paths.join(root, prefix)] = others
        if on_skipped is not None:
            match = _matcher(*(any_case(glob) for glob in globs if any_case(glob) != glob))
            packed = (name for name in others if name.lower().endswith(_COMPRESSED))
            compressed += [prefix + x for x in packed if match(plain := x.rpartition(".")[0]) and plain not in matches]
    if unique and links and unmatched is not None:
        targets = {link: os.path.split(os.path.realpath(paths.join(root, link))) for link in links}
        aliases = {x for x, (folder, name) in targets.items() if any(name in y for y in seen.get(folder, ()))}
        aliases = {x for x in aliases if os.path.exists(paths.join(root, x))}  # a link to itself is a bad sample
        found = [name for name in found if name not in aliases]
    for rule in ignored:
        found, compressed = rule.others(root, found), rule.others(root, compressed)
    if on_skipped is not None and compressed:
        cause = (
            "this file matches the pattern but is compressed. Unpack it, or add a `pattern` for it. To skip it, "
            "list it in a recipe's `ignore`, or write the extension's dot in brackets, as in '*[.]tar'."
        )
        files = [paths.redact(paths.join(root, name)) for name in sorted(compressed)]
        on_skipped([SampleError(cause, file=file, kind="passed_over") for file in files])
    return sorted(found)


@lru_cache(maxsize=256)
def _matcher(*patterns: str) -> Callable[[str], object]:
    options = [r"(?!\.)" * (not pattern.startswith(".")) + fnmatch.translate(pattern) for pattern in patterns]
    return re.compile("|".join(options) or "(?!)").match


def _parts(pattern: str) -> Parts:
    parts = tuple(part for part in pattern.split("/") if part != ".") or (pattern,)
    return (*parts, "*") if parts[-1] == "**" else parts


def _with_empty_matches(patterns: Iterable[Parts]) -> frozenset[Parts]:
    """Add what is left of each pattern if the `**` at its start matches no folder."""
    return frozenset(x[n:] for x in patterns for n in range(len(x)) if set(x[:n]) <= {"**"})


def _enters(part: str, folder: str) -> bool:
    return bool(_matcher(part)(folder)) and (folder not in _SYSTEM_FOLDERS or not is_glob(part))


def require_found(found: list[str], storage: Storage, root: str, patterns: Sequence[str]) -> list[str]:
    """Return the result of `find`, or if it is empty raise an error that lists what the folder holds."""
    if found:
        return found
    shown = paths.redact(root)
    if not storage.is_folder(root):
        raise RecipeError(f"{shown}: there is no such folder. Correct the path.")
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
    patterns = ["/".join(parts[first:])]
    return root, require_found(find(storage, root, patterns, False, _raise_first), storage, root, patterns)


def _raise_first(errors: Sequence[SampleError]) -> None:
    raise errors[0]
