"""The `StatefulDataLoader` subclass, its state, its workers and their buffers."""

from .crew import WorkerError
from .loader import Loader
from .replay import SampleKey
from .stats import Stats

__all__ = ["Loader", "SampleKey", "Stats", "WorkerError"]
