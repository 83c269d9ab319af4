"""The base class of lazy tensors, and `fill`, which writes them into a real tensor."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby
from typing import Any, ClassVar

import torch
from typing_extensions import Self

from ..errors import SampleError
from ..storage import File
from .finite import copy_checked
from .timing import timed

Shape = tuple[int, ...]


class Lazy(ABC):
    """A lazy tensor has a shape and a dtype, but no values until `fill` writes them to their destination."""

    __slots__ = ("dtype", "shape")
    shape: Shape
    dtype: torch.dtype
    stage: str | None  # the stage that errors and profiles attribute the work to
    is_readable: ClassVar[bool] = True

    @classmethod
    @abstractmethod
    def write(cls, values: Sequence[Self], out: torch.Tensor) -> None:
        """Write values of one shape, dtype and `family` to the contiguous, non-empty `out[i]`.

        The result is the same as creating each value in its dtype and then casting it to that of `out`.
        """

    def family(self) -> Hashable:
        """Return a key that is equal for values that one call of `write` can handle together."""
        return type(self), self.dtype

    def ranges(self) -> Iterator[tuple[File, int, int]]:
        """Yield the (file, offset, length) ranges that `write` will read."""
        return iter(())

    def tensor(self) -> torch.Tensor:
        out = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        fill([self], out[None])
        return out


Tensorlike = Lazy | torch.Tensor


def fill(values: Sequence[Tensorlike], out: torch.Tensor) -> None:
    """Write each of `values`, which have one shape, to the contiguous `out[i]`, in `out`'s dtype."""
    if not out.numel():  # an unreadable tensor must raise even if it is empty, as its dtype is unknown
        values = [value for value in values if isinstance(value, Lazy) and not value.is_readable]
    start = 0
    for family, members in groupby(values, lambda value: value.family() if isinstance(value, Lazy) else None):
        group: list[Any] = list(members)
        if family is None:
            for index, value in enumerate(group, start):
                copy_checked(value.detach(), out[index])
        else:
            try:
                with timed(group[0].stage):
                    type(group[0]).write(group, out[start : start + len(group)])
            except SampleError as error:
                if error.kind == "not_finite" and len(group) == 1:  # the runner retries each sample alone
                    error.file = error.file or next((file.path for file, _, _ in group[0].ranges()), None)
                raise
        start += len(group)


def narrow(value: Tensorlike, dim: int, start: int, length: int) -> Tensorlike:
    """Return a slice of `value`, which stays unread if its class supports that."""
    if isinstance(value, Lazy) and not hasattr(value, "narrow"):
        value = value.tensor()
    part: Tensorlike = value.narrow(dim, start, length)
    return part
