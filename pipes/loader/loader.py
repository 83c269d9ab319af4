"""The loader that users hold."""

import math
import operator
import os
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Literal

from torchdata.stateful_dataloader import StatefulDataLoader

from ..errors import RecipeError, StateError, warn
from ..execute.executor import Executor, InlineExecutor
from ..execute.processes import ProcessExecutor, WorkerOptions, construct
from ..execute.runner import Runner, Task
from ..execute.trainer_stages import Devices, TrainerStages
from ..messages import suggest
from ..order.hashing import key_of
from ..pipe import Pipe
from ..plan import Plan, compile
from ..tensors.timing import recording
from . import state as states
from .compat import DataLoaderCompat, EpochSize, refuse_torch_options
from .iterator import EpochIterator
from .position import Position
from .ranks import Ranks, World
from .replay import SampleKey, keys_of
from .stats import Stats, add_costs, note_bad

_CHOICES = {"on_error": ("raise", "replace"), "noise_by": ("position", "key")}
_WARN_ABOVE = 0.01  # of an epoch, padded or dropped


class Loader(DataLoaderCompat, StatefulDataLoader):  # type: ignore[misc]
    """Batches of `pipe`, split between ranks, that resume exactly from `state_dict()`.

    `rank` and `world_size` default to those of `process_group`, of torch.distributed, then of the launcher's
    environment. With `on_error="replace"`, another sample of its bucket stands in for a bad one, up to
    `max_errors` distinct bad samples. `fixed_epoch` gives every pass that epoch's order and noise, for
    validation, and with `noise_by="key"` a sample keeps its noise when others come or go.
    `profile` records each stage's time and bytes in `stats`. The rest are torch's options.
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
        noise_by: Literal["position", "key"] = "position",
    ) -> None:
        if not isinstance(pipe, Pipe):
            raise RecipeError(f"a Loader takes a Pipe, not {type(pipe).__name__}. Use lp.from_dataset(dataset).")
        for name, value in {"on_error": on_error, "noise_by": noise_by}.items():
            if value not in _CHOICES[name]:
                raise RecipeError(f"{name} cannot be {value!r}. {suggest(value, _CHOICES[name])}")
        self.noise_by = noise_by
        if min(num_workers, timeout, max_errors or 0, fixed_epoch or 0) < 0 or prefetch_factor == 0:
            raise RecipeError("num_workers, timeout, max_errors and fixed_epoch start at 0, prefetch_factor at 1.")
        self.pipe, self.seed, self.on_error, self.max_errors = (pipe, operator.index(seed), on_error, max_errors)
        spare = 0 if on_error == "raise" else math.inf if max_errors is None else max_errors
        plan = compile(pipe, self.seed, fixed_epoch, spare=spare)
        self._ranks = Ranks(rank, world_size, process_group)
        self._position = Position(plan, self._ranks)
        self._stages = TrainerStages(plan)
        self._workers, self._profile = num_workers, profile
        self._expected: object  # where the workers are going on from, so that a pass that starts there takes over
        self._use(plan)
        self._reported: set[int] = set()
        self._compared = False
        self._bad: set[tuple[int, str | None]] = set()
        self.stats = Stats(missing=sum(built.context.dropped for built in self._plan.tables))
        construct(
            self,
            EpochSize(plan.samples),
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
        if state_dict == {}:  # which torchdata takes for no state
            return
        try:
            state, plan = states.decode(state_dict, self._plan)
        except states.Misfit:
            if strict:
                raise
            plan, (state, passed) = self._plan, states.next_epoch(state_dict, self._plan)
            self.stats.dropped += passed
        if plan is not self._plan:
            self.close()
            self._use(plan)
            self.dataset.samples = plan.samples
        self.stats.dropped += self._position.restore(state)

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
        self._position.ticket = self._expected = None
        self._executor.stop()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_expected": None}  # a copy has its own workers

    def _use(self, plan: Plan) -> None:
        self._plan = self._position.plan = plan
        self._fingerprint = plan.fingerprint
        self._expected = None
        self._runner = Runner.of(plan, replaces=self.on_error == "replace", by_key=self.noise_by == "key")
        self._executor: Executor = InlineExecutor(self._runner, self._profile)
        if self._workers:
            self._executor = ProcessExecutor(self._runner, WorkerOptions(self._workers), self._profile)

    def _decoded(self, saved: Mapping[str, Any]) -> states.State:
        state, plan = states.decode(saved, self._plan)
        if plan is not self._plan:
            raise StateError("the state's run began under another release's rules. Call load_state_dict(state) first.")
        return state

    def _task_at(self, epoch: int, step: int, rank: int | None, saved: Mapping[str, Any] | None) -> Task:
        state = None if saved is None else self._decoded(saved)
        cursor = self._position.at(operator.index(epoch), operator.index(step), state)
        return next(self._position.tasks(cursor, None if rank is None else Ranks(rank, self.world_size, None)()))

    def _make(self, task: Task) -> Any:
        where = self._stages.resolve()
        made, copied = self._stages.begin(where, task, self._runner(task))
        return self._stages.finish(where, task, made.batch, copied)

    def _batches(self, count: int) -> Iterator[Any]:
        where, world = self._stages.resolve(), self._ranks()
        if self._expected != (self._position.cursor, where, world, os.getpid()):
            self._start(where)
        for left in range(count, 0, -1):
            yield self._next(where, world, last=left == 1)

    def _start(self, where: Devices) -> None:
        executor, position = self._executor, self._position
        if isinstance(executor, ProcessExecutor):
            # The seed of the workers' global generators must not repeat on another rank or after a resume.
            seed = key_of(self.seed, self.rank, self.epoch, self.step)
            options = self.prefetch_factor, self.timeout, self.multiprocessing_context, self.worker_init_fn
            executor.options = WorkerOptions(self._workers, *options, seed)
            if not self.persistent_workers:
                executor.stop()
        self._expected = None
        executor.start(
            position.tasks(position.cursor, onwards=self.persistent_workers), partial(self._stages.begin, where)
        )

    def _next(self, where: Devices, world: World, last: bool) -> Any:
        self._expected, start = None, time.perf_counter()
        task, result = self._executor.next()
        if result.error is not None:
            raise result.error
        stats, (made, copied) = self.stats, result.value
        stats.wait_seconds += time.perf_counter() - start
        note_bad(stats, self._bad, made.bad, self.max_errors)
        with recording(result.costs):
            batch = self._stages.finish(where, task, made.batch, copied)
        add_costs(stats, result.costs or {})
        if last and self._workers and not self.persistent_workers:
            self._executor.stop()
        stats.steps += 1
        stats.samples += len(task.positions)
        stats.padded += task.padding
        stats.replaced += made.replaced
        stats.dropped += self._position.advance(task.step, last)
        if self.persistent_workers:
            self._expected = self._position.cursor, where, world, os.getpid()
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
