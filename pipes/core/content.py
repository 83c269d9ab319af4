"""Moved to names.py."""

from .names import Keys, look_up, select_keys

__all__ = ["Keys", "look_up", "select_keys"]
