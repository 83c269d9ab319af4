"""Stages that start a pipe."""
