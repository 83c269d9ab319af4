"""Reading every sample once, to find all of a dataset's problems in one pass."""

from .report import Problem, Report
from .run import check

__all__ = ["Problem", "Report", "check"]
