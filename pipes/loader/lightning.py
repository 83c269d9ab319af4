"""Sets Lightning's counts right when it resumes from a checkpoint that it wrote as it left an epoch.

Such a checkpoint counts the epoch as done and still holds its count of batches. With `max_steps`, Lightning carries
that count into the next epoch, which it then ends early. It does the same where `max_steps` stopped it within an epoch,
whose rest is lost too. The loader gets the same calls as in a sound resume, so it has to look at the counts.
Where correcting them is not enough, the resume raises before it loses a batch.
"""

from typing import Any

from ..errors import StateError, warn


def resumed_epoch(loop: Any) -> int:
    """The epoch that Lightning's fit loop is about to run, once its counts are mended."""
    epochs, batches, trainer = loop.epoch_progress, loop.epoch_loop.batch_progress, loop.trainer
    left = epochs.current.processed == epochs.current.started
    unfinished = batches.current.processed > 0 and not batches.is_last_batch
    if not hasattr(loop, "update_restart_stage"):
        if loop.restarting:
            _refuse(loop, "Lightning before 2.5 can skip batches when it resumes.", "Upgrade it")
        return int(epochs.current.processed)
    if loop.restarting and left and not loop.epoch_loop.restarted_on_train_batch_end:  # which it sets right itself
        for count in (epochs.current, epochs.total):
            count.ready = count.started
            count.completed = count.processed = count.started - unfinished
        if not unfinished:
            batches.reset_on_run()
        loop.update_restart_stage()
    if loop.restarting and unfinished and (lost := batches.current.processed % trainer.accumulate_grad_batches):
        _refuse(
            loop,
            f"Lightning resumes {lost} batches into an optimizer step, and does not save their gradients.",
            "Resume from a checkpoint that was written right after a step, with the same accumulate_grad_batches",
        )
    if loop.resumed_on_epoch_end and unfinished:
        _refuse_skipped_rest(loop)
    return int(epochs.current.processed)


def check_last_epoch(loop: Any) -> None:
    """Raise if Lightning is about to end the run because it counts an interrupted last epoch as complete."""
    batches = loop.epoch_loop.batch_progress
    unfinished = batches.current.processed > 0 and not batches.is_last_batch
    has_steps_left = not 0 <= loop.max_steps <= loop.trainer.global_step
    if unfinished and has_steps_left and 0 < loop.max_epochs <= loop.epoch_progress.current.processed:
        _refuse_skipped_rest(loop)


def check_epoch_fits(loop: Any, steps_left: int, restored: bool) -> None:
    """Raise if Lightning, which ends an epoch by its own count of batches, would end it before the loader does."""
    batches = loop.epoch_loop.batch_progress
    counted = max(loop.max_batches - batches.current.processed, 0)
    if counted < steps_left and (counted or not batches.is_last_batch):
        _refuse(
            loop,
            f"Lightning would end this epoch after {counted:,} more batches, but {steps_left:,} are left.",
            "Change the global batch or the data only from a checkpoint that was written at an epoch's end"
            if restored
            else "It has loaded no loader state, as happens when trainer.estimated_stepping_batches is read. Give the "
            "Trainer max_steps with max_epochs=-1",
        )


def _refuse_skipped_rest(loop: Any) -> None:
    done = loop.epoch_loop.batch_progress.current.processed
    _refuse(
        loop,
        f"Lightning skips the rest of an epoch that was stopped after {done:,} batches.",
        "To resume there, give the Trainer the run's length as max_steps, with max_epochs=-1",
    )


def _refuse(loop: Any, loss: str, fix: str) -> None:
    """Raise, unless the user has told Lightning to accept a checkpoint that does not fit."""
    if loop.trainer.lightning_module.strict_loading:
        raise StateError(f"{loss} {fix}. To accept the loss, set strict_loading = False on the LightningModule.")
    warn(loss)
