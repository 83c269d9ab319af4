"""Moved to stage.py and tokens.py."""

from .stage import OrderSettings
from .tokens import Packing
from .tokens import patch_grid as grid_of

__all__ = ["OrderSettings", "Packing", "grid_of"]
