"""Holds the stages that open files."""
