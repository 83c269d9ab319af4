"""What runs in a worker process."""

import gc
import multiprocessing
import os
import pickle
import signal
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import Any

from ..errors import PipeError, add_note
from ..formats.registry import FORMATS
from ..tensors.timing import timed
from .executor import Result, Work, attempt
from .packed_batch import PackedBatch
from .shared_memory import Allocate, Memory, Pool


class BatchDataset:
    """The "dataset" that torchdata's workers index, with tasks."""

    def __init__(self, work: Work, memory: Memory | None, profile: bool, init: Callable[[int], None] | None) -> None:
        self._work, self._memory, self._profile, self._init = work, memory, profile, init
        self._formats = dict(FORMATS)  # a spawned worker has not run the code that registered them
        self._pool: Pool | None = None

    def start(self, worker: int) -> None:
        # A scheduler signals the whole process group. Workers outlive that, so that the trainer can finish its
        # step and save; they go when the trainer does.
        signal.signal(signal.SIGTERM, _carry_on)
        signal.signal(signal.SIGINT, _carry_on)
        threading.Thread(target=_follow_trainer, args=(os.getppid(),), daemon=True).start()
        gc.freeze()  # a collection would write to, and so copy, every page of objects that the fork shares
        FORMATS.update(self._formats)
        self._pool = Pool(self._memory, worker) if self._memory else None
        if self._init is not None:
            self._init(worker)

    def __getitem__(self, task: Any) -> Result:
        result = attempt(self._packed, task, self._pool, self._profile)
        result.error = None if result.error is None else portable(result.error)
        return result

    def _packed(self, task: Any, allocate: Allocate) -> Any:
        value = self._work(task, allocate)
        with timed("send"):
            return PackedBatch.pack(value, self._pool) if self._pool else value


def portable(error: Exception) -> Exception:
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


def _follow_trainer(parent: int) -> None:
    """torch's own watchdog sleeps while a worker is busy or its queue is full."""
    trainer = multiprocessing.parent_process()
    assert trainer is not None
    while not wait([trainer.sentinel], 0.5) and os.getppid() == parent:
        pass
    os._exit(1)
