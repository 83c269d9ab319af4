"""Saying at start what an epoch leaves out or repeats."""

from ..errors import warn
from ..plan import Plan

_WARN_ABOVE = 0.01  # of an epoch, padded or dropped
_PER_RANK = " With per_rank=True, an option of batch and of every recipe, ranks may take different buckets in one step."


def warn_of_losses(plan: Plan, world_size: int) -> None:
    schedule, samples, buckets = plan.schedule(world_size), plan.samples, len(plan.sizes)
    advice = _PER_RANK * (world_size > 1 and buckets > 1 and not plan.chain.order.per_rank)
    dropped, unseen = schedule.dropped(schedule.start(0)), schedule.unseen()
    if unseen or dropped > _WARN_ABOVE * samples:
        whole = f" {unseen:,} of the {buckets:,} buckets never fill a step, and so are never seen." * bool(unseen)
        warn(
            f"drop_last leaves out {dropped:,} of {samples:,} samples each epoch ({dropped / samples:.1%})."
            f"{whole}{advice}"
        )
    if (padded := schedule.padded()) > _WARN_ABOVE * samples:
        warn(
            f"To keep {world_size} ranks in step, each epoch repeats {padded:,} samples on top of its "
            f"{samples:,} ({padded / samples:.1%}).{advice}"
        )
