"""Matches paths against the patterns of a recipe's `ignore`."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .spelling import any_case
from .table import TEXT, Mask

_TOKEN = re.compile(r"\*\*/|\*+|\[!?\]?[^\]]*\]|.", re.DOTALL)
_WILDCARDS = {"**/": "(?:.*/)?", "*": ".*", "**": ".*", "?": "."}


class PathPatterns(NamedTuple):
    """Names or globs of files and folders below `root`. A `*` also matches slashes, and a folder covers its files."""

    root: str
    patterns: Sequence[str] = ()

    def matches(self, folder: str, names: pa.Array) -> Mask:
        """Return which of `names`, which are relative to `folder` or absolute, match a pattern."""
        if not self.patterns:
            return np.zeros(len(names), bool)
        prefix = f"{self.root.rstrip('/')}/"
        spellings = (x.removeprefix(prefix).removeprefix("./").rstrip("/") for x in self.patterns)
        options = "|".join(f"{_literal(x)}|{''.join(map(_translated, _TOKEN.findall(any_case(x))))}" for x in spellings)
        found = pc.match_substring_regex(relative_to(self.root, folder, names), f"(?s)^(?:{options})(?:/|$)")
        return np.asarray(found.fill_null(False))

    def others(self, folder: str, names: list[str]) -> list[str]:
        """Return those of `names`, which are relative to `folder`, that match no pattern."""
        if not self.patterns:
            return names
        return [name for name, found in zip(names, self.matches(folder, as_text(names)), strict=True) if not found]


def as_text(names: Sequence[str]) -> pa.Array:
    """Return file names as a column, with escapes for bytes that are not UTF-8."""
    try:
        return pa.array(names, TEXT)
    except UnicodeEncodeError:
        return pa.array([name.encode(errors="backslashreplace") for name in names], TEXT)


def relative_to(root: str, folder: str, names: pa.Array) -> pa.Array:
    """Return `names`, which are relative to `folder` or absolute, relative to `root`, or null if they are outside."""
    prefix, inner = as_text([f"{root.rstrip('/')}/", f"{folder.rstrip('/')}/"]).to_pylist()
    is_absolute = pc.or_(pc.starts_with(names, "/"), pc.match_substring(names, "://"))
    if inner.startswith(prefix) and not is_absolute.true_count:
        return names if inner == prefix else _prefixed(inner.removeprefix(prefix), names)
    full = pc.if_else(is_absolute, names, _prefixed(inner if folder else "", names))
    return pc.if_else(pc.starts_with(full, prefix), pc.utf8_slice_codeunits(full, len(prefix)), None)


def _prefixed(prefix: str, names: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(pa.scalar(prefix, TEXT), names, pa.scalar("", TEXT))


def _literal(text: str) -> str:
    return "".join(x if x.isalnum() else f"\\x{{{ord(x):x}}}" for x in text)


def _translated(token: str) -> str:
    """Return one wildcard, set or character of a glob in the syntax of RE2, which cannot parse that of `fnmatch`."""
    if (members := re.fullmatch(r"\[(!?)(.+)\]", token)) is None:
        return _WILDCARDS.get(token) or _literal(token)
    ranges = [sorted(part.split("-")) if len(part) > 1 else [part] for part in re.findall(r"[^-]-[^-]|.", members[2])]
    return f"[{'^' * bool(members[1])}{''.join('-'.join(map(_literal, ends)) for ends in ranges)}]"
