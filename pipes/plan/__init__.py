"""From a pipe to everything about it that is fixed at start."""

from .plan import Plan, compile

__all__ = ["Plan", "compile"]
