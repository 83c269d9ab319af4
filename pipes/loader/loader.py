"""Defines `Loader`, which gives a trainer the batches of a pipe."""

import math
import operator
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal, cast

from ..core.bad_files import BadFilePolicy
from ..errors import RecipeError
from ..execute.driver import BatchDriver
from ..execute.processes import WorkerOptions, construct
from ..execute.runner import Runner, Task
from ..execute.trainer_stages import TrainerStages
from ..integrations.base import BaseLoader
from ..messages import suggest
from ..order.hashing import key_of
from ..order.schedule import Cursor
from ..pipe import Pipe
from ..plan import Plan, compile
from ..storage import paths
from ..stored.ledger import Ledger
from ..stored.rules import ACCUMULATION
from ..stored.state import SavedState, StateMismatch, UnsafeChange, parse_state
from ..tracebacks import short_tracebacks
from .changes import write_snapshots
from .compat import EpochSize, reject_torch_options
from .iterator import EpochIterator
from .position import Position, Segment
from .ranks import Ranks, World
from .replay import SampleKey, keys_of
from .resuming import Resumer
from .stats import Stats, add_costs, count_bad_samples, warn_of_losses

Place = tuple[int, int]  # the epoch whose order is used, and the batch in it

_CHOICES = {
    "on_error": ("raise", "replace"),
    "noise_by": ("position", "key"),
    "on_change": ("raise", "continue", "next_epoch"),
}


