"""The promise of a tensor, and the one function that keeps it."""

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
    """Has a shape and a dtype, and no values until `fill` writes them to where they belong."""

    __slots__ = ("dtype", "shape")
    shape: Shape
    dtype: torch.dtype
    stage: str | None  # whose work this is, for errors and profiles
    is_readable: ClassVar[bool] = True

    @classmethod
    @abstractmethod
    def write(cls, values: Sequence[Self], out: torch.Tensor) -> None:
        """Write values of one shape, dtype and `family` to the contiguous, non-empty `out[i]`.

        The result is as if each were made in its own dtype and then cast to `out`'s.
        """

    def family(self) -> Hashable:
        """Equal for values that `write` can take together."""
        return type(self), self.dtype

    def ranges(self) -> Iterator[tuple[File, int, int]]:
        """The (file, offset, length) ranges that `write` will read."""
        return iter(())

    def tensor(self) -> torch.Tensor:
        out = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        fill([self], out[None])
        return out


Tensorlike = Lazy | torch.Tensor


def fill(values: Sequence[Tensorlike], out: torch.Tensor) -> None:
    """Write each of `values`, which have one shape, to the contiguous `out[i]`, in `out`'s dtype."""
    if not out.numel():  # an empty tensor still needs its real dtype
        values = [value for value in values if isinstance(value, Lazy) and not value.is_readable]
    start = 0
    for family, members in groupby(values, lambda value: value.family() if isinstance(value, Lazy) else None):
        group: list[Any] = list(members)
        if family is None:
            for place, value in enumerate(group, start):
                copy_checked(value.detach(), out[place])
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
    """A part of `value`, still unread if its kind allows that."""
    if isinstance(value, Lazy) and not hasattr(value, "narrow"):
        value = value.tensor()
    part: Tensorlike = value.narrow(dim, start, length)
    return part
