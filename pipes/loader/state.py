"""The saved state. docs/stored.md describes the format."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import StateError, warn
from ..order.hashing import key_of
from ..order.order import Order
from ..order.schedule import Cursor
from ..plan.plan import Plan

KEY = "latentpipes"  # the only one, because torch.distributed.checkpoint drops keys that a fresh state lacks
VERSION = 3
MAX_TEXT = 1 << 24

_MEANINGS = {
    "keys": "the samples have other keys (files or rows were renamed or replaced)",
    "buckets": "the samples are in other buckets or sources",
    "weights": "the mix has other weights",
    "contents": "shards were written again, so their rows are other samples",
    "splits": "the data is split in another way",
    "records": "a manifest without `key` has other records, or the same in another order",
    "packs": "the samples are packed otherwise",
    "names": "the sources have other names",
    "segment": "the epoch has another rest since the data changed",
}
_ALWAYS = {"seed", "samples", "keys", "shuffle", "window", "fixed_epoch", "buckets", "weights"}


class StateMismatch(StateError):
    """The state is whole, and cannot go on within its epoch. The message's first sentence says why."""


class SplitChanged(StateMismatch):
    """Going on would train on the run's validation samples, so `on_change` does not apply."""


@dataclass(frozen=True)
class State:
    cursor: Cursor
    batch: str | None  # digest of the global batch sizes; None until a step is taken
    since: tuple[int, int] = (0, 0)  # the epoch and step from which those sizes, and the data, hold
    before: int | None = 0  # the steps of earlier epochs; None if a state of format 1 did not say


@dataclass(frozen=True)
class SavedState:
    state: State
    data: Mapping[str, Any]  # the fingerprint
    rules: int
    segment: str | None  # its file in the ledger
    left: int | None  # the samples that the epoch has still to give

    def moved(self, cursor: Cursor) -> State:
        """For other data, where the run goes on at `cursor`."""
        before = self.state.before
        before = None if before is None else before + self.state.cursor.step - cursor.step
        return State(cursor, None, (cursor.epoch, cursor.step), before)


def encode(state: State, plan: Plan, segment: str | None, size: int) -> dict[str, Any]:
    """`size` is the number of samples in the epoch, or in its `segment`."""
    cursor = state.cursor
    content: dict[str, Any] = {"version": VERSION, "rules": plan.rules, "epoch": cursor.epoch, "step": cursor.step}
    content |= {"before": state.before, "done": cursor.done, "packs": cursor.packs, "size": size}
    content |= {"changes": cursor.segment, "segment": segment}
    content |= {"batch": state.batch, "since": state.since, "data": plan.fingerprint}
    return {KEY: json.dumps(content | {"check": _checksum(content)}, separators=(",", ":"))}


def parse(saved: Mapping[str, Any]) -> SavedState:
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
        done, packs = (tuple(map(_count, content[name])) for name in ("done", "packs"))
        cursor = Cursor(_count(content["epoch"]), _count(content["step"]), done, _count(content["changes"]), packs)
        epoch, step = map(_count, content["since"])
        if missing := _ALWAYS - content["data"].keys():
            raise KeyError(min(missing))
        _count(content["data"]["samples"])
        state = State(cursor, content["batch"], (epoch, step), content["before"])
        left = content["size"] and content["size"] - sum(done)
        return SavedState(state, content["data"], content["rules"], content["segment"], left)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise StateError(f"the state is damaged ({error!r:.100}). Use an earlier checkpoint.") from None


def check_fits(cursor: Cursor, order: Order) -> None:
    totals = [bucket.total for bucket in order.buckets]
    if len(cursor.done) != len(totals) or any(a > b for a, b in zip(cursor.done, totals, strict=True)):
        raise StateError("the state is damaged: its cursor lies outside the data. Use an earlier checkpoint.")


def next_epoch(saved: SavedState, plan: Plan, misfit: StateMismatch) -> tuple[State, int]:
    """For a state that does not fit: the start of its next epoch, and how many samples that passes over."""
    cursor, rest, is_known = saved.state.cursor, saved.left, True
    if rest is None:  # format 1 does not hold the size of a weighted epoch, so today's stands in for it
        is_known = plan.samples == plan.fingerprint["samples"]
        rest = max((saved.data["samples"] if is_known else plan.samples) - sum(cursor.done), 0)
    epoch, rest = (cursor.epoch + 1, rest) if cursor.step else (cursor.epoch, 0)
    effect = f"Epoch {epoch} starts on the data as it is now"
    if rest:
        effect += f", which passes over {'about ' * (not is_known)}{rest:,} samples of epoch {cursor.epoch}"
    warn(f"T{str(misfit).partition('. ')[0][1:]}. {effect}.")
    return saved.moved(Cursor(epoch, 0, (0,) * len(plan.sizes))), rest


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Between two fingerprints, in words. What follows from another difference is left out."""
    names = [name for name in new if name in old and old[name] != new[name]]
    names = [name for name in names if name != "contents" or None not in (old[name], new[name])]  # unknown ones match
    digests = [name for name in names if name in _MEANINGS]
    plain = [f"{name} was {old[name]} and is now {new[name]}" for name in names if name not in _MEANINGS]
    plain = [text.replace("samples was", "the number of samples was") for text in plain]
    return plain + [_MEANINGS[name] for name in digests[:1] if not {"samples", "window"} & set(names)]


def _checksum(content: Mapping[str, Any]) -> str:
    """Format 2 covers the fingerprint too, so that damage to it cannot pass for a change of the data."""
    first = [content[name] for name in ("epoch", "step", "done", "batch", "since")]
    return f"{(key_of(*first) if content['version'] == 1 else key_of(content)) >> 32:08x}"


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 1 << 62:
        raise ValueError(f"{value!r} is not a count")
    return value
