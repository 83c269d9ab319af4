"""Reads every sample once, to find all of a dataset's problems in one pass."""

from ...stored.report import Problem
from .report import Report
from .run import check

__all__ = ["Problem", "Report", "check"]
