"""What runs in a worker process."""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from ..errors import RecipeError, SampleError, portable
from ..tensors.timing import Cost, recording, timed
from .packed_batch import PackedBatch
from .runner import Runner, fresh
from .shared_memory import Memory, Pool


class Task(NamedTuple):
    epoch: int
    bucket: int
    positions: range


@dataclass
class Result:
    """Errors travel as values, because torchdata rebuilds a raised one from its text."""

    batch: Any = None
    error: Exception | None = None
    bad: list[SampleError] = field(default_factory=list)
    replaced: int = 0
    costs: dict[str, Cost] | None = None


class Job:
    """The "dataset" that torchdata's workers index, with tasks."""

    def __init__(self, runner: Runner, replace: bool, profile: bool) -> None:
        self.runner, self.replace, self.profile = runner, replace, profile
        self.memory: Memory | None = None
        self._pool: Pool | None = None

    def use(self, memory: Memory | None) -> None:
        self.memory, self._pool = memory, None

    def __getstate__(self) -> dict[str, Any]:
        starting_worker = multiprocessing.context.get_spawning_popen() is not None and bool(
            self.memory and self.memory.workers
        )
        return vars(self) | {"_pool": None, "memory": self.memory if starting_worker else None}

    def __len__(self) -> int:
        return sum(bucket.total for bucket in self.runner.order.buckets)

    def __getitem__(self, task: Task) -> Result:
        if not isinstance(task, Task):
            raise RecipeError("loader.dataset only has a length. For samples, use loader.pipe[i] or pipe.samples().")
        worker = get_worker_info()
        worker = worker if worker is not None and worker.dataset is self else None  # type: ignore[comparison-overlap]
        if self._pool is None and self.memory is not None:
            self._pool = Pool(self.memory, worker.id if worker else 0)
        pool, result = self._pool, Result(costs={} if self.profile else None)
        try:
            with recording(result.costs):
                picks = self.runner.pick(*task)
                planned = picks.only(list(range(len(picks)))) if self.replace else picks
                batch = self.runner.batch(picks, pool.allocate if pool else fresh, result.bad if self.replace else None)
                if result.bad:
                    result.replaced = int(((picks.rows != planned.rows) | (picks.streams != planned.streams)).sum())
                with timed("send"):
                    result.batch = PackedBatch.pack(batch, pool) if worker and pool else batch
        except Exception as error:
            result.error = portable(error) if worker else error
        finally:
            if pool is not None:
                pool.leases.clear()
        return result


def as_it_is(result: Any) -> Any:
    return result


def start_worker(worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    # A scheduler signals the whole process group. Workers outlive that, so that the trainer can finish its
    # step and save; they go when the trainer does.
    signal.signal(signal.SIGTERM, _carry_on)
    signal.signal(signal.SIGINT, _carry_on)
    threading.Thread(target=_follow_trainer, args=(os.getppid(),), daemon=True).start()
    gc.freeze()  # a collection would write to, and so copy, every page of objects that the fork shares
    if worker_init_fn is not None:
        worker_init_fn(worker)


def _carry_on(*_: object) -> None:
    """Not SIG_IGN, which programs started by a user's stage would inherit."""


def _follow_trainer(parent: int) -> None:
    """torch's own watchdog sleeps while a worker is busy or its queue is full."""
    trainer = multiprocessing.parent_process()
    assert trainer is not None
    while not wait([trainer.sentinel], 0.5) and os.getppid() == parent:
        pass
    os._exit(1)
