"""Corrects Lightning's counters when it resumes from a checkpoint that it wrote as it left an epoch.

Such a checkpoint counts the epoch as done and still holds its count of batches. With `max_steps`, Lightning carries
that count into the next epoch, which it then ends early. It does the same where `max_steps` stopped it within an epoch,
whose rest is lost too. The loader gets the same calls as in a correct resume, so it must read the counters.
Where correcting them is not enough, the resume raises before it loses a batch.
"""

from typing import Any

from ..errors import StateError, warn


def resumed_epoch(loop: Any) -> int:
    """Correct the counters of Lightning's fit loop, and return the epoch that it is about to run."""
    epochs, batches, trainer = loop.epoch_progress, loop.epoch_loop.batch_progress, loop.trainer
    left = epochs.current.processed == epochs.current.started
    unfinished = _is_within_epoch(loop)
    if not hasattr(loop, "update_restart_stage"):
        if loop.restarting:
            _report_loss(loop, "Lightning before 2.5 can skip batches when it resumes.", "Upgrade it")
        return int(epochs.current.processed)
    if loop.restarting and left and not loop.epoch_loop.restarted_on_train_batch_end:  # Lightning handles that case
        for count in (epochs.current, epochs.total):
            count.ready = count.started
            count.completed = count.processed = count.started - unfinished
        if not unfinished:
            batches.reset_on_run()
        loop.update_restart_stage()
    if loop.restarting and unfinished and (lost := batches.current.processed % trainer.accumulate_grad_batches):
        _report_loss(
            loop,
            f"Lightning resumes {lost} batches into an optimizer step, and does not save their gradients.",
            "Resume from a checkpoint that was written right after a step, with the same accumulate_grad_batches",
        )
    if loop.resumed_on_epoch_end and unfinished:
        _report_skipped_batches(loop)
    return int(epochs.current.processed)


def check_last_epoch(loop: Any) -> None:
    """Raise if Lightning is about to end the run because it counts an interrupted last epoch as complete."""
    has_steps_left = not 0 <= loop.max_steps <= loop.trainer.global_step
    if _is_within_epoch(loop) and has_steps_left and 0 < loop.max_epochs <= loop.epoch_progress.current.processed:
        _report_skipped_batches(loop)


def check_epoch_length(loop: Any, length: int) -> None:
    """Raise if the restored run has longer epochs than Lightning measured before it loaded the state."""
    limit = loop.trainer.limit_train_batches
    if isinstance(limit, float) and limit == 1 and loop.max_batches < length:
        _report_loss(
            loop,
            f"Lightning would end each epoch after {loop.max_batches:,} batches, but the resumed run has {length:,}.",
            "Give the pipe the per_rank that the run began with; for a run of release 0.2, that is False unless you "
            "set it, and the loader needs accumulate=1",
        )


def check_epoch_fits(loop: Any, steps_left: int, restored: bool) -> None:
    """Raise if Lightning, which ends an epoch by counting batches, would end it before the loader does."""
    batches = loop.epoch_loop.batch_progress
    counted = max(loop.max_batches - batches.current.processed, 0)
    if counted < steps_left and (counted or not batches.is_last_batch):
        _report_loss(
            loop,
            f"Lightning would end this epoch after {counted:,} more batches, but {steps_left:,} are left.",
            "Change the global batch or the data only from a checkpoint that was written at an epoch's end"
            if restored
            else "It has loaded no loader state, as happens when trainer.estimated_stepping_batches is read. Give the "
            "Trainer max_steps with max_epochs=-1",
        )


def _is_within_epoch(loop: Any) -> bool:
    batches = loop.epoch_loop.batch_progress
    return bool(batches.current.processed > 0 and not batches.is_last_batch)


def _report_skipped_batches(loop: Any) -> None:
    done = loop.epoch_loop.batch_progress.current.processed
    _report_loss(
        loop,
        f"Lightning skips the rest of an epoch that was stopped after {done:,} batches.",
        "To resume there, give the Trainer the run's length as max_steps, with max_epochs=-1",
    )


def _report_loss(loop: Any, loss: str, fix: str) -> None:
    """Raise, unless the user has set Lightning to accept a checkpoint that does not fit."""
    if loop.trainer.lightning_module.strict_loading:
        raise StateError(f"{loss} {fix}. To accept the loss, set strict_loading = False on the LightningModule.")
    warn(loss)
