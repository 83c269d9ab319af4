"""Stages that run once, at start, on the table."""
