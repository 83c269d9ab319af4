"""Finds fields, and keys in a file's content, by name, dotted path or glob."""

import fnmatch
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from ..errors import SampleError
from ..messages import suggest
from ..tensors.ref import Ref
from .arguments import as_list

Keys = str | Sequence[str] | Mapping[str, str] | None


def is_glob(name: str) -> bool:
    return "*" in name or "?" in name or "[" in name


def matching(pattern: str, names: Iterable[str]) -> tuple[str, ...]:
    """Return `pattern` itself if it is among `names`, or else its matches, with numbers in numeric order."""
    return _matching(pattern, tuple(names))


@lru_cache(maxsize=1024)
def _matching(pattern: str, names: tuple[str, ...]) -> tuple[str, ...]:
    if pattern in names:
        return (pattern,)
    if pattern == "*":
        return names
    found = [name for name in names if fnmatch.fnmatchcase(name, pattern)]
    return tuple(sorted(found, key=_natural_sort_key))


def _natural_sort_key(name: str) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]


def select_keys(content: Any, keys: Keys, file: str) -> dict[str, Any]:
    """Return the fields that `keys` selects from a file's content."""
    if isinstance(keys, Mapping):
        return {name: find_key(content, key, file) for name, key in keys.items()}
    paths = {name: path for key in as_list(keys) for name, path in _expand_key(content, key).items()}
    paths = paths or {key: key for key in as_list(keys)}  # so that the lookup raises if nothing matches
    return {name: find_key(content, path, file) for name, path in paths.items()}


def _expand_key(content: Any, key: str) -> dict[str, str]:
    """Return the dotted path of each field that `key` selects. "0.*" gives a field for each entry of item 0."""
    if not is_glob(key):
        return {key: key}
    head, dot, tail = key.rpartition(".")
    if dot and not is_glob(head) and not matching(key, _keys(content)):
        with suppress(SampleError):
            return {name: f"{head}.{name}" for name in matching(tail, _keys(find_key(content, head, "")))}
    return {name: name for name in matching(key, _keys(content))}


def find_key(content: Any, key: str, file: str) -> Any:
    """Return the item at a dotted path. A key that contains dots wins, and a glob must match exactly one key."""
    value, rest = content, key
    while True:
        names = _keys(value)
        found = matching(rest, names) if rest in names or is_glob(rest) else ()
        if len(found) == 1:
            return value[names[found[0]]]
        head = max((name for name in names if rest.startswith(f"{name}.")), key=len, default=None)
        if head is None or found:
            if found:
                detail = f"It matches {', '.join(found)}; give one."
            elif names:
                detail = suggest(rest, names)
            else:
                kind = "tensor" if isinstance(value, Ref) else type(value).__name__
                advice = " Leave out keys to get it." if value is content else ""
                detail = f"It holds a {kind} there, which has no keys.{advice}"
            raise SampleError(f"it has no key {key!r}. {detail}", file=file, kind="missing_key")
        value, rest = value[names[head]], rest[len(head) + 1 :]


def _keys(value: Any) -> dict[str, Any]:
    if isinstance(value, list | tuple):
        return {str(index): index for index in range(len(value))}
    return {str(key): key for key in value} if isinstance(value, Mapping) else {}
