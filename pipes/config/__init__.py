"""Builds a Loader from YAML and the common options."""

from .load import load_recipe as load_recipe
