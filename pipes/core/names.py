"""Fields and keys by name or by glob."""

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
    """`pattern` itself if it is among `names`, else its matches, with numbers in numeric order."""
    return _matching(pattern, tuple(names))


@lru_cache(maxsize=1024)
def _matching(pattern: str, names: tuple[str, ...]) -> tuple[str, ...]:
    if pattern in names:
        return (pattern,)
    if pattern == "*":
        return names
    found = [name for name in names if fnmatch.fnmatchcase(name, pattern)]
    return tuple(sorted(found, key=_natural))


def _natural(name: str) -> list[str | int]:
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]+)", name))]


def select_keys(content: Any, keys: Keys, file: str) -> dict[str, Any]:
    """The fields that `keys` makes of a file's content."""
    if isinstance(keys, Mapping):
        return {name: look_up(content, key, file) for name, key in keys.items()}
    places = {name: place for key in as_list(keys) for name, place in _places(content, key).items()}
    places = places or {key: key for key in as_list(keys)}  # some key must match
    return {name: look_up(content, place, file) for name, place in places.items()}


def _places(content: Any, key: str) -> dict[str, str]:
    """The fields that one key makes, each with its dotted path. "0.*" makes a field of each entry of item 0."""
    if not is_glob(key):
        return {key: key}
    head, dot, tail = key.rpartition(".")
    if dot and not is_glob(head) and not matching(key, _keys(content)):
        with suppress(SampleError):
            return {name: f"{head}.{name}" for name in matching(tail, _keys(look_up(content, head, "")))}
    return {name: name for name in matching(key, _keys(content))}


def look_up(content: Any, key: str, file: str) -> Any:
    """The item at a dotted path. A key that has dots itself wins, and a glob must match exactly one."""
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
                detail = f"In its place is a {kind}, with no keys.{' Leave out keys to get it.' * (value is content)}"
            raise SampleError(f"it has no key {key!r}. {detail}", file=file, kind="missing_key")
        value, rest = value[names[head]], rest[len(head) + 1 :]


def _keys(value: Any) -> dict[str, Any]:
    keys = value if isinstance(value, Mapping) else range(len(value)) if isinstance(value, list | tuple) else ()
    return {str(key): key for key in keys}
