"""Recipes and stages by name."""

import importlib
from collections.abc import Callable
from typing import Any, TypeVar

from ..core.importing import import_object
from ..core.stage import Stage
from ..errors import RecipeError
from ..messages import suggest
from ..pipe import STAGES, Pipe

Recipe = Callable[..., Pipe]
R = TypeVar("R", bound=Recipe)
S = TypeVar("S", bound=type[Stage])

_recipes: dict[str, Recipe] = {}
_stages: dict[str, type[Stage]] = {}


def built_in_recipes() -> dict[str, Recipe]:
    """Found by name, because recipes stand above this layer."""
    package = importlib.import_module("..recipes", __package__)
    return {name: getattr(package, name) for name in package.__all__}


def all_recipes() -> dict[str, Recipe]:
    return built_in_recipes() | _recipes


def register_recipe(recipe: R, name: str | None = None) -> R:
    """Let `load_recipe` and YAML find a function that returns a Pipe, by its own name or `name`. A decorator."""
    _recipes[name or recipe.__name__] = recipe
    return recipe


def register_stage(stage: S, name: str | None = None) -> S:
    """Let YAML find a stage class, by its name in snake case or by `name`. A decorator."""
    _stages[name or stage.stage_name()] = stage
    return stage


def find_recipe(name: str) -> Recipe:
    recipe: Recipe = _find(name, all_recipes(), "recipe")
    return recipe


def find_stage(name: str) -> Any:
    return _find(name, STAGES | _stages, "stage")


def _find(name: str, known: dict[str, Any], kind: str) -> Any:
    if name in known:
        return known[name]
    if ":" not in name:
        raise RecipeError(f"there is no {kind} {name!r}. {suggest(name, known)}")
    if not callable(found := import_object(name)):
        raise RecipeError(f"{name} is a {type(found).__name__}, not a {kind}.")
    return found
