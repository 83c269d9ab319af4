"""From YAML and the common options to a Loader."""

from .load import load_pipe, load_recipe
from .registry import register_recipe, register_stage

__all__ = ["load_pipe", "load_recipe", "register_recipe", "register_stage"]
