"""The kind of stage that checks for NaN and Inf."""

from ..tensors.finite import require_finite
from .stage import RowsStage, Stage

__all__ = ["FiniteStage", "is_automatic_check", "require_finite"]


class FiniteStage(RowsStage):
    """A stage that checks fields for NaN and Inf, or that turns off the pipe's automatic checks."""

    automatic: bool

    def opts_out(self) -> bool:
        raise NotImplementedError


def is_automatic_check(stage: Stage) -> bool:
    """Tell whether `stage` is a check that a recipe added, which belongs in no fingerprint."""
    return isinstance(stage, FiniteStage) and stage.automatic
