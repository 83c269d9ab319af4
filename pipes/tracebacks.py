"""Removes this library's frames from the tracebacks of errors that are not its own bugs."""

import functools
import os
import sysconfig
from collections.abc import Callable
from types import TracebackType
from typing import ParamSpec, TypeVar

from .errors import PipeError

P = ParamSpec("P")
T = TypeVar("T")

IN_WORKER = "In the worker:\n"  # starts the note that holds a worker's traceback

# This package, and those whose frames appear between its own.
_HIDDEN = "latentpipes", "concurrent", "contextlib", "functools", "multiprocessing", "torchdata"


def short_tracebacks(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a public function. One that runs for each sample or batch calls `shorten_traceback` itself instead."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            shorten_traceback(error)
            raise

    return call


def shorten_traceback(error: BaseException) -> None:
    """Remove our frames below the one that caught `error`, unless LATENTPIPES_FULL_TRACEBACK is 1.

    A `PipeError` loses all of them, because its message says what is wrong, and so does an error with a worker's
    traceback in a note. Any other loses only those that lead to the user's code, so a bug of ours keeps its traceback.
    """
    if os.environ.get("LATENTPIPES_FULL_TRACEBACK") == "1":
        return
    for each in (error, error.__cause__):
        if each is None or (kept := each.__traceback__) is None:
            continue
        entries = _entries_below(kept)
        first_of_user = next((place for place, entry in enumerate(entries) if _is_users(entry)), 0)
        is_from_worker = any(str(note).startswith(IN_WORKER) for note in getattr(each, "__notes__", ()))
        end = len(entries) if isinstance(each, PipeError) or is_from_worker else first_of_user
        # The entries are linked in place, because on Python 3.10 a bare `raise` ignores a new `__traceback__`.
        for entry in [*(entry for entry in entries[:end] if not _is_hidden(entry)), *entries[end:]]:
            kept.tb_next = entry
            kept = entry
        kept.tb_next = None


def _entries_below(first: TracebackType) -> list[TracebackType]:
    entries = [first]
    while entries[-1].tb_next is not None:
        entries.append(entries[-1].tb_next)
    return entries[1:]


def _is_hidden(entry: TracebackType) -> bool:
    return str(entry.tb_frame.f_globals.get("__name__")).partition(".")[0] in _HIDDEN


def _is_users(entry: TracebackType) -> bool:
    """Tell whether a frame is from a script, a notebook or a module that is not installed."""
    names = entry.tb_frame.f_globals
    file = names.get("__file__")
    if _is_hidden(entry) or not isinstance(file, str):
        return names.get("__name__") == "__main__"
    is_installed = "site-packages" in file or "dist-packages" in file
    return not is_installed and not file.startswith(sysconfig.get_path("stdlib"))
