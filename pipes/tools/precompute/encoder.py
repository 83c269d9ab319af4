"""Builds and calls the user's encoder."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch.utils.data import default_collate

from ...core.arguments import call
from ...core.table import KEY
from ...errors import RecipeError, SampleError, add_note, warn
from ...execute import devices
from ...messages import format_list, redact
from ...stored.precomputed import FINGERPRINT
from ...stored.shard_writer import ResultGroup
from ...tensors.tree import map_tensors
from .changes import ChangeCheck
from .results import ResultField, result_fields, result_groups


class Encoder:
    """Wraps the user's encoder. Every result must have the fields `stored`, if the folder has results already."""

    def __init__(
        self,
        given: Callable[..., Any],
        arguments: Mapping[str, Any],
        device: torch.device,
        stored: Collection[str] | None,
        changes: ChangeCheck,
    ) -> None:
        self._given, self._arguments, self._device, self._changes = given, arguments, device, changes
        self._name = getattr(given, "__name__", type(given).__name__)
        self._expected, self._is_first = stored, True

    @cached_property
    def _function(self) -> Callable[..., Any]:
        """The encoder is built for the first batch, so a run with nothing to do loads no model."""
        function, arguments = self._given, dict(self._arguments)
        if isinstance(function, type):
            device = {"device": self._device} if "device" in inspect.signature(function).parameters else {}
            function, arguments = call(function, f"the encoder {self._name}", [], device | arguments), {}
            self._changes.add("built encoder", {"encoder": function})
            self._changes.require_unchanged()
        if isinstance(function, torch.nn.Module):
            function = function.to(self._device).eval()
        return partial(function, **arguments)

    def __call__(
        self, batch: Any, entries: Sequence[Mapping[str, str | None]], kept: Mapping[str, list[Any]]
    ) -> tuple[list[ResultGroup], dict[int, SampleError]]:
        """Return the finite results, and the errors of the other samples by their index in the batch."""
        padded = {(x,) for x in kept if isinstance(batch, Mapping) and f"{x}_mask" in batch.keys() - kept.keys()}
        if (self._is_first and type(batch) is dict) or (kept and isinstance(batch, Mapping)):
            batch = _TrackedBatch(batch, kept)
        fields = [x._replace(form="list") if x.path in padded else x for x in self._fields(batch, entries, kept)]
        is_first, self._is_first = self._is_first, False
        if is_first and isinstance(batch, _TrackedBatch) and (unread := sorted(batch.unread)):
            warn(
                f"The encoder {self._name} does not read {format_list(unread)}, but a change there would make it "
                "run again. End the pipe with select, for the fields that it needs, before you encode much."
            )
        groups, errors = result_groups(fields, entries)
        for error in errors.values():
            error.stage = self._name
        return groups, errors

    def constant(self, name: str, sample: Any, fingerprint: str) -> ResultGroup:
        """Encode `sample` as a batch of one."""
        batch = map_tensors(partial(devices.move, self._device), default_collate([sample]))
        entries = [{KEY: f"constant {name}", FINGERPRINT: fingerprint}]
        try:
            groups, errors = result_groups(self._fields(batch, entries, {}), entries)
        except (KeyError, TypeError) as error:
            add_note(error, "A constant is a whole sample as the encoder gets it, such as {'empty': {'caption': ''}}.")
            raise
        if errors:
            raise RecipeError(f"the constant {name!r}: {errors[0].cause}")
        return groups[0]

    def _fields(
        self, batch: Any, entries: Sequence[Mapping[str, str | None]], kept: Mapping[str, list[Any]]
    ) -> list[ResultField]:
        function = self._function
        try:
            with torch.no_grad():
                result = function(batch)
        except Exception as error:
            keys = format_list([entry[KEY] for entry in entries], 8)
            add_note(error, f"Raised in the encoder {self._name}, for the samples {redact(keys)}.")
            raise
        if not isinstance(result, Mapping) or not result or not all(isinstance(name, str) for name in result):
            raise RecipeError(
                f"the encoder {self._name} returned {result!r:.60}. Return a dict of tensors, by their names."
            )
        if twice := [name for name in kept if name in result]:
            raise RecipeError(f"the encoder {self._name} returned {format_list(twice)}. Leave that out of keep.")
        if self._expected is not None and set(result) != set(self._expected):
            raise RecipeError(
                f"the encoder {self._name} returned {format_list(list(result))}, but its other results have "
                f"{format_list(list(self._expected))}. Return None for what a sample lacks. If the encoder has "
                "changed, give a new version."
            )
        self._expected = list(result)
        try:
            return [
                *result_fields(result, (), len(entries)),
                *(result_fields(kept, (), len(entries), True) if kept else ()),
            ]
        except RecipeError as error:
            raise RecipeError(f"the encoder {self._name}: {error}.") from None


class _TrackedBatch(dict[str, Any]):
    """A batch that records which of its fields are not read. It gives a `kept` field only when asked for it by name."""

    def __init__(self, batch: Mapping[str, Any], kept: Collection[str] = ()) -> None:
        self._kept = {name: x for name, x in batch.items() if name in kept or name.removesuffix("_mask") in kept}
        super().__init__({name: x for name, x in batch.items() if name not in self._kept})
        self.unread = {name for name in batch.keys() - self._kept if not name.endswith("_mask")}

    def __missing__(self, name: str) -> Any:
        return self._kept[name]

    def __getitem__(self, name: str) -> Any:
        self.unread.discard(name)
        return super().__getitem__(name)

    def __iter__(self) -> Iterator[str]:
        self.unread.clear()
        return super().__iter__()

    def __getattribute__(self, name: str) -> Any:
        if name in ("get", "pop", "items", "values", "copy"):  # these bypass the two methods above
            iter(self)
        return super().__getattribute__(name)
