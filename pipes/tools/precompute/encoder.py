"""Calling the user's encoder, and checking what it gives."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ...errors import RecipeError, SampleError, add_note, warn
from ...messages import format_list, redact
from ...tensors.finite import require_finite
from ...tensors.tree import from_numpy


class Encoded(NamedTuple):
    """Results of one shape and dtype in each field."""

    places: Sequence[int]  # in the batch
    tensors: Mapping[str, torch.Tensor]  # [len(places), ...], contiguous copies on the CPU


class Encoder:
    def __init__(self, given: Callable[..., Any], device: torch.device, stored: Collection[str] | None) -> None:
        """`stored` are the fields of the results that are there already."""
        self._given, self._device, self._expected = given, device, stored
        self._name = getattr(given, "__name__", type(given).__name__)
        self.forms: dict[str, str] = {}  # of each field: "tensor" or "list"

    @cached_property
    def _function(self) -> Callable[..., Any]:
        """Built for the first batch, so a run with nothing to do loads no model."""
        function = self._given
        if isinstance(function, type):
            takes_device = "device" in inspect.signature(function).parameters
            function = function(device=self._device) if takes_device else function()
        return function.to(self._device).eval() if isinstance(function, torch.nn.Module) else function

    def __call__(self, batch: Any, keys: Sequence[str]) -> tuple[list[Encoded], dict[int, SampleError]]:
        """The good results, and the faults of the others by their place."""
        watched = _Watched(batch) if not self.forms and type(batch) is dict else None
        function = self._function
        try:
            with torch.no_grad():
                result = function(batch if watched is None else watched)
        except Exception as error:
            add_note(error, f"Raised in the encoder {self._name}, for the samples {redact(format_list(keys, 8))}.")
            raise
        fields = self._fields(result, len(keys))
        if watched is not None and (unread := [x for x in batch if x not in watched.read and not x.endswith("_mask")]):
            warn(
                f"The encoder {self._name} does not read {format_list(unread)}, but a change there would make it "
                "run again. "
                "End the pipe with select, for the fields that it needs, before you encode much."
            )
        faults: dict[int, SampleError] = {}
        if all(isinstance(value, torch.Tensor) for value in fields.values()):
            with suppress(SampleError):
                return [_finite(range(len(keys)), fields)], faults
        good = []
        for place in range(len(keys)):
            try:
                good.append(_finite([place], {name: value[place][None] for name, value in fields.items()}))
            except SampleError as error:
                error.stage, faults[place] = self._name, error
        return good, faults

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
    """The encoder may use its own again."""
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _finite(places: Sequence[int], tensors: Mapping[str, torch.Tensor]) -> Encoded:
    for name, tensor in tensors.items():
        require_finite(torch.view_as_real(tensor) if tensor.is_complex() else tensor, f"its result {name!r}", None)
    return Encoded(places, tensors)


class _Watched(dict[str, Any]):
    """Notes which fields are asked for."""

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
        if name in ("get", "pop", "items", "values", "copy"):  # which do not go through the two above
            iter(self)
        return super().__getattribute__(name)