class Loader(BaseLoader):
    """Yields the batches of `pipe`, split between ranks, and resumes exactly from `state_dict()`.

    `rank` and `world_size` default to those of `process_group`, of torch.distributed, then of the launcher's
    environment. With `on_error="replace"`, another sample of its bucket replaces a bad one, up to
    `max_errors` distinct bad samples. `fixed_epoch` gives every pass that epoch's order and noise. By default
    it is 0 for the val or test side of a `split`, and otherwise None. With `noise_by="key"` a sample keeps its noise
    when others are added or removed. `profile` records each stage's time and bytes in `stats`.

    `accumulate` is the number of batches in one of the trainer's optimizer steps. Those steps are then the same on
    every cluster with the same `world_size * accumulate`. It is 1 by default, but the integrations with training
    frameworks take it from the trainer, and the data-parallel ranks too.

    `on_change` says what to do with a state whose data has changed: "raise", start the "next_epoch", or "continue" at
    its step with the samples that were not seen yet. Continuing needs a `ledger`, a folder or URL in which the loader
    keeps a small snapshot of each version of the data. The other options are torch's.
    """

    @short_tracebacks
    @reject_torch_options
    def __init__(
        self,
        pipe: Pipe,
        *,
        num_workers: int = 0,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        process_group: Any = None,
        accumulate: int | None = None,
        on_error: Literal["raise", "replace"] = "raise",
        max_errors: int | None = 100,
        fixed_epoch: int | Literal["auto"] | None = "auto",
        profile: bool = False,
        prefetch_factor: int | None = None,
        persistent_workers: bool = True,
        timeout: float = 0,
        multiprocessing_context: Any = None,
        worker_init_fn: Callable[[int], None] | None = None,
        noise_by: Literal["position", "key"] = "position",
        ledger: paths.PathLike | None = None,
        on_change: Literal["raise", "continue", "next_epoch"] = "raise",
    ) -> None:
        if not isinstance(pipe, Pipe):
            raise RecipeError(f"a Loader takes a Pipe, not {type(pipe).__name__}. Use lp.from_dataset(dataset).")
        for name, value in {"on_error": on_error, "noise_by": noise_by, "on_change": on_change}.items():
            if value not in _CHOICES[name]:
                raise RecipeError(f"{name} cannot be {value!r}. {suggest(value, _CHOICES[name])}")
        if on_change == "continue" and ledger is None:
            raise RecipeError("on_change='continue' needs a ledger. Give ledger= a folder beside the checkpoints.")
        counts = num_workers, timeout, max_errors, None if fixed_epoch == "auto" else fixed_epoch
        if any(count is not None and count < 0 for count in counts) or prefetch_factor == 0:
            raise RecipeError("num_workers, timeout, max_errors and fixed_epoch start at 0, prefetch_factor at 1.")
        self.pipe, self.seed, self.noise_by = pipe, operator.index(seed), noise_by
        self.on_error, self.max_errors, self.on_change = on_error, max_errors, on_change
        budget = 0 if on_error == "raise" else math.inf if max_errors is None else max_errors
        plan = compile(pipe, self.seed, fixed_epoch, BadFilePolicy(budget=budget, drop=ledger is not None))
        self._ranks = Ranks(rank, world_size, process_group)
        self._position: Position = Position(plan, self._ranks, accumulate)
        self._given_accumulate = accumulate
        self._stages = TrainerStages(plan)
        opened = None if ledger is None else Ledger(ledger, plan.sources[0].storage)
        if opened is not None:
            write_snapshots(opened, plan)
        self._resumer = Resumer(plan, opened, on_change == "continue", budget)
        self._workers, self._profile = num_workers, profile
        self._prefetching: object  # where the workers are up to, so that a pass from there keeps their batches
        self._use(plan)
        self._reported_world_sizes: set[int] = set()
        self._has_compared_ranks = False
        self._compared_place: Place | None = None  # how far the loader has come in a pass whose start was compared
        self._bad_samples: set[tuple[int, str | None]] = set()
        self.stats = Stats(missing=sum(built.context.dropped for built in plan.tables))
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
        self._expose_sampler()
        if (rank is None) == (world_size is None):  # a later process group may supply a missing one
            self._report_losses()

    @property
    def epoch(self) -> int:
        """The epoch that the run has reached, which is the one in which a saved state resumes."""
        return self._position.cursor.epoch

    @property
    def step(self) -> int:
        """The number of batches delivered in this epoch. A pass that restarts, as in validation, resets it."""
        return self._position.step

    @property
    def global_step(self) -> int:
        """The number of batches delivered in the run, over all epochs, as `seek` counts them."""
        return self._position.global_step

    @property
    def accumulate(self) -> int:
        return self._position.trainer_accumulate

    @property
    def rank(self) -> int:
        return self._ranks().rank

    @property
    def world_size(self) -> int:
        return self._ranks().size

    def __len__(self) -> int:
        """Return the number of batches that this rank gets in one epoch."""
        return self._position.epoch_length()

    def __iter__(self) -> Iterator[Any]:
        return EpochIterator(self._position, self._check_ranks, self._batches)

    def forever(self) -> Iterator[Any]:
        """Yield batches from the current position through all later epochs, for a loop that counts steps."""
        self._check_caller("forever")
        while True:
            yield from self

    def follow_trainer(
        self,
        *,
        accumulate: int | None = None,
        argument: str = "accumulate",
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        """Take a trainer's accumulation, which it calls `argument`, and its data-parallel rank and size.

        The loader's own arguments come first. Integrations call this before the trainer measures an epoch.
        """
        given, ranks = self._given_accumulate, self._ranks
        if accumulate is not None and given not in (None, 1, accumulate):
            raise RecipeError(
                f"the loader has accumulate={given}, but the trainer has {argument}={accumulate}. Leave accumulate "
                "out, and the loader takes the trainer's."
            )
        if rank is not None and world_size is not None:
            ranks = replace(ranks, data_parallel=World(rank, world_size))
        accumulate = given or accumulate or self.accumulate
        if (ranks, accumulate) != (self._ranks, self.accumulate):
            self._ranks, self._prefetching = ranks, None
            self._position.replan(ranks, accumulate)

    def set_epoch(self, epoch: int) -> None:
        """Move to the start of `epoch`, unless the loader is in it. Epochs also advance without this."""
        self._position.set_epoch(operator.index(epoch))

    def seek(self, step: int) -> None:
        """Resume after `step` batches, counted over all epochs. Use it for a checkpoint without a loader state."""
        self._position.seek(operator.index(step))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last whole optimizer step received. It is the same on every rank."""
        position = self._position
        size = position.size(position.cursor)
        return SavedState(position.state, self._fingerprint, self._plan.rules, position.segment_name, size).encode()

    @short_tracebacks
    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Resume from a state. With `strict=False`, changed data or a lost ledger starts the next epoch."""
        if state_dict == {}:  # torchdata treats this as no state
            return
        saved = parse_state(state_dict)
        try:
            state, plan, segment, skipped = self._resumer.resume(saved, self._position.segment)
        except StateMismatch as mismatch:
            if strict and (self.on_change != "next_epoch" or isinstance(mismatch, UnsafeChange)):
                raise
            state, plan, segment, skipped = self._resumer.next_epoch(saved, mismatch)
        if saved.rules < ACCUMULATION <= plan.rules and state.before:  # its earlier steps were single batches
            state = replace(state, before=math.ceil(state.before / self.accumulate))
        if plan is not self._plan or segment is not self._position.segment:
            self.close()
            self._use(plan, segment)
            self.dataset.samples = plan.samples
        self.stats.dropped += skipped + self._position.restore(state)

    @short_tracebacks
    def peek(self) -> Any:
        """Return the first batch of the next pass, made in this process. The position does not change."""
        return self._driver.make(next(self._position.tasks(self._position.upcoming())))

    @short_tracebacks
    def keys_at(
        self, epoch: int, step: int, *, rank: int | None = None, state: Mapping[str, Any] | None = None
    ) -> list[SampleKey]:
        """Return the samples of any step, on `rank` (default: this one), as if this loader had loaded `state`.

        It opens no file, unless `on_error="replace"` makes it find out which samples were replaced.
        """
        indices = self._runner.pick(self._task_at(epoch, step, rank, state))
        if self._runner.replaces:
            self._runner.batch(indices)
        return keys_of(self._runner, indices)

    @short_tracebacks
    def batch_at(
        self, epoch: int, step: int, *, rank: int | None = None, state: Mapping[str, Any] | None = None
    ) -> Any:
        """Return the batch of any step, bit for bit. The arguments are those of `keys_at`."""
        return self._driver.make(self._task_at(epoch, step, rank, state))

    def close(self) -> None:
        """Stop the workers now. Batches stay valid, and another pass starts new workers."""
        self._position.token = self._prefetching = None
        self._driver.stop()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_prefetching": None}  # a copy starts new workers

    def _use(self, plan: Plan, segment: Segment | None = None) -> None:
        self._plan = self._position.plan = plan
        self._position.segment, self._fingerprint = segment, plan.fingerprint
        self._prefetching = None
        self._runner = Runner.of(
            plan, self.on_error == "replace", self.noise_by == "key", segment.order if segment else None
        )
        self._driver = BatchDriver(self._runner, self._stages, self._profile)

    def _task_at(self, epoch: int, step: int, rank: int | None, saved: Mapping[str, Any] | None) -> Task:
        position = self._position
        if saved is not None:
            parsed = parse_state(saved)
            position = position.restored_to(self._resumer.for_replay(parsed, position), parsed.rules)
        state = position.at(operator.index(epoch), operator.index(step))
        return next(position.tasks(state, None if rank is None else Ranks(rank, self.world_size, None)()))

    def _batches(self, count: int) -> Iterator[Any]:
        context = self._stages.resolve(), self._ranks(), os.getpid()
        if self._prefetching != (self._position.state, context):
            self._start_workers()
        start = self._place()
        # One rank may iterate again by itself after an error, so a pass that only continues is not compared.
        is_compared = self.step > 0 and start == self._compared_place
        for left in range(count, 0, -1):
            if not is_compared and (left < count or left == 1):  # one rank may also inspect a first batch by itself
                identity = self._kind(), self.seed, self._fingerprint["keys"], self._position.state.batch
                self._ranks.compare_positions(identity, *start)
                self._compared_place, is_compared = self._place(), True
            self._prefetching = None
            yield self._next_batch(context, is_last=left == 1, is_compared=is_compared)

    def _place(self) -> Place:
        return self._plan.epoch_of(self.epoch), self.step

    def _start_workers(self) -> None:
        # The seed of the workers' global generators must not repeat on another rank or after a resume.
        seed = key_of(self.seed, self.rank, self.epoch, self.step)
        options = self.prefetch_factor, self.timeout, self.multiprocessing_context, self.worker_init_fn
        if self._workers and not self.persistent_workers:
            self._driver.stop()
        self._prefetching = None
        tasks = self._position.tasks(self._position.state, onwards=self.persistent_workers)
        self._driver.start(tasks, WorkerOptions(self._workers, *options, seed))

    def _next_batch(self, context: object, is_last: bool, is_compared: bool) -> Any:
        result, stats = self._driver.next(), self.stats
        stats.wait_seconds += result.wait_seconds
        count_bad_samples(stats, self._bad_samples, result.bad, self.max_errors)
        add_costs(stats, result.costs or {})
        if is_last and self._workers and not self.persistent_workers:
            self._driver.stop()
        stats.steps += 1
        stats.samples += result.task.samples
        stats.padded += result.task.padding
        stats.replaced += result.replaced
        stats.dropped += self._position.advance(cast(Cursor, result.task.after), is_last)
        if is_compared:
            self._compared_place = self._place()
        if self.persistent_workers:
            self._prefetching = self._position.state, context
        return result.batch

    def _check_ranks(self) -> None:
        """Report losses and compare the ranks. It runs at the start of a pass, when the world size is certain."""
        self._report_losses()
        if not self._has_compared_ranks:
            settings = {
                "the batch size": sorted(set(self._plan.sizes)),
                "accumulate": self.accumulate,
                "drop_last": self._plan.drop_last,
                "the schedule": self._position.schedule().name,
                "segment": self._position.segment_name,
            }
            self._has_compared_ranks = self._ranks.compare(self._kind(), self._fingerprint | settings)

    def _kind(self) -> str:
        return " ".join(stage.stage_name() + getattr(stage, "side", "") for stage in self.pipe.stages)

    def _report_losses(self) -> None:
        if (size := self._position.planned_ranks) not in self._reported_world_sizes:
            self._reported_world_sizes.add(size)
            warn_of_losses(self._position.schedule(), self._position.accumulate)
