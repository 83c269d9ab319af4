"""The `StatefulDataLoader` subclass, its state, its workers and their buffers."""

from .loader import Loader
from .replay import SampleKey
from .stats import Stats

__all__ = ["Loader", "SampleKey", "Stats"]
