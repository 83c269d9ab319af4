"""Holds the stages that start a pipe."""
