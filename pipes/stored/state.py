"""Encodes, parses and compares a loader's saved state. docs/stored.md describes the format."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import StateError
from ..order.hashing import key_of
from ..order.schedule import Cursor

KEY = "latentpipes"  # the only key, because torch.distributed.checkpoint drops keys that a fresh state lacks
VERSION = 3
MAX_TEXT = 1 << 24

_MEANINGS = {
    "keys": "the samples have other keys (files or rows were renamed or replaced)",
    "buckets": "the samples are in other buckets or sources",
    "weights": "the mix has other weights",
    "contents": "shards were written again, so their rows are other samples",
    "splits": "the data is split in another way",
    "records": "a manifest without `key` has other records, or the same in another order",
    "packs": "the samples are packed differently",
    "names": "the sources have other names",
    "segment": "the rest of the epoch differs since the data changed",
    "origins": "sources with the same keys have changed places in the mix",
    "order": "the samples are in another order, as after adding weights or a schedule",
}
_ALWAYS = {"seed", "samples", "keys", "shuffle", "window", "fixed_epoch", "buckets", "weights"}


class StateMismatch(StateError):
    """The state is intact, but cannot resume within its epoch. The message's first sentence says why."""


class UnsafeChange(StateMismatch):
    """Resuming would train on validation samples, or on another encoder's results, so `on_change` does not apply."""


@dataclass(frozen=True)
class State:
    """A loader's position in its run. Its steps are optimizer steps."""

    cursor: Cursor
    batch: str | None  # digest of the global batch sizes; None until a step is taken
    since: tuple[int, int] = (0, 0)  # the epoch and step since which those sizes and the data are unchanged
    before: int | None = 0  # the steps of earlier epochs; None after loading format 1, which lacks them
    per_rank: bool | None = None  # what the run chose for a pipe that leaves it unset; None until a step is taken
    micro_batch: int = 0  # batches delivered of the step at the cursor; not saved, because their gradients are not


@dataclass(frozen=True)
class SavedState:
    """The contents of a `state_dict`."""

    state: State
    data: Mapping[str, Any]  # the fingerprint
    rules: int
    segment: str | None  # its file in the ledger
    size: int | None  # the samples of the epoch, or of its segment; None in format 1

    def moved(self, cursor: Cursor) -> State:
        """Return the state for resuming at `cursor` on changed data, at the same global step."""
        before = self.state.before
        before = None if before is None else before + self.state.cursor.step - cursor.step
        return State(cursor, None, (cursor.epoch, cursor.step), before, self.state.per_rank)

    def encode(self) -> dict[str, Any]:
        state, cursor = self.state, self.state.cursor
        content: dict[str, Any] = {"version": VERSION, "rules": self.rules, "epoch": cursor.epoch, "step": cursor.step}
        content |= {"before": state.before, "done": cursor.done, "packs": cursor.packs, "size": self.size}
        content |= {"changes": cursor.segment, "segment": self.segment}
        content |= {"batch": state.batch, "since": state.since, "per_rank": state.per_rank, "data": self.data}
        return {KEY: json.dumps(content | {"check": _checksum(content)}, separators=(",", ":"))}

    @property
    def records_splits(self) -> bool:
        """Whether the run's splits are known. States from release 0.2 and earlier do not record them."""
        return "splits" in self.data


def parse_state(saved: Mapping[str, Any]) -> SavedState:
    if not isinstance(saved, Mapping) or KEY not in saved:
        raise StateError(
            f"this is not a state of a latentpipes Loader, which has the key {KEY!r}. To take over a run from "
            "another loader, call loader.seek(step)."
        )
    try:
        if len(saved[KEY]) > MAX_TEXT:
            raise ValueError("it is too long")
        content = json.loads(saved[KEY])
        if not 1 <= (version := _count(content["version"])) <= VERSION:
            raise StateError(
                f"the state has version {version}, and this latentpipes reads versions 1 to {VERSION}. "
                "Upgrade latentpipes if the state is newer."
            )
        if content.pop("check") != _checksum(content):
            raise ValueError("its checksum is wrong")
        if version == 1:
            content |= {"rules": 1, "before": None, "packs": [], "size": None, "changes": 0, "segment": None}
            content["data"]["packs"] = None
        if version < 3:
            content["per_rank"] = False
        done, packs = (tuple(map(_count, content[name])) for name in ("done", "packs"))
        cursor = Cursor(_count(content["epoch"]), _count(content["step"]), done, _count(content["changes"]), packs)
        epoch, step = map(_count, content["since"])
        if missing := _ALWAYS - content["data"].keys():
            raise KeyError(min(missing))
        _count(content["data"]["samples"])
        state = State(cursor, content["batch"], (epoch, step), content["before"], content["per_rank"])
        size = content["size"] and _count(content["size"])
        return SavedState(state, content["data"], content["rules"], content["segment"], size)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise StateError(f"the state is damaged ({error!r:.100}). Use an earlier checkpoint.") from None


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Describe how two fingerprints differ, leaving out differences that follow from another one."""
    names = [name for name in new if name in old and old[name] != new[name] and name != "ungrouped"]
    names = [name for name in names if name != "encoders" or are_replaced(old[name], new[name])]
    names = [name for name in names if name != "contents" or None not in (old[name], new[name])]  # unknown ones match
    names = [name for name in names if name != "origins" or _are_swapped(old[name], new[name])]
    digests = [name for name in names if name in _MEANINGS]
    plain = [f"{name} was {old[name]} and is now {new[name]}" for name in names if name not in _MEANINGS]
    plain = [text.replace("samples was", "the number of samples was") for text in plain]
    plain = [text.replace("encoders was", "the encoders' version was") for text in plain]
    return plain + [_MEANINGS[name] for name in digests[:1] if not {"samples", "window"} & set(names)]


def are_replaced(old: Any, new: Any) -> bool:
    """Return whether some items have gone and others are new. Adding or removing a source does only one of these."""
    return bool(Counter(old) - Counter(new) and Counter(new) - Counter(old))


def _are_swapped(old: Sequence[str | None], new: Sequence[str | None]) -> bool:
    """Return whether a source is in another one's former place. An unknown origin means that the data has moved."""
    return any(now and now != before and now in old for before, now in zip(old, new, strict=False))


def _checksum(content: Mapping[str, Any]) -> str:
    """Compute the checksum. Since format 2 it covers the fingerprint, so damage is not mistaken for changed data."""
    first = [content[name] for name in ("epoch", "step", "done", "batch", "since")]
    return f"{(key_of(*first) if content['version'] == 1 else key_of(content)) >> 32:08x}"


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 1 << 62:
        raise ValueError(f"{value!r} is not a count")
    return value
