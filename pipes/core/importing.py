"""Moved to functions.py."""

from .functions import as_function, import_object

__all__ = ["as_function", "import_object"]
