"""The saved state. docs/resuming.md describes the format."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import StateError, warn
from ..order.hashing import key_of
from ..order.schedule import Cursor
from ..plan.plan import Plan

KEY = "latentpipes"  # the only one, because torch.distributed.checkpoint drops keys that a fresh state lacks
VERSION = 1
MAX_TEXT = 1 << 24

_MEANINGS = {
    "keys": "the samples have other keys (files or rows were renamed or replaced)",
    "buckets": "the samples are in other buckets or sources",
    "weights": "the mix has other weights",
    "records": "a manifest without `key` has other records, or the same in another order",
}
_ALWAYS = {"seed", "samples", "keys", "shuffle", "window", "fixed_epoch", "buckets", "weights"}


class Misfit(StateError):
    """The state is whole, and of other data."""


@dataclass(frozen=True)
class State:
    cursor: Cursor
    batch: str | None  # digest of the global batch sizes; None until a step is taken
    since: tuple[int, int] = (0, 0)  # the epoch and step from which those sizes hold


def encode(state: State, plan: Plan) -> dict[str, Any]:
    cursor = state.cursor
    content = {"version": VERSION, "epoch": cursor.epoch, "step": cursor.step, "done": cursor.done}
    content |= {"batch": state.batch, "since": state.since, "data": plan.fingerprint}
    return {KEY: json.dumps(content | {"check": _checksum(content)}, separators=(",", ":"))}


def decode(saved: Mapping[str, Any], plan: Plan) -> tuple[State, Plan]:
    """The state, and the plan that it counts in: `plan`, or what an earlier release made of the same pipe."""
    state, data = _parse(saved)
    if changes := differences(data, plan.fingerprint):
        if differences(data, plan.other_rules.fingerprint):
            raise Misfit(
                f"the state does not fit this loader: {'; '.join(changes)}. Undo the change, or pass strict=False "
                "to start the next epoch on the data as it is now."
            )
        plan = plan.other_rules
    totals = [bucket.total for bucket in plan.order.buckets]
    if len(state.cursor.done) != len(totals) or any(a > b for a, b in zip(state.cursor.done, totals, strict=True)):
        raise StateError("the state is damaged: its cursor lies outside the data. Use an earlier checkpoint.")
    return state, plan


def next_epoch(saved: Mapping[str, Any], plan: Plan) -> tuple[State, int]:
    """For a state that does not fit: the start of its next epoch, and how many samples that passes over."""
    state, data = _parse(saved)
    epoch, is_plain = state.cursor.epoch + bool(state.cursor.step), plan.samples == plan.fingerprint["samples"]
    # A state does not hold the size of a weighted epoch, so today's stands in for it.
    rest = max((data["samples"] if is_plain else plan.samples) - sum(state.cursor.done), 0) if state.cursor.step else 0
    effect = f"Epoch {epoch} starts on the data as it is now"
    if rest:
        effect += f", which passes over {'about ' * (not is_plain)}{rest:,} samples of epoch {state.cursor.epoch}"
    warn(f"The state does not fit this loader: {'; '.join(differences(data, plan.fingerprint))}. {effect}.")
    return State(Cursor(epoch, 0, (0,) * len(plan.sizes)), None, (epoch, 0)), rest


def _parse(saved: Mapping[str, Any]) -> tuple[State, Mapping[str, Any]]:
    if not isinstance(saved, Mapping) or KEY not in saved:
        raise StateError(
            f"this is not a state of a latentpipes Loader, which has the key {KEY!r}. To take over a run from "
            "another loader, call loader.seek(step)."
        )
    try:
        if len(saved[KEY]) > MAX_TEXT:
            raise ValueError("it is too long")
        content = json.loads(saved[KEY])
        if (version := _count(content["version"])) != VERSION:
            raise StateError(
                f"the state has version {version}, and this latentpipes reads version {VERSION}. "
                "Upgrade latentpipes if the state is newer."
            )
        cursor = Cursor(_count(content["epoch"]), _count(content["step"]), tuple(map(_count, content["done"])))
        epoch, step = map(_count, content["since"])
        state = State(cursor, content["batch"], (epoch, step))
        if content["check"] != _checksum(content):
            raise ValueError("its checksum is wrong")
        if missing := _ALWAYS - content["data"].keys():
            raise KeyError(min(missing))
        _count(content["data"]["samples"])
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise StateError(f"the state is damaged ({error!r:.100}). Use an earlier checkpoint.") from None
    return state, content["data"]


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Between two fingerprints, in words. What follows from another difference is left out."""
    names = [name for name in new if name in old and old[name] != new[name]]
    digests = [name for name in names if name in _MEANINGS]
    plain = [f"{name} was {old[name]} and is now {new[name]}" for name in names if name not in _MEANINGS]
    plain = [text.replace("samples was", "the number of samples was") for text in plain]
    return plain + [_MEANINGS[name] for name in digests[:1] if not {"samples", "window"} & set(names)]


def _checksum(content: Mapping[str, Any]) -> str:
    """Of what cannot be checked against the data."""
    return f"{key_of(*(content[name] for name in ('epoch', 'step', 'done', 'batch', 'since'))) >> 32:08x}"


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 1 << 62:
        raise ValueError(f"{value!r} is not a count")
    return value
