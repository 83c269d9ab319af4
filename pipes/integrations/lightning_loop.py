"""Reads and sets the counters of Lightning's fit loop. This is the only file that knows the inside of that loop.

Lightning infers how to resume from which of its counters had been raised when it saved, and gets several cases wrong.
So every checkpoint is presented to it as one of two: from an epoch's start, or from the end of a batch within an epoch.
"""

from typing import Any, NamedTuple

_BATCH_STAGES = ("ready", "started", "processed", "completed")


class Progress(NamedTuple):
    """How far a run has trained. The end of an epoch counts as the start of the next."""

    epoch: int
    batches: int  # in this epoch
    total: int  # in the run


def current_progress(loop: Any) -> Progress:
    epoch, batches = loop.trainer.current_epoch, loop.epoch_loop.batch_progress
    if batches.is_last_batch:
        return Progress(epoch + 1, 0, batches.total.ready)
    return Progress(epoch, batches.current.ready, batches.total.ready)


def saved_progress(saved: dict[str, Any], accumulate: int) -> tuple[Progress, int]:
    """Return the progress at a saved loop's last optimizer step, and the number of batches fetched after it."""
    started, batches = saved["epoch_progress"]["current"]["started"], saved["epoch_loop.batch_progress"]
    fetched, trained = batches["current"]["ready"], batches["current"]["processed"]
    if not started or (batches["is_last_batch"] and trained == fetched):
        return Progress(started, 0, batches["total"]["ready"]), 0
    steps = saved["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]["current"]["completed"]
    if not steps or trained % steps or steps == trained // accumulate:  # otherwise it accumulated another number
        trained -= trained % accumulate
    return Progress(started - 1, trained, batches["total"]["ready"] - (fetched - trained)), fetched - trained


def is_ending_epoch(saved: dict[str, Any], progress: Progress) -> bool:
    """Return whether a loop was saved in the validation after an epoch. Lightning ends that epoch by itself."""
    epochs = saved["epoch_progress"]["current"]
    is_after_last_batch = progress.epoch == epochs["started"] and is_between_batches(saved)
    return bool(is_after_last_batch and epochs["processed"] < epochs["started"])


def epoch_counters(progress: Progress) -> dict[str, dict[str, int]]:
    begun = progress.epoch + bool(progress.batches)
    counters = {"ready": begun, "started": begun, "processed": progress.epoch, "completed": progress.epoch}
    return {"total": counters, "current": counters}


def resume_at(loop: Any, progress: Progress, batches: int) -> None:
    """Make the loop resume at `progress`. Within an epoch, it counts `batches` of that epoch as done."""
    inner = loop.epoch_loop
    counters = {
        name: dict.fromkeys(_BATCH_STAGES, count) | {"completed": count - bool(progress.batches)}
        for name, count in {"total": progress.total, "current": batches}.items()
    }
    inner.batch_progress.load_state_dict(counters | {"is_last_batch": False})
    loop.epoch_progress.load_state_dict(epoch_counters(progress))
    logged = loop.trainer.global_step if loop.trainer.lightning_module.automatic_optimization else progress.total
    if progress.batches:
        loop.restarting = True
        logged -= not inner._should_accumulate()  # it adds the step of the batch whose end it resumes from
    else:
        loop.on_iteration_done()
        inner.restarting = False
    inner._batches_that_stepped = logged
    loop.update_restart_stage()


def is_between_batches(saved: dict[str, Any]) -> bool:
    """Return whether a loop was saved where it may have fetched a batch, which it counts only after the transfer."""
    batches = saved["epoch_loop.batch_progress"]["current"]
    return bool(batches["completed"] == batches["ready"])


def repeats_short_loaders(loop: Any) -> bool:
    return bool(loop._combined_loader._mode == "max_size_cycle")


def skip_to_end_of_epoch(loop: Any) -> None:
    loop._data_fetcher.done = True


def training_data(loop: Any) -> list[Any]:
    return list(loop._combined_loader.flattened)


def discard_saved_states(loop: Any) -> None:
    loop._combined_loader_states_to_load = []


def measure_again(loop: Any) -> None:
    """Make the loop measure and iterate over the loaders that it has, without building new ones."""
    source = loop._data_source
    kept = source.instance, loop._last_train_dl_reload_epoch
    source.instance, loop._combined_loader = loop._combined_loader, None
    loop.setup_data()
    source.instance, loop._last_train_dl_reload_epoch = kept
