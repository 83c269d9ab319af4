"""Running an encoder over a pipe once, on any number of ranks, and storing what it gives."""

from .run import precompute
from .survey import PrecomputeReport

__all__ = ["PrecomputeReport", "precompute"]
