"""Fields and keys by name or by glob."""

import fnmatch
import re
from collections.abc import Iterable
from functools import lru_cache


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
