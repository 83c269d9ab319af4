"""Defines the iterator over a loader, which runs to the end of the epoch."""

from collections.abc import Callable, Iterator
from typing import Any

from ..errors import StateError
from ..tracebacks import shorten_traceback
from .position import Position


class EpochIterator(Iterator[Any]):
    """Iterates over one pass. It reads the position at the first batch, so `set_epoch` works after `iter(loader)`.

    `on_start` is called before that batch. `batches(count)` yields that many batches, and advances the position.
    """

    def __init__(
        self, position: Position, on_start: Callable[[], None], batches: Callable[[int], Iterator[Any]]
    ) -> None:
        self._position, self._on_start, self._batches = position, on_start, batches
        self._token = position.open_pass()
        self._left = 0
        self._generator: Iterator[Any] | None = None

    def __len__(self) -> int:
        return self._position.epoch_length()

    def __next__(self) -> Any:
        if self._token is not self._position.token and (self._left or not self._token.begun):
            raise StateError(
                "this iterator is no longer valid: the loader was restored, moved or iterated again after it was made. "
                "Iterate over the loader again."
            )
        is_first, self._token.gave_one_batch = not self._token.begun, False
        if is_first:
            self._on_start()
            self._left = self._position.begin_pass(self._token)
        if not self._left:
            raise StopIteration
        try:
            self._generator = self._generator or self._batches(self._left)
            batch = next(self._generator)
        except BaseException as error:
            self._generator = None  # the next call retries the same batch
            self._position.cancel_restart()
            shorten_traceback(error)
            raise
        self._left -= 1
        self._token.gave_one_batch = is_first
        if not self._left:
            self._generator = None  # it would keep the last batch alive
        return batch
