"""The loader that users hold."""

import operator
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from torchdata.stateful_dataloader import StatefulDataLoader

from ..errors import RecipeError, warn
from ..execute.executor import Executor, InlineExecutor, Result
from ..execute.processes import ProcessExecutor, WorkerOptions, construct
from ..execute.runner import Runner, Task
from ..execute.trainer_stages import TrainerStages
from ..messages import suggest
from ..order.hashing import key_of
from ..pipe import Pipe
from ..plan import compile
from ..tensors.timing import recording
from . import state as states
from .compat import DataLoaderCompat, EpochSize, refuse_torch_options
from .iterator import EpochIterator
from .position import Position
from .ranks import Ranks
from .replay import SampleKey, keys_of
from .stats import Stats, add_costs, note_bad

_ON_ERROR = ("raise", "replace")
_WARN_ABOVE = 0.01  # of an epoch, padded or dropped


class Loader(DataLoaderCompat, StatefulDataLoader):  # type: ignore[misc]
    """Batches of `pipe`, split between ranks, that resume exactly from `state_dict()`.

    `rank` and `world_size` default to those of `process_group`, of torch.distributed, then of the launcher's
    environment. With `on_error="replace"`, another sample of its bucket stands in for a bad one, up to
    `max_errors` distinct bad samples. `fixed_epoch` gives every pass that epoch's order and noise, for
    validation. `profile` records each stage's time and bytes in `stats`. The rest are torch's options.
    """

    @refuse_torch_options
    def __init__(
        self,
        pipe: Pipe,
        *,
        num_workers: int = 0,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        process_group: Any = None,
        on_error: Literal["raise", "replace"] = "raise",
        max_errors: int | None = 100,
        fixed_epoch: int | None = None,
        profile: bool = False,
        prefetch_factor: int | None = None,
        persistent_workers: bool = True,
        timeout: float = 0,
        multiprocessing_context: Any = None,
        worker_init_fn: Callable[[int], None] | None = None,
    ) -> None:
        if not isinstance(pipe, Pipe):
            raise RecipeError(f"a Loader takes a Pipe, not {type(pipe).__name__}. Use lp.from_dataset(dataset).")
        if on_error not in _ON_ERROR:
            raise RecipeError(f"on_error cannot be {on_error!r}. {suggest(on_error, _ON_ERROR)}")
        if min(num_workers, timeout, max_errors or 0, fixed_epoch or 0) < 0 or prefetch_factor == 0:
            raise RecipeError("num_workers, timeout, max_errors and fixed_epoch start at 0, prefetch_factor at 1.")
        self.pipe, self.seed, self.on_error, self.max_errors = (pipe, operator.index(seed), on_error, max_errors)
        self._plan = compile(pipe, self.seed, fixed_epoch)
        self._ranks = Ranks(rank, world_size, process_group)
        self._position = Position(self._plan, self._ranks)
        self._fingerprint = self._plan.fingerprint
        self._runner = Runner.of(self._plan, replaces=on_error == "replace")
        self._stages = TrainerStages(self._plan)
        self._executor: Executor = InlineExecutor(self._runner, profile)
        if num_workers:
            self._executor = ProcessExecutor(self._runner, WorkerOptions(num_workers), profile)
        self._reported: set[int] = set()
        self._compared = False
        self._bad: set[tuple[int, str | None]] = set()
        self.stats = Stats(missing=sum(built.context.dropped for built in self._plan.tables))
        construct(
            self,
            EpochSize(self._plan.samples),
            num_workers=num_workers,
            prefetch_factor=prefetch_factor if num_workers else None,
            persistent_workers=persistent_workers and num_workers > 0,
            timeout=timeout if num_workers else 0,
            multiprocessing_context=multiprocessing_context if num_workers else None,
            worker_init_fn=worker_init_fn,
        )
        self._show(self._position)
        if (rank is None) == (world_size is None):  # else the other half may still be to come
            self._report_losses()

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._position.cursor.epoch

    @property
    def step(self) -> int:
        """The number of the next batch within its epoch."""
        return self._position.cursor.step

    @property
    def rank(self) -> int:
        return self._ranks().rank

    @property
    def world_size(self) -> int:
        return self._ranks().size

    def __len__(self) -> int:
        """The steps of a whole epoch."""
        return len(self._position.schedule())

    def __iter__(self) -> Iterator[Any]:
        return EpochIterator(self._position, self._announce, self._batches)

    def forever(self) -> Iterator[Any]:
        """Batches from here on, through one epoch after another, for a loop that counts steps. It has no length."""
        while True:
            yield from self

    def set_epoch(self, epoch: int) -> None:
        """Move to the start of `epoch`, unless the loader is in it. Epochs also advance without this."""
        self._position.set_epoch(operator.index(epoch))

    def seek(self, step: int) -> None:
        """Go on after `step` batches of a run, counted over all epochs, for a checkpoint with no state of ours."""
        self._position.seek(operator.index(step))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch received. It is the same on every rank."""
        return states.encode(self._position.state, self._plan)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Resume. If the data or seed has changed, that is an error; `strict=False` starts the next epoch."""
        if state_dict != {}:  # which torchdata takes for no state
            self.stats.dropped += self._position.restore(states.decode(state_dict, self._plan, strict))

    def peek(self) -> Any:
        """The batch that the next pass starts with, made in this process. Nothing moves."""
        return self._make(next(self._position.tasks(self._position.upcoming())))

    def keys_at(
        self, epoch: int, step: int, *, rank: int | None = None, state: Mapping[str, Any] | None = None
    ) -> list[SampleKey]:
        """The samples of any step, on `rank` (default: this one), as if this loader had loaded `state`.

        It opens no file, unless `on_error="replace"` makes it find out which samples stood in.
        """
        picks = self._runner.pick(self._task_at(epoch, step, rank, state))
        if self._runner.replaces:
            self._runner.batch(picks)
        return keys_of(self._runner, picks)

    def batch_at(
        self, epoch: int, step: int, *, rank: int | None = None, state: Mapping[str, Any] | None = None
    ) -> Any:
        """The batch of any step, bit for bit. The arguments are those of `keys_at`."""
        return self._make(self._task_at(epoch, step, rank, state))

    def close(self) -> None:
        """Stop the workers now. Batches stay valid, and another pass starts new workers."""
        self._position.ticket = None
        self._executor.stop()

    def _task_at(self, epoch: int, step: int, rank: int | None, saved: Mapping[str, Any] | None) -> Task:
        state = None if saved is None else states.decode(saved, self._plan)
        cursor = self._position.at(operator.index(epoch), operator.index(step), state)
        return next(self._position.tasks(cursor, None if rank is None else Ranks(rank, self.world_size, None)()))

    def _make(self, task: Task) -> Any:
        device = self._stages.device()
        return self._stages.finish(self._stages.begin(self._runner(task).batch, task, device), task, device)

    def _batches(self, count: int) -> Iterator[Any]:
        device, executor = self._stages.device(), self._executor
        if isinstance(executor, ProcessExecutor):
            # The seed of the workers' global generators must not repeat on another rank or after a resume.
            seed = key_of(self.seed, self.rank, self.epoch, self.step)
            options = self.prefetch_factor, self.timeout, self.multiprocessing_context, self.worker_init_fn
            executor.options = WorkerOptions(executor.options.count, *options, seed)
            if not self.persistent_workers:
                executor.stop()
        executor.start(self._position.tasks(self._position.cursor))
        ready: deque[tuple[Task, Result]] = deque()
        ahead = device is not None and device.type == "cuda"
        for left in range(count, 0, -1):
            while len(ready) < min(1 + ahead, left) and not (ready and ready[-1][1].error):
                ready.append(self._begun(*executor.next(), device))
            yield self._finished(*ready.popleft(), device, last=left == 1)

    def _begun(self, task: Task, result: Result, device: Any) -> tuple[Task, Result]:
        try:
            if result.error is None:
                with recording(result.costs):
                    result.value = result.value._replace(batch=self._stages.begin(result.value.batch, task, device))
        except Exception as error:
            result.error = error
        return task, result

    def _finished(self, task: Task, result: Result, device: Any, last: bool) -> Any:
        if result.error is not None:
            raise result.error
        stats, (begun, bad, replaced) = self.stats, result.value
        note_bad(stats, self._bad, bad, self.max_errors)
        with recording(result.costs):
            batch = self._stages.finish(begun, task, device)
        add_costs(stats, result.costs or {})
        if last and self.num_workers and not self.persistent_workers:
            self._executor.stop()
        stats.steps += 1
        stats.samples += len(task.positions)
        stats.padded += task.padding
        stats.replaced += replaced
        stats.dropped += self._position.advance(task.step, last)
        return batch

    def _announce(self) -> None:
        """At the start of a pass, when the ranks are known for sure."""
        self._report_losses()
        if not self._compared:
            kind = " ".join(stage.stage_name() + getattr(stage, "side", "") for stage in self.pipe.stages)
            batch = {"the batch size": sorted(set(self._plan.sizes)), "drop_last": self._plan.drop_last}
            self._compared = self._ranks.compare(kind, self._fingerprint | batch)

    def _report_losses(self) -> None:
        world = self._ranks()
        if world.size in self._reported:
            return
        self._reported.add(world.size)
        schedule, samples = self._plan.schedule(world.size), self._plan.samples
        if (dropped := schedule.dropped(schedule.start(0))) > _WARN_ABOVE * samples:
            warn(f"drop_last leaves out {dropped:,} of {samples:,} samples each epoch ({dropped / samples:.1%}).")
        if (padded := schedule.padded(world.size)) > _WARN_ABOVE * samples:
            warn(
                f"To keep {world.size} ranks in step, each epoch repeats {padded:,} samples on top of its "
                f"{samples:,} ({padded / samples:.1%})."
            )
