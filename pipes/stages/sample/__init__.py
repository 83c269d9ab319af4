"""Stages that transform loaded samples."""
