"""Sends a batch from a worker to the trainer. Large tensors stay in shared memory, and the rest is pickled."""

import io
import pickle
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import PipeError
from ..tensors.lazy import Shape
from ..tensors.scratch import bytes_of
from .shared_memory import BatchMemory, Slot, SlotPool, allocate_unshared, tensor_over


@dataclass
class SerializedBatch:
    pickled: bytes
    tensors: list[tuple[Slot | bytes, Shape, torch.dtype]]

    @classmethod
    def pack(cls, batch: Any, pool: SlotPool) -> "SerializedBatch":
        """Pickle `batch` now. The queue's thread would drop a pickling error and leave the trainer waiting."""
        pickled = io.BytesIO()
        pickler = _BatchPickler(pickled)
        try:
            pickler.dump(batch)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise PipeError(f"a batch cannot leave its worker: {error}. Drop that field with select.") from None
        tensors = [_pooled(tensor, pool) for _, tensor in pickler.tensors.values()]
        return cls(pickled.getvalue(), [(_hand_over(x, pool), tuple(x.shape), x.dtype) for x in tensors])

    def open(self, memory: BatchMemory) -> Any:
        """Return the batch. Call this only once, because the slots are freed with its tensors."""
        tensors = []
        for place, shape, dtype in self.tensors:
            if isinstance(place, Slot):
                tensors.append(memory.lease(place, shape, dtype)[0])
            elif place:
                tensors.append(tensor_over(bytearray(place), shape, dtype))
            else:
                tensors.append(allocate_unshared(shape, dtype))
        return _BatchUnpickler(self.pickled, tensors).load()


class _BatchPickler(pickle.Pickler):
    """Collects the CPU tensors, and pickles only their numbers."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: dict[int, tuple[int, torch.Tensor]] = {}  # by id

    def persistent_id(self, item: Any) -> int | None:
        if type(item) is torch.Tensor and item.is_cpu and item.layout == torch.strided:
            return self.tensors.setdefault(id(item), (len(self.tensors), item))[0]
        return None


class _BatchUnpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, tensors: list[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._tensors = tensors

    def persistent_load(self, number: int) -> torch.Tensor:
        return self._tensors[number]


def _pooled(tensor: torch.Tensor, pool: SlotPool) -> torch.Tensor:
    if id(tensor) in pool.leases:
        return tensor
    return pool.allocate(tuple(tensor.shape), tensor.dtype).copy_(tensor.detach())


def _hand_over(tensor: torch.Tensor, pool: SlotPool) -> Slot | bytes:
    if id(tensor) not in pool.leases:
        return bytes_of(tensor).tobytes() if tensor.numel() else b""
    _, slot, finalizer = pool.leases[id(tensor)]
    finalizer.detach()
    pool.memory.hand_over(slot)
    return slot
