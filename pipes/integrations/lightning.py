"""Adapts a `Loader` to Lightning, through a callback that an entry point adds to every `Trainer`.

Programs that have no `Loader` import this too. So it imports no heavy part of the library, and the callback changes
nothing until it meets a loader or a loader's state.
"""

import contextlib
import functools
import importlib
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..errors import RecipeError, StateError
from . import lightning_loop as fit_loop
from .lightning_loop import Progress

if TYPE_CHECKING:
    from .base import BaseLoader

_KEY = "latentpipes"  # in the checkpoint, and in a loader's state
_ARGUMENT = "accumulate_grad_batches"


def lightning_callback(package: str = "lightning.pytorch") -> Any:
    """Return the callback, for a program that uses latentpipes without installing it and so has no entry point."""
    return _callback_class(package)()


pytorch_lightning_callback = functools.partial(lightning_callback, "pytorch_lightning")


@functools.cache
def _callback_class(package: str) -> type:
    """Derive the callback's class from the `Callback` of `package`, since each package accepts only its own."""
    members = {"__reduce__": lambda _: (lightning_callback, (package,))}  # ddp_spawn pickles it before the run
    return type("LoaderCallback", (_LoaderHooks, importlib.import_module(package).Callback), members)


def _is_loader(data: object) -> bool:
    return hasattr(type(data), "follow_trainer")


def _is_iterator_of_loader(data: object) -> bool:
    frame = data.gi_frame if inspect.isgenerator(data) else None
    module = frame.f_globals.get("__name__", "") if frame else type(data).__module__
    return bool(module.startswith(f"{__name__.partition('.')[0]}.loader."))


@dataclass
class _Resume:
    """What a checkpoint asks of the loaders and the loop, until training starts."""

    progress: Progress
    states: list[dict[str, Any]]  # none if another kind of loader was saved
    unsaved: int  # the batches at the end of those states whose gradients the checkpoint lacks
    is_ending_epoch: bool
    may_be_ahead: bool = False  # whether those states may have one more batch, which Lightning had yet to count
    restored: int = 0  # the number of loaders so far


