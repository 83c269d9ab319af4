"""Progress of long work, on standard error: a bar on a terminal, plain lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

LOG_EVERY = 10.0  # seconds


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields the function to call with each amount of work done."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

        columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
        # No refresh thread: workers may be forked while the bar is up.
        with Progress(
            *columns, TimeRemainingColumn(), console=Console(stderr=True), transient=True, auto_refresh=False
        ) as bar:
            task = bar.add_task(title, total=total)
            yield _counter(0.1, lambda done: bar.update(task, completed=done, refresh=True))
    else:
        yield _counter(LOG_EVERY, lambda done: print(f"{title}: {done:,} of {total:,}", file=sys.stderr))


def _counter(interval: float, show: Callable[[int], None]) -> Callable[[int], None]:
    done, shown = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, shown
        done += amount
        if time.monotonic() - shown >= interval:
            shown = time.monotonic()
            show(done)

    return advance
