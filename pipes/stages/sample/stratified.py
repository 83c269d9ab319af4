"""The stage that spreads a random value, such as the timestep, evenly over the samples of an optimizer step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...core.rows import WHOLE, Rows
from ...core.stage import Declaration, RowsStage
from ...order.hashing import key_of
from ...order.permutation import permute

_BELOW_ONE = 1 - 2**-24  # the largest float32 below 1, so that a cast cannot round a draw up to 1


@dataclass(frozen=True)
class Stratified(RowsStage):
    """Draw a number in [0, 1) for each sample, so that an optimizer step of n samples has one in each 1/n.

        pipe.stratified("t")

    Each draw is uniform, but a step's draws cover the range evenly, which lowers the variance of a diffusion loss. A
    step includes all ranks, and all batches of `Loader(accumulate=...)`. The intervals are shuffled in each step, so
    no rank or bucket keeps the low values. Padding repeats its original's draw. Draws are independent without
    a loader, and in validation with `noise_by="key"`, where a sample must keep its draw when others come or go.

    Args:
        to: the field for the number
    """

    to: str

    def __post_init__(self) -> None:
        self.require(isinstance(self.to, str) and self.to, "give the name of the new field, such as 't'")

    def declare(self) -> Declaration:
        return Declaration([], [self.to])

    def is_random(self) -> bool:
        return True

    def noise_key(self) -> Sequence[str]:
        return [self.stage_name(), self.to]

    def run(self, rows: Rows) -> None:
        self.require(WHOLE not in rows.columns, "the sample is no longer a dict here, so move this stage earlier")
        picks, step = rows.picks, rows.optimizer_step()
        draws = np.array([rng.uniform() for rng in replace(rows, repeats_draws=False).rngs()])
        if picks.slots is not None and not (picks.by_key and step.is_fixed):
            key = key_of(picks.seed, picks.epoch, step.in_epoch, rows.noise_key)
            draws = (permute(picks.slots, step.size, key) + draws) / step.size
        rows[self.to] = np.minimum(draws, _BELOW_ONE).tolist()
