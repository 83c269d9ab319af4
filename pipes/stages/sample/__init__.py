"""Stages that work on what is loaded."""
