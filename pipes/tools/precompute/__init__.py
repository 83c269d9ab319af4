"""Runs an encoder over a pipe once, on any number of ranks, and stores its results."""

from .run import precompute
from .survey import PrecomputeReport

__all__ = ["PrecomputeReport", "precompute"]
