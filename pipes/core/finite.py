"""The kind of stage that checks for NaN and Inf."""

from .stage import RowsStage, Stage


class FiniteStage(RowsStage):
    """A stage that checks fields for NaN and Inf, or that turns off the pipe's automatic checks."""

    automatic: bool

    def opts_out(self) -> bool:
        raise NotImplementedError


def is_automatic_check(stage: Stage) -> bool:
    """Tell whether `stage` is a check that a recipe added, which belongs in no fingerprint."""
    return isinstance(stage, FiniteStage) and stage.automatic
