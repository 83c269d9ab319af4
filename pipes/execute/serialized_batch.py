"""A batch on its way from a worker to the trainer: large tensors stay in their slots, the rest is pickled."""

import io
import pickle
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import PipeError
from ..tensors.lazy import Shape
from ..tensors.scratch import bytes_of
from .shared_memory import Memory, Pool, Slot, allocate_unshared, over


@dataclass
class SerializedBatch:
    outline: bytes
    tensors: list[tuple[Slot | bytes, Shape, torch.dtype]]

    @classmethod
    def pack(cls, batch: Any, pool: Pool) -> "SerializedBatch":
        """Pickled here and not by the queue's thread, which would drop a failure and leave the trainer waiting."""
        found: dict[int, tuple[int, torch.Tensor]] = {}

        class Packer(pickle.Pickler):
            def persistent_id(self, item: Any) -> int | None:
                if type(item) is torch.Tensor and item.is_cpu and item.layout == torch.strided:
                    return found.setdefault(id(item), (len(found), item))[0]
                return None

        outline = io.BytesIO()
        try:
            Packer(outline, pickle.HIGHEST_PROTOCOL).dump(batch)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise PipeError(f"a batch cannot leave its worker: {error}. Drop that field with select.") from None
        tensors = [
            tensor
            if id(tensor) in pool.leases
            else pool.allocate(tuple(tensor.shape), tensor.dtype).copy_(tensor.detach())
            for _, tensor in found.values()
        ]
        found.clear()
        return cls(outline.getvalue(), [(_hand_over(x, pool), tuple(x.shape), x.dtype) for x in tensors])

    def open(self, memory: Memory) -> Any:
        """Once: from here on, the slots live as long as the tensors."""
        tensors = []
        for place, shape, dtype in self.tensors:
            if isinstance(place, Slot):
                tensors.append(memory.lease(place, shape, dtype)[0])
            elif place:
                tensors.append(over(bytearray(place), shape, dtype))
            else:
                tensors.append(allocate_unshared(shape, dtype))
        return _Unpacker(self.outline, tensors).load()


class _Unpacker(pickle.Unpickler):
    def __init__(self, outline: bytes, tensors: list[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(outline))
        self._tensors = tensors

    def persistent_load(self, number: int) -> torch.Tensor:
        return self._tensors[number]


def _hand_over(tensor: torch.Tensor, pool: Pool) -> Slot | bytes:
    if id(tensor) not in pool.leases:
        return bytes_of(tensor).tobytes() if tensor.numel() else b""
    _, slot, finalizer = pool.leases[id(tensor)]
    finalizer.detach()
    pool.memory.hand_over(slot)
    return slot
