"""Formats the parts that many messages share."""

import difflib
import re
from collections.abc import Iterable, Sequence


def redact(text: str) -> str:
    """Return `text` with the user, password and query of every URL masked."""
    text = re.sub(r"(?<=://)[^/\s]*@", "***@", text)
    return re.sub(r"(https?://[^\n?]*)\?(?!\*\*\*)[^\s'\"]+", r"\1?***", text)  # a path may hold spaces and quotes


def format_list(items: Sequence[object], most: int = 20, separator: str = ", ") -> str:
    """Join the first `most` items, and say how many more there are."""
    text = separator.join(str(item) for item in items[:most])
    return text if len(items) <= most else f"{text}{separator}and {len(items) - most:,} more"


def suggest(name: object, valid: Iterable[object]) -> str:
    """Return a sentence that suggests the closest valid name, or else lists the choices."""
    names = [str(item) for item in valid]
    nearest = difflib.get_close_matches(str(name), names, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"There are: {format_list(names, 40) or 'none'}."


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
