"""What runs in a worker process."""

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
from .executor import Result, Work, attempt
from .serialized_batch import SerializedBatch
from .shared_memory import Allocate, Memory, Pool

_NOT_IMPORTABLE = pickle.PicklingError, AttributeError, ImportError


class BatchDataset:
    """The "dataset" that torchdata's workers index, with tasks."""

    def __init__(self, work: Work, memory: Memory | None, profile: bool, init: Callable[[int], None] | None) -> None:
        self._work, self._memory, self._profile, self._init = work, memory, profile, init
        self._formats: dict[str, bytes] = {}  # a spawned worker has not run the code that registered them
        for name, format in FORMATS.items():
            with suppress(*_NOT_IMPORTABLE):  # it may be of no use to this pipe; if it is, the read says it is unknown
                self._formats[name] = pickle.dumps(format)
        self._pool: Pool | None = None
        self._warnings: list[str] = []

    def start(self, worker: int) -> None:
        # A scheduler signals the whole process group. Workers outlive that, so that the trainer can finish its
        # step and save; they go when the trainer does.
        signal.signal(signal.SIGTERM, _carry_on)
        signal.signal(signal.SIGINT, _carry_on)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])  # which it started without
        warnings.simplefilter("always", PipeWarning)
        warnings.showwarning = partial(self._show_warning, warnings.showwarning)
        _follow_trainer()
        gc.freeze()  # a collection would write to, and so copy, every page of objects that the fork shares
        gc.enable()  # a trainer that has switched it off collects by hand, but not here
        for name, format in self._formats.items():
            with suppress(*_NOT_IMPORTABLE):
                FORMATS[name] = pickle.loads(format)
        self._pool = Pool(self._memory, worker) if self._memory else None
        if self._init is not None:
            self._init(worker)

    def __getitem__(self, task: Any) -> Result:
        result = attempt(self._packed, task, self._pool, self._profile)
        result.error = None if result.error is None else picklable_error(result.error)
        result.warnings, self._warnings = self._warnings, []
        return result

    def _show_warning(self, usual: Callable[..., None], message: Warning | str, *rest: Any, **named: Any) -> None:
        if isinstance(message, PipeWarning):
            self._warnings.append(str(message))
        else:
            usual(message, *rest, **named)

    def _packed(self, task: Any, allocate: Allocate) -> Any:
        value = self._work(task, allocate)
        with timed("send"):
            return SerializedBatch.pack(value, self._pool) if self._pool else value


def picklable_error(error: Exception) -> Exception:
    """A copy that is sure to reach another process, with its traceback as text."""
    trace = "".join(traceback.format_exception(error)).rstrip()
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        return PipeError(f"a worker raised an error that cannot be pickled:\n{trace}")
    if not isinstance(error, PipeError):
        add_note(copy, f"In the worker:\n{trace}")
    return copy


def _carry_on(*_: object) -> None:
    """Not SIG_IGN, which programs started by a user's stage would inherit."""


def _follow_trainer() -> None:
    """End this process with the trainer. torch's own watchdog sleeps while a worker is busy or its queue is full."""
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
