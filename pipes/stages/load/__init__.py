"""Stages that open files."""
