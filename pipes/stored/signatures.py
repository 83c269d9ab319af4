"""Reads, writes and compares the signatures that a precomputed folder keeps of its encoder and functions."""

import json
from collections.abc import Mapping

from ..order.hashing import key_of
from ..output import write_atomically
from .precomputed import SIGNATURES, PrecomputedFolder

# A digest for each part, such as "encoder.scale". It is None for a part that a run itself changes, such as a counter.
Signature = Mapping[str, str | None]


def _name(version: str, subject: str) -> str:
    return f"{key_of(version, subject):016x}.json"


def read_signature(folder: PrecomputedFolder, version: str, subject: str) -> Signature | None:
    """Return the stored signature, or None if there is none. Raise ValueError if its file is damaged."""
    if _name(version, subject) not in folder.names(SIGNATURES):
        return None
    content = json.loads(folder.read(SIGNATURES, _name(version, subject)))
    if not isinstance(content, dict) or content.get("check") != key_of(content.get("parts")):
        raise ValueError("its checksum is wrong")
    return dict(content["parts"])


def write_signature(folder: PrecomputedFolder, version: str, subject: str, signature: Signature) -> None:
    parts = dict(sorted(signature.items()))
    text = json.dumps({"version": version, "subject": subject, "check": key_of(parts), "parts": parts}, indent=0)
    write_atomically(folder.storage, folder.path(SIGNATURES, _name(version, subject)), [text.encode()])


def changed_parts(old: Signature, new: Signature) -> list[str]:
    """Return the parts that both have, and that differ. A container's digest tells when it gains or loses an item."""
    state = {name for name, digest in old.items() if digest is None}
    inside = tuple(name + separator for name in state for separator in ".[")
    return [x for x in new if old.get(x, new[x]) != new[x] and x not in state and not x.startswith(inside)]
