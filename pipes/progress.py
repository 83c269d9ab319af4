"""Shows the progress of long work on standard error: a bar on a terminal, plain lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

LOG_EVERY = 10.0  # seconds


@contextmanager
def progress(title: str, total: int, note: Callable[[], str] = str) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with each amount of work that is completed. `note` returns the end of each line."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[text]}")
        # No refresh thread: workers may be forked while the bar is up.
        with Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False) as bar:
            task = bar.add_task(title, total=total, text="")
            yield _counter(
                total, 0.1, lambda done, text: bar.update(task, completed=done, text=text + note(), refresh=True)
            )
    else:
        yield _counter(total, LOG_EVERY, lambda _, text: print(f"{title}: {text}{note()}", file=sys.stderr))


def _counter(total: int, interval: float, show: Callable[[int, str], None]) -> Callable[[int], None]:
    done, start = 0, time.perf_counter()
    shown = start

    def advance(amount: int) -> None:
        nonlocal done, shown
        done += amount
        if done and time.perf_counter() - shown >= interval:
            shown = time.perf_counter()
            rate = done / (shown - start)
            left = timedelta(seconds=round((total - done) / rate))
            decimals = 2 if rate < 100 else 0
            show(done, f"{done:,} of {total:,}, {rate:,.{decimals}f} a second, {left} left")

    return advance