class _LoaderHooks:
    """Gives loaders the trainer's ranks and accumulation, and resumes both at the last whole optimizer step."""

    def __init__(self) -> None:
        self._is_active = False  # whether the trainer trains on a Loader
        self._accumulate = 0  # the trainer's, when it measured the loaders
        self._checkpoint: dict[str, Any] | None = None  # what a checkpoint written now would get
        self._steps: object = None  # the trainer's count of steps at that point
        self._resume: _Resume | None = None

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        # No hook runs between train_dataloader() and len(), but the strategy is shown each loader there.
        self._is_active, process = False, trainer.strategy.process_dataloader
        if not isinstance(process, _ShowLoaders):  # the user may have added a second callback
            trainer.strategy.process_dataloader = _ShowLoaders(functools.partial(self._attach, trainer), process)

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        if isinstance(trainer.strategy.process_dataloader, _ShowLoaders):
            del trainer.strategy.process_dataloader

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self.teardown(trainer, module, "")

    def _attach(self, trainer: Any, loader: Any) -> None:
        if not _is_loader(loader):
            if trainer.training and _is_iterator_of_loader(loader):
                raise RecipeError(
                    "Lightning does not save the state of iter(loader) or loader.forever(). Give it the loader itself."
                )
            return
        if trainer.training and not (trainer.global_step or trainer.current_epoch) and loader.is_partly_used:
            loader.seek(0)  # the user has looked at a batch, or tried another trainer
        ranks = trainer.distributed_sampler_kwargs or {}
        loader.follow_trainer(rank=ranks.get("rank"), world_size=ranks.get("num_replicas"))
        if not trainer.training:
            return
        self._is_active, self._accumulate = True, trainer.accumulate_grad_batches
        loader.sampler.has_callback, loader.sampler.resumed_epoch = True, None
        if trainer.lightning_module.automatic_optimization:
            loader.follow_trainer(accumulate=self._accumulate, argument=_ARGUMENT)
        if (resume := self._resume) is None:
            return
        if not resume.states:
            fit_loop.discard_saved_states(trainer.fit_loop)
        # estimated_stepping_batches builds the loader of epoch 0, which a reload may replace with other data.
        if not trainer.reload_dataloaders_every_n_epochs or trainer.current_epoch or not resume.progress.epoch:
            self._restore(trainer, loader, resume)

    # Saving

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if self._is_active and self._steps != _count_steps(trainer):
            self._record(trainer, fit_loop.current_progress(trainer.fit_loop))

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        if self._is_active and trainer.fit_loop.epoch_loop.batch_progress.is_last_batch:  # even without a step
            self._record(trainer, fit_loop.current_progress(trainer.fit_loop))

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if self._steps is not None:
            self.on_train_batch_end(trainer)  # an earlier callback may be saving from that hook
        if self._checkpoint is not None:
            checkpoint[_KEY] = self._checkpoint

    def _record(self, trainer: Any, progress: Progress) -> None:
        states = [loader.state_dict() for loader in _loaders(trainer)]
        self._checkpoint, self._steps = {**progress._asdict(), "states": states}, _count_steps(trainer)

    # Resuming

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        saved = (checkpoint.get("loops") or {}).get("fit_loop", {})
        if trainer.state.fn != "fit" or "epoch_loop.automatic_optimization.optim_progress" not in saved:
            return
        self._checkpoint, self._steps = checkpoint.get(_KEY), None
        states = saved["state_dict"].get("combined_loader", [])
        if self._checkpoint is None:  # from release 0.2, or from another kind of loader
            progress, unsaved = fit_loop.saved_progress(saved, trainer.accumulate_grad_batches)
            ours = [state for state in states if _is_state(state)]
        else:
            progress, unsaved = Progress(*(self._checkpoint[name] for name in Progress._fields)), 0
            ours = self._checkpoint["states"]
        may_be_ahead = self._checkpoint is None and fit_loop.is_between_batches(saved)
        self._resume = _Resume(progress, ours, unsaved, fit_loop.is_ending_epoch(saved, progress), may_be_ahead)
        if ours:
            saved["state_dict"]["combined_loader"] = [{} if _is_state(state) else state for state in states]
            if not self._resume.is_ending_epoch:  # now, or Lightning stops if it counts a last epoch as complete
                saved["epoch_progress"] = fit_loop.epoch_counters(progress)

    def _restore(self, trainer: Any, loader: "BaseLoader", resume: _Resume) -> None:
        epoch, batches, _ = resume.progress
        is_epoch_start = not batches and not resume.is_ending_epoch
        states, resume.restored = resume.states[resume.restored :], resume.restored + 1
        if states and not (is_epoch_start and trainer.reload_dataloaders_every_n_epochs):
            try:
                loader.load_state_dict(states[0])
            except StateError as error:
                raise StateError(str(error).replace("pass strict=False", "give on_change='next_epoch'")) from None
            is_ahead = resume.may_be_ahead and (loader.epoch, loader.step) == (epoch, batches + resume.unsaved + 1)
            loader.rewind(resume.unsaved + (is_ahead and len(resume.states) == 1))
        elif not batches:
            loader.seek(epoch * len(loader))
        elif not loader.global_step:
            raise StateError(
                f"the checkpoint is from batch {batches:,} of epoch {epoch}, and has no state of this loader. To take "
                f"the run over at that place, call loader.seek({epoch * len(loader) + batches}) before trainer.fit."
            )

    def on_train_start(self, trainer: Any, module: Any) -> None:
        resume, self._resume, loop = self._resume, None, trainer.fit_loop
        if not self._is_active:
            self._checkpoint = None
            return
        if loop.max_batches == math.inf:
            raise RecipeError(
                "Lightning fetches a batch ahead when one of its training loaders has no length, and a resume would "
                "lose that batch. Give every loader a __len__, or combine the data with lp.mix."
            )
        if (resume := resume or self._rest_of_last_fit(trainer)) is None:
            self._record(trainer, Progress(trainer.current_epoch, 0, loop.epoch_loop.batch_progress.total.ready))
            return
        if not hasattr(loop, "update_restart_stage"):
            raise StateError("Lightning before 2.5 skips batches when it resumes. Upgrade it.")
        if not resume.restored:  # the loaders were built before the checkpoint was read
            for loader in _loaders(trainer):
                self._restore(trainer, loader, resume)
            fit_loop.measure_again(loop)
        self._resume_loop(trainer, resume)

    def _rest_of_last_fit(self, trainer: Any) -> _Resume | None:
        """Go on if the last `fit` stopped within an epoch of the same data. Lightning counts that epoch as done."""
        if (last := self._checkpoint) and last["batches"] and len(last["states"]) == len(_loaders(trainer)):
            resume = _Resume(Progress(*(last[name] for name in Progress._fields)), last["states"], 0, False)
            with contextlib.suppress(StateError):
                for loader in _loaders(trainer):
                    self._restore(trainer, loader, resume)
                fit_loop.measure_again(trainer.fit_loop)
                return resume
        return None

    def _resume_loop(self, trainer: Any, resume: _Resume) -> None:
        loop, loaders, progress = trainer.fit_loop, _loaders(trainer), resume.progress
        if progress.batches:
            for callback in trainer.callbacks:  # Lightning does not repeat the hook that sets an epoch's accumulation
                if hasattr(callback, "get_accumulate_grad_batches"):
                    setattr(trainer, _ARGUMENT, callback.get_accumulate_grad_batches(progress.epoch))
            self._follow_accumulation(trainer)
        # Lightning ends an epoch by its count of batches, so after another batch size that count must change too.
        leader = next((loader for loader in loaders if len(loader) == loop.max_batches), None)
        batches = len(leader) - leader.batches_left() if leader and progress.batches else progress.batches
        if progress.batches and (batches >= loop.max_batches or (leader and leader.epoch > progress.epoch)):
            loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
            progress, batches = Progress(progress.epoch + 1, 0, progress.total), 0
        if resume.is_ending_epoch:
            fit_loop.skip_to_end_of_epoch(loop)
        else:
            fit_loop.resume_at(loop, progress, batches)
        loop.epoch_loop.val_loop.batch_progress.reset_on_run()  # an interrupted validation starts again
        for loader in loaders:
            loader.sampler.resumed_epoch = progress.epoch - (not progress.batches)
            if progress.batches and loader.epoch > progress.epoch and not fit_loop.repeats_short_loaders(loop):
                loader.set_epoch(progress.epoch)  # it has ended before a longer one, so its next pass is empty
        self._record(trainer, progress)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        if self._is_active:
            self._follow_accumulation(trainer)
            for loader in _loaders(trainer) if fit_loop.repeats_short_loaders(trainer.fit_loop) else ():
                loader.set_cycled_epoch(trainer.current_epoch, trainer.fit_loop.max_batches)

    def _follow_accumulation(self, trainer: Any) -> None:
        if self._accumulate != trainer.accumulate_grad_batches:
            fit_loop.measure_again(trainer.fit_loop)


@dataclass
class _ShowLoaders:
    """Replaces a strategy's `process_dataloader` during a run, and shows each loader to the callback first."""

    attach: Callable[[Any], None]
    process: Callable[[Any], Any]

    def __call__(self, loader: Any) -> Any:
        self.attach(loader)
        return self.process(loader)


def _loaders(trainer: Any) -> list["BaseLoader"]:
    return list(filter(_is_loader, fit_loop.training_data(trainer.fit_loop)))


def _is_state(state: object) -> bool:
    return isinstance(state, dict) and _KEY in state


def _count_steps(trainer: Any) -> tuple[int, int]:
    """Return a value that changes when the weights hold the batches so far. Manual optimization may not count steps."""
    is_uncounted = not (trainer.lightning_module.automatic_optimization or trainer.global_step)
    return trainer.global_step, is_uncounted and trainer.fit_loop.epoch_loop.batch_progress.total.processed
