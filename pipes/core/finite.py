"""Moved to stage.py."""

from .stage import FiniteStage, is_automatic_check

__all__ = ["FiniteStage", "is_automatic_check"]
