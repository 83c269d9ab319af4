"""Reads and sets a config's values by keys such as "a.b"."""

import copy
from collections.abc import Mapping
from typing import Any

from . import yaml_file


def with_dotted(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `config`, where the override "a.b" sets the key b inside a."""
    result = copy.deepcopy(dict(config))
    for key, value in overrides.items():
        *outer, last = key.split(".")
        inner = result
        for part in outer:
            if not isinstance(inner.get(part), dict):
                inner[part] = {}
            inner = inner[part]
        inner[last] = value
    return result


def value_at(content: Mapping[str, Any], dotted: str, resolved: bool = True) -> Any:
    """Return the value of a dotted key, or None if it is absent."""
    value: Any = content
    parts = dotted.split(".")
    for depth, part in enumerate(parts):
        if isinstance(value, str):  # a whole section may be an interpolation
            value = value_at(content, ".".join(parts[:depth]))
        value = value.get(part) if isinstance(value, Mapping) else None
    if value is None or not resolved:
        return value
    return yaml_file.resolve(content, {}, only=parts)
