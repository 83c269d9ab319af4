"""Sets Lightning's counts right when it resumes from a checkpoint that it wrote as it left an epoch.

Such a checkpoint counts the epoch as done and still holds its count of batches. With `max_steps`, Lightning carries
that count into the next epoch, which it then ends early. It does the same where `max_steps` stopped it within an epoch,
whose rest is lost too. The loader gets the same calls as in a sound resume, so it has to look at the counts.
"""

from typing import Any

from ..errors import warn


def resumed_epoch(loop: Any) -> int:
    """The epoch that Lightning's fit loop is about to run, once its counts are mended."""
    epochs, batches, trainer = loop.epoch_progress, loop.epoch_loop.batch_progress, loop.trainer
    left = epochs.current.processed == epochs.current.started
    unfinished = batches.current.processed > 0 and not batches.is_last_batch
    if not hasattr(loop, "update_restart_stage"):
        if loop.restarting:
            warn("Lightning before 2.5 can skip batches when it resumes at an epoch's end. Upgrade it.")
        return int(epochs.current.processed)
    if loop.restarting and left and not loop.epoch_loop.restarted_on_train_batch_end:  # which it sets right itself
        for count in (epochs.current, epochs.total):
            count.ready = count.started
            count.completed = count.processed = count.started - unfinished
        if not unfinished:
            batches.reset_on_run()
        loop.update_restart_stage()
    if loop.restarting and unfinished and (lost := batches.current.processed % trainer.accumulate_grad_batches):
        warn(
            f"This checkpoint was written {lost} batches into an optimizer step, and Lightning does not save their "
            "gradients, so they are lost. Resume from one that was written right after a step."
        )
    if loop.resumed_on_epoch_end and unfinished:
        warn(
            f"The run was stopped after {batches.current.processed} batches of an epoch, and Lightning skips the rest "
            "of that epoch. To go on where it stopped, give the Trainer a max_steps, however large."
        )
    return int(epochs.current.processed)
