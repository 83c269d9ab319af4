"""Computes everything about a pipe that is fixed at start-up: its tables, buckets and order."""

from .plan import Plan, compile

__all__ = ["Plan", "compile"]
