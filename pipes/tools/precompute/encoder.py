"""Calls the user's encoder and validates its results."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch

from ...errors import RecipeError, SampleError, add_note, warn
from ...messages import format_list, redact
from ...stored.shard_writer import ResultGroup
from ...tensors.finite import require_finite
from ...tensors.tree import from_numpy


class Encoder:
    """Wraps the user's encoder. Every result must have the fields `stored`, if the folder has results already."""

    def __init__(self, given: Callable[..., Any], device: torch.device, stored: Collection[str] | None) -> None:
        self._given, self._device, self._expected = given, device, stored
        self._name = getattr(given, "__name__", type(given).__name__)
        self.forms: dict[str, str] = {}  # "tensor" or "list", by field

    @cached_property
    def _function(self) -> Callable[..., Any]:
        """The encoder is built for the first batch, so a run with nothing to do loads no model."""
        function = self._given
        if isinstance(function, type):
            takes_device = "device" in inspect.signature(function).parameters
            function = function(device=self._device) if takes_device else function()
        return function.to(self._device).eval() if isinstance(function, torch.nn.Module) else function

    def __call__(
        self, batch: Any, keys: Sequence[str], fingerprints: Sequence[str]
    ) -> tuple[list[ResultGroup], dict[int, SampleError]]:
        """Return the finite results, and the errors of the other samples by their index in the batch."""
        tracked = _TrackedBatch(batch) if not self.forms and type(batch) is dict else None
        function = self._function
        try:
            with torch.no_grad():
                result = function(batch if tracked is None else tracked)
        except Exception as error:
            add_note(error, f"Raised in the encoder {self._name}, for the samples {redact(format_list(keys, 8))}.")
            raise
        fields = self._fields(result, len(keys))
        if tracked is not None and (unread := [x for x in batch if x not in tracked.read and not x.endswith("_mask")]):
            warn(
                f"The encoder {self._name} does not read {format_list(unread)}, but a change there would make it "
                "run again. End the pipe with select, for the fields that it needs, before you encode much."
            )
        if all(isinstance(value, torch.Tensor) for value in fields.values()):
            with suppress(SampleError):
                return [ResultGroup(keys, fingerprints, _finite(fields))], {}
        good, errors = [], {}
        for place in range(len(keys)):
            try:
                tensors = _finite({name: value[place][None] for name, value in fields.items()})
                good.append(ResultGroup([keys[place]], [fingerprints[place]], tensors))
            except SampleError as error:
                error.stage, errors[place] = self._name, error
        return good, errors

    def _fields(self, result: Any, count: int) -> dict[str, Any]:
        if not isinstance(result, Mapping) or not result or not all(isinstance(name, str) for name in result):
            raise RecipeError(
                f"the encoder {self._name} returned {result!r:.60}. Return a dict of tensors, by their names."
            )
        if self._expected is not None and set(result) != set(self._expected):
            raise RecipeError(
                f"the encoder {self._name} returned {format_list(list(result))}, but its other results have "
                f"{format_list(list(self._expected))}. If it has changed, give a new version."
            )
        fields, self._expected = {}, list(result)
        for name, given in result.items():
            value = from_numpy(given)
            is_list = isinstance(value, list | tuple)
            if not all(isinstance(item, torch.Tensor) for item in (value if is_list else [value])):
                raise RecipeError(f"the encoder {self._name}: {name!r} must be a tensor, or a list of tensors.")
            if (len(value) if is_list or value.dim() else None) != count:
                found = f"{len(value)} tensors" if is_list else f"the shape {list(value.shape)}"
                raise RecipeError(
                    f"the encoder {self._name}: {name!r} has {found}, for a batch of {count}. Put the batch first."
                )
            self.forms.setdefault(name, "list" if is_list else "tensor")
            fields[name] = list(map(_copied, value)) if is_list else _copied(value)
        return fields


def _copied(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a result to the CPU, because the encoder may reuse its buffer."""
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _finite(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    for name, tensor in tensors.items():
        require_finite(torch.view_as_real(tensor) if tensor.is_complex() else tensor, f"its result {name!r}", None)
    return tensors


class _TrackedBatch(dict[str, Any]):
    """A batch that records which of its fields are read."""

    def __init__(self, batch: Mapping[str, Any]) -> None:
        super().__init__(batch)
        self.read: set[object] = set()

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def __iter__(self) -> Iterator[str]:
        self.read.update(super().__iter__())
        return super().__iter__()

    def __getattribute__(self, name: str) -> Any:
        if name in ("get", "pop", "items", "values", "copy"):  # these bypass the two methods above
            iter(self)
        return super().__getattribute__(name)
