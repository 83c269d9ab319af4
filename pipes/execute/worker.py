"""Sets up a worker process and runs tasks in it."""

import fcntl
import gc
import multiprocessing
import os
import pickle
import signal
import threading
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import wait
from typing import Any

from ..errors import PipeError, PipeWarning, add_note
from ..formats.registry import FORMATS
from ..tensors.timing import timed
from ..tracebacks import IN_WORKER, shorten_traceback
from .executor import TaskOutcome, Work, run_task
from .serialized_batch import SerializedBatch
from .shared_memory import Allocate, BatchMemory, SlotPool

_NOT_IMPORTABLE = pickle.PicklingError, AttributeError, ImportError


class BatchDataset:
    """The dataset that torchdata's workers see. Its indices are tasks."""

    def __init__(
        self, work: Work, memory: BatchMemory | None, profile: bool, init: Callable[[int], None] | None
    ) -> None:
        self._work, self._memory, self._profile, self._init = work, memory, profile, init
        self._formats: dict[str, bytes] = {}  # a spawned worker has not run the code that registered them
        for name, format in FORMATS.items():
            with suppress(*_NOT_IMPORTABLE):  # the pipe may not need it; if it does, reading raises later
                self._formats[name] = pickle.dumps(format)
        self._pool: SlotPool | None = None
        self._warnings: list[str] = []

    def start(self, worker: int) -> None:
        # A scheduler signals the whole process group. Workers ignore that, so that the trainer can finish its
        # step and save. They exit when the trainer does.
        signal.signal(signal.SIGTERM, _ignore_signal)
        signal.signal(signal.SIGINT, _ignore_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])  # it was blocked while the worker started
        warnings.simplefilter("always", PipeWarning)
        warnings.showwarning = partial(self._show_warning, warnings.showwarning)
        _exit_with_trainer()
        gc.freeze()  # a collection would write to, and so copy, every page of objects that the fork shares
        gc.enable()  # a trainer that disables it collects manually, but only in its process
        for name, format in self._formats.items():
            with suppress(*_NOT_IMPORTABLE):
                FORMATS[name] = pickle.loads(format)
        self._pool = SlotPool(self._memory, worker) if self._memory else None
        if self._init is not None:
            self._init(worker)

    def __getitem__(self, task: Any) -> TaskOutcome:
        outcome = run_task(self._serialized, task, self._pool, self._profile)
        outcome.error = None if outcome.error is None else picklable_error(outcome.error)
        outcome.warnings, self._warnings = self._warnings, []
        return outcome

    def _show_warning(self, default: Callable[..., None], message: Warning | str, *rest: Any, **named: Any) -> None:
        if isinstance(message, PipeWarning):
            self._warnings.append(str(message))
        else:
            default(message, *rest, **named)

    def _serialized(self, task: Any, allocate: Allocate) -> Any:
        value = self._work(task, allocate)
        with timed("send"):
            return SerializedBatch.pack(value, self._pool) if self._pool else value


def picklable_error(error: Exception) -> Exception:
    """Return a copy of `error` that can be sent to another process, with its traceback as text."""
    shorten_traceback(error)
    frames = error.__traceback__ and error.__traceback__.tb_next  # the first one only caught it
    trace = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        return PipeError(f"a worker raised an error that cannot be pickled:\n{trace}")
    if frames or not isinstance(error, PipeError):
        add_note(copy, IN_WORKER + trace)
    return copy


def _ignore_signal(*_: object) -> None:
    """Ignore a signal. SIG_IGN would be inherited by programs that a user's stage starts."""


def _exit_with_trainer() -> None:
    """Exit when the trainer does. torch's watchdog sleeps while a worker is busy or its queue is full."""
    trainer, parent = multiprocessing.parent_process(), os.getppid()
    assert trainer is not None

    def watch() -> None:
        while not wait([trainer.sentinel], 0.5) and os.getppid() == parent:
            pass
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    if hasattr(fcntl, "F_SETSIG"):  # that thread needs the GIL; Linux needs none to kill us when the pipe closes
        fcntl.fcntl(trainer.sentinel, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(trainer.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(trainer.sentinel, fcntl.F_SETFL, fcntl.fcntl(trainer.sentinel, fcntl.F_GETFL) | os.O_ASYNC)
