"""The loader that users hold."""

import operator
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Literal

import torch
from torchdata.stateful_dataloader import StatefulDataLoader

from ..errors import RecipeError, warn
from ..execute.executor import Job, Task, as_it_is, start_worker
from ..execute.trainer_stages import TrainerStages, fold_cast
from ..messages import suggest
from ..order.schedule import Cursor
from ..pipe import Pipe
from ..plan.plan import Plan, World
from . import state as states
from .compat import DataLoaderCompat
from .iterator import Pass
from .position import Position
from .ranks import Ranks
from .replay import SampleKey, keys_of
from .stats import Stats
from .workers import Feed, Workers

_ON_ERROR = ("raise", "replace")
_WARN_ABOVE = 0.01  # of an epoch, padded or dropped


class Loader(DataLoaderCompat, StatefulDataLoader):  # type: ignore[misc]
    """Batches of `pipe`, split between ranks, that resume exactly from `state_dict()`.

    `rank` and `world_size` default to those of `process_group`, of torch.distributed, then of the launcher's
    environment. With `on_error="replace"`, another sample of its bucket stands in for a bad one, up to
    `max_errors` distinct bad samples. `fixed_epoch` gives every pass that epoch's order and noise, for
    validation. `profile` records each stage's time and bytes in `stats`. The rest are torch's options.
    """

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
        dtypes, after = fold_cast(pipe._chain.after)
        self._plan = Plan(pipe, self.seed, fixed_epoch, dtypes)
        self._delivery = TrainerStages(after, self._plan.runner.streams[0], self.seed)
        self._ranks = Ranks(rank, world_size, process_group)
        self._position = Position(self._plan, self._ranks)
        self._workers = Workers(Job(self._plan.runner, on_error == "replace", profile), num_workers)
        self._reported: set[int] = set()
        self._compared = False
        self.stats = Stats(missing=pipe._tables.dropped)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*set_vital")
            try:
                super().__init__(
                    self._workers.job,
                    batch_size=None,
                    sampler=self._workers.feed,
                    collate_fn=as_it_is,
                    num_workers=num_workers,
                    prefetch_factor=prefetch_factor if num_workers else None,
                    persistent_workers=persistent_workers and num_workers > 0,
                    timeout=timeout if num_workers else 0,
                    multiprocessing_context=multiprocessing_context if num_workers else None,
                    worker_init_fn=partial(start_worker, worker_init_fn),
                    generator=torch.Generator().manual_seed(self.seed % 2**63),  # else it draws from the global one
                    snapshot_every_n_steps=None,
                )
            except AttributeError as error:  # its last line calls a function that torch is retiring
                if "set_vital" not in str(error):
                    raise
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
        return Pass(self)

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
        return self._make(self._task(self._position.upcoming(), None))

    def keys_at(
        self, epoch: int, step: int, *, rank: int | None = None, state: Mapping[str, Any] | None = None
    ) -> list[SampleKey]:
        """The samples of any step, on `rank` (default: this one), as if this loader had loaded `state`.

        It opens no file, unless `on_error="replace"` makes it find out which samples stood in.
        """
        runner, picks = self._plan.runner, self._plan.runner.pick(*self._task_at(epoch, step, rank, state))
        if self.on_error == "replace":
            runner.batch(picks, replaced=[])
        return keys_of(runner, picks)

    def batch_at(
        self, epoch: int, step: int, *, rank: int | None = None, state: Mapping[str, Any] | None = None
    ) -> Any:
        """The batch of any step, bit for bit. The arguments are those of `keys_at`."""
        return self._make(self._task_at(epoch, step, rank, state))

    def close(self) -> None:
        """Stop the workers now. Batches stay valid, and another pass starts new workers."""
        self._position.restores += 1
        self._workers.stop()

    @property
    def _index_sampler(self) -> Feed:
        return self._workers.feed

    def _task_at(self, epoch: int, step: int, rank: int | None, saved: Mapping[str, Any] | None) -> Task:
        state = None if saved is None else states.decode(saved, self._plan)
        return self._task(self._position.at(operator.index(epoch), operator.index(step), state), rank)

    def _task(self, cursor: Cursor, rank: int | None) -> Task:
        world = self._ranks() if rank is None else Ranks(rank, self.world_size, None)()
        epoch = self._plan.epoch_of(cursor.epoch)
        step, _ = next(self._position.schedule().walk(cursor, epoch))
        return Task(epoch, step.bucket, step.share(*world))

    def _make(self, task: Task) -> Any:
        runner, device = self._plan.runner, self._delivery.device()
        batch = runner.batch(runner.pick(*task), replaced=[] if self.on_error == "replace" else None)
        return self._delivery.finish(self._delivery.begin(batch, task, device), task, device)

    def _announce(self) -> None:
        """At the start of a pass, when the ranks are known for sure."""
        self._report_losses()
        if not self._compared:
            kind = " ".join(stage.stage_name() + getattr(stage, "side", "") for stage in self.pipe.stages)
            batch = {"the batch size": sorted(set(self._plan.sizes)), "drop_last": self._plan.drop_last}
            self._compared = self._ranks.compare(kind, self._plan.fingerprint | batch)

    def _report_losses(self) -> None:
        world: World = self._ranks()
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
