"""The loader that users hold."""

import math
import operator
import os
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Literal, cast

from torchdata.stateful_dataloader import StatefulDataLoader

from ..core.table import RECORD
from ..errors import RecipeError, StateError
from ..execute.executor import Executor, InlineExecutor
from ..execute.processes import ProcessExecutor, WorkerOptions, construct
from ..execute.runner import Runner, Task
from ..execute.trainer_stages import Devices, TrainerStages
from ..messages import suggest
from ..order.hashing import key_of
from ..order.schedule import Cursor
from ..pipe import Pipe
from ..plan import Plan, compile
from ..storage import paths
from ..tensors.timing import recording
from . import snapshots
from . import state as states
from .compat import DataLoaderCompat, EpochSize, refuse_torch_options
from .iterator import EpochIterator
from .ledger import Ledger
from .losses import warn_of_losses
from .position import Position, Segment
from .ranks import Ranks, World
from .replay import SampleKey, keys_of
from .resuming import Resuming
from .stats import Stats, add_costs, note_bad

_CHOICES = {
    "on_error": ("raise", "replace"),
    "noise_by": ("position", "key"),
    "on_change": ("raise", "continue", "next_epoch"),
}


class Loader(DataLoaderCompat, StatefulDataLoader):  # type: ignore[misc]
    """Batches of `pipe`, split between ranks, that resume exactly from `state_dict()`.

    `rank` and `world_size` default to those of `process_group`, of torch.distributed, then of the launcher's
    environment. With `on_error="replace"`, another sample of its bucket stands in for a bad one, up to
    `max_errors` distinct bad samples. `fixed_epoch` gives every pass that epoch's order and noise. By default
    it is 0 for the val or test side of a `split`, and otherwise None. With `noise_by="key"` a sample keeps its noise
    when others come or go. `profile` records each stage's time and bytes in `stats`.

    `on_change` says what a state of other data does: "raise", start the "next_epoch", or "continue" at its step with
    the samples that have not come yet. That needs a `ledger`, a folder or URL in which the loader keeps a small
    snapshot of each version of the data. The rest are torch's options.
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
        self.noise_by, self.on_change = noise_by, on_change
        if (
            min(num_workers, timeout, max_errors or 0, 0 if fixed_epoch == "auto" else fixed_epoch or 0) < 0
            or prefetch_factor == 0
        ):
            raise RecipeError("num_workers, timeout, max_errors and fixed_epoch start at 0, prefetch_factor at 1.")
        self.pipe, self.seed, self.on_error, self.max_errors = (pipe, operator.index(seed), on_error, max_errors)
        spare = 0 if on_error == "raise" else math.inf if max_errors is None else max_errors
        plan = compile(pipe, self.seed, fixed_epoch, spare=spare, drops_bad=ledger is not None)
        self._ranks = Ranks(rank, world_size, process_group)
        self._position = Position(plan, self._ranks)
        self._stages = TrainerStages(plan)
        book = None if ledger is None else Ledger(ledger, plan.sources[0].storage)
        if book is not None:
            snapshots.keep(book, plan)
        self._resuming = Resuming(plan, book, on_change == "continue", spare)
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
        """The epoch that the run has reached, and in which a state goes on."""
        return self._position.cursor.epoch

    @property
    def step(self) -> int:
        """The batches that this epoch has given. A pass that starts the epoch again, as in validation, resets it."""
        return self._position.cursor.step

    @property
    def global_step(self) -> int:
        """The batches of the run so far, over all epochs, as `seek` counts them."""
        return self._position.global_step

    @property
    def rank(self) -> int:
        return self._ranks().rank

    @property
    def world_size(self) -> int:
        return self._ranks().size

    def __len__(self) -> int:
        """The steps of a whole epoch."""
        self._check_caller()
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
        position = self._position
        return states.encode(position.state, self._plan, self._segment_name(), position.size(position.cursor))

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Resume. Where other data or a lost ledger would be an error, `strict=False` starts the next epoch."""
        if state_dict == {}:  # which torchdata takes for no state
            return
        saved = states.parse(state_dict)
        try:
            state, plan, segment = self._resuming(saved, self._position.segment)
        except states.StateMismatch as misfit:
            if strict and (self.on_change != "next_epoch" or isinstance(misfit, states.SplitChanged)):
                raise
            plan, segment = self._resuming.plan, None
            state, passed = states.next_epoch(saved, plan, misfit)
            self.stats.dropped += passed
        if plan is not self._plan or segment is not self._position.segment:
            self.close()
            self._use(plan, segment)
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

    def _use(self, plan: Plan, segment: Segment | None = None) -> None:
        self._plan = self._position.plan = plan
        self._position.segment, self._fingerprint = segment, plan.fingerprint
        self._expected = None
        self._runner = Runner.of(
            plan, self.on_error == "replace", self.noise_by == "key", segment.order if segment else None
        )
        self._executor: Executor = InlineExecutor(self._runner, self._profile)
        if self._workers:
            self._executor = ProcessExecutor(self._runner, WorkerOptions(self._workers), self._profile)

    def _decoded(self, saved: Mapping[str, Any]) -> states.State:
        parsed, segment = states.parse(saved), self._position.segment
        plan = self._resuming.plan.under(parsed.rules)
        has_new_keys = any(RECORD in built.table.data.column_names for built in self._resuming.plan.tables)
        same_rules = parsed.rules == self._plan.rules or (
            {parsed.rules, self._plan.rules} == {2, 3} and not has_new_keys
        )
        if not (same_rules and plan.fixed_epoch == self._plan.fixed_epoch) or parsed.segment not in (
            None,
            segment and segment.name,
        ):
            raise StateError(
                "the state's run began under another release's rules, or its data changed within the epoch. "
                "Call load_state_dict(state) first."
            )
        return Resuming(plan)(parsed, segment).state

    def _segment_name(self) -> str | None:
        segment = self._position.segment_of(self._position.cursor)
        return segment.name if segment else None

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
        stats.samples += task.samples
        stats.padded += task.padding
        stats.replaced += made.replaced
        stats.dropped += self._position.advance(cast(Cursor, task.after), last)
        if self.persistent_workers:
            self._expected = self._position.cursor, where, world, os.getpid()
        return batch

    def _announce(self) -> None:
        """At the start of a pass, when the ranks are known for sure."""
        self._report_losses()
        if not self._compared:
            kind = " ".join(stage.stage_name() + getattr(stage, "side", "") for stage in self.pipe.stages)
            batch: dict[str, Any] = {"the batch size": sorted(set(self._plan.sizes)), "drop_last": self._plan.drop_last}
            batch |= {"per_rank": bool(self._plan.chain.order.per_rank), "segment": self._segment_name()}
            self._compared = self._ranks.compare(kind, self._fingerprint | batch)

    def _report_losses(self) -> None:
        if (size := self.world_size) not in self._reported:
            self._reported.add(size)
            warn_of_losses(self._plan, size)
