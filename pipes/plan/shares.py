"""Finds how much of an epoch each source of a mix takes."""

from dataclasses import dataclass

from .plan import Plan


@dataclass(frozen=True)
class SourceShare:
    source: str  # its name, or else its number and origin
    samples: int  # in one epoch
    sample_share: float
    step_share: float


def source_shares(plan: Plan) -> list[SourceShare]:
    """Return each source's share of an epoch on one rank.

    Sources that meet in a batch share it by their samples, and in a pack by their tokens.
    """
    steps = [0.0] * len(plan.tables)
    for number, bucket in enumerate(plan.order.buckets):
        if plan.lengths:
            weight = bucket.total * plan.lengths[number]
        else:
            batches, rest = divmod(bucket.total, plan.sizes[number])
            weight = batches + bool(rest and not plan.drop_last)
        for part in bucket.parts:
            steps[part.source] += weight * part.quota / bucket.total
    shares, total = [], sum(steps) or 1
    for number, (name, quota) in enumerate(zip(plan.chain.names(), plan.quotas, strict=True)):
        label = name or f"{number} ({plan.tables[number].table.origin_name()})"
        shares.append(SourceShare(label, quota, quota / plan.samples, steps[number] / total))
    return shares
