"""Provides the `StatefulDataLoader` subclass, which tracks a run's position and resumes it."""

from .loader import Loader
from .replay import SampleKey
from .stats import Stats

__all__ = ["Loader", "SampleKey", "Stats"]
