"""The iterator that a trainer gets: one pass, to the end of the epoch."""

from collections.abc import Callable, Iterator
from typing import Any

from ..errors import StateError
from .position import Position


class EpochIterator(Iterator[Any]):
    """It takes its position at the first batch, so `set_epoch` still counts after `iter(loader)`.

    `announce` is called before that batch. `batches(count)` gives that many from the position on, and moves it.
    """

    def __init__(
        self, position: Position, announce: Callable[[], None], batches: Callable[[int], Iterator[Any]]
    ) -> None:
        self._position, self._announce, self._batches = position, announce, batches
        self._ticket = position.open_pass()
        self._left = 0
        self._flow: Iterator[Any] | None = None

    def __len__(self) -> int:
        return len(self._position.schedule())

    def __next__(self) -> Any:
        if self._ticket is not self._position.ticket and (self._left or not self._ticket.begun):
            raise StateError(
                "this iterator is void: the loader was restored, moved or iterated anew after it was made. "
                "Iterate over the loader again."
            )
        if not self._ticket.begun:
            self._announce()
            self._left = self._position.begin_pass(self._ticket)
        if not self._left:
            raise StopIteration
        try:
            self._flow = self._flow or self._batches(self._left)
            batch = next(self._flow)
        except BaseException:
            self._flow = None  # asking again tries the same batch again
            self._position.hold()
            raise
        self._left -= 1
        self._flow = self._flow if self._left else None  # which holds the last batch
        return batch
