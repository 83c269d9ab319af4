"""Describes the fields of an encoder's results, and converts between nested dicts and their flat stored names."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

FieldPath = tuple[str, ...]  # the keys that lead to a value in nested dicts
# How the encoder gave a field: one tensor for the batch, a tensor for each sample, a number or text, or only None.
Form = Literal["tensor", "list", "value", "none"]
Forms = Mapping[FieldPath, Form]


def flat_name(path: Sequence[str]) -> str:
    return ".".join(path)


def top_names(forms: Forms) -> list[str]:
    return list(dict.fromkeys(path[0] for path in forms))


def merged_forms(several: Iterable[Forms]) -> dict[FieldPath, Form]:
    """Combine the forms of several batches or shards. A field is "none" only if nothing else is known of it."""
    found: dict[FieldPath, Form] = {}
    for forms in several:
        found |= {path: form for path, form in forms.items() if found.get(path, "none") == "none"}
    parents = {path[:length] for path in found for length in range(1, len(path))}
    return {path: form for path, form in found.items() if path not in parents}


def encode_forms(forms: Forms) -> dict[str, Any]:
    """Return the metadata of a shard's index."""
    nested = {flat_name(path): path for path in forms if len(path) > 1}
    return {"fields": {flat_name(path): form for path, form in forms.items()}, "nested": nested}


def decode_forms(about: Mapping[str, Any]) -> dict[FieldPath, Form]:
    return {tuple(about.get("nested", {}).get(name, [name])): form for name, form in about["fields"].items()}


def nest(values: Mapping[FieldPath, Any]) -> dict[str, Any]:
    """Rebuild one sample's dicts. An inner dict that holds nothing but None is None itself."""
    found: dict[str, Any] = {}
    for name in dict.fromkeys(path[0] for path in values):
        inner = {path[1:]: value for path, value in values.items() if path[0] == name}
        is_empty = all(value is None for value in inner.values())
        found[name] = inner[()] if () in inner else None if is_empty else nest(inner)
    return found
