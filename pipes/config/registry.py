"""Registers recipes and stages, and finds them by name."""

import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from ..core.functions import import_object
from ..core.stage import Stage
from ..errors import RecipeError
from ..messages import suggest
from ..pipe import STAGES, Pipe

Recipe = Callable[..., Pipe]
SampleData = Callable[[Any], Path | None]  # takes a SampleWriter, which is defined in a higher layer
R = TypeVar("R", bound=Recipe)
S = TypeVar("S", bound=type[Stage])


@dataclass(frozen=True)
class LayoutPattern:
    """A file name that suggests a recipe, and so tells `inspect` where to try it."""

    path: str  # a regular expression for the file's path relative to `data_dir`; a named group gives a param
    keys: Sequence[str] = ()  # the keys or columns that the file must have
    parent_globs: Sequence[str] = ()  # also try a higher folder as `data_dir`, if it has a match for one of these
    subfolder: str = ""  # `data_dir` is this subfolder of the folder where the match starts
    takes_file: bool = False  # `data_dir` may be the file itself
    optional_param: str | None = None  # the param that lists the tar members which only some samples have
    weak: bool = False  # much other data matches too, so a failed trial is not reported
    pixels: bool = False  # the recipe ignores latents, so `inspect` also suggests stages for any that it finds


@dataclass(frozen=True)
class RecipeSpec:
    """A recipe and what `register_recipe` declared about it."""

    name: str
    function: Recipe
    layouts: Sequence[LayoutPattern] = ()
    sample_data: SampleData | None = None
    priority: int = 0
    splits_are_folders: bool = False


_recipes: list[RecipeSpec] = []
_stages: dict[str, type[Stage]] = {}


def register_recipe(
    recipe: R,
    name: str | None = None,
    *,
    layouts: Sequence[LayoutPattern] = (),
    sample_data: SampleData | None = None,
    priority: int = 0,
    splits_are_folders: bool = False,
) -> R:
    """Register a function that returns a Pipe, under its name or `name`. It also works as a decorator.

    Args:
        layouts: the file names by which `inspect` detects the recipe, clearest first
        sample_data: writes a dataset with an `lp.SampleWriter`, and returns `data_dir` if that is not its root
        priority: if several recipes fit a folder, `inspect` names the highest first
        splits_are_folders: each split is a complete dataset in a subfolder, which the option `split` selects
    """
    spec = RecipeSpec(name or recipe.__name__, recipe, layouts, sample_data, priority, splits_are_folders)
    _registered().append(spec)
    return recipe


def register_stage(stage: S, name: str | None = None) -> S:
    """Register a stage class for YAML, under its name in snake case or `name`. It also works as a decorator."""
    _stages[name or stage.stage_name()] = stage
    return stage


def _registered() -> list[RecipeSpec]:
    """Return the registry. The built-in recipes register first, so that a user's can override one."""
    importlib.import_module("..recipes", __package__)  # by name, because recipes are above this layer
    return _recipes


def all_recipes() -> dict[str, RecipeSpec]:
    return {spec.name: spec for spec in _registered()}


def find_recipe(recipe: str | Recipe) -> RecipeSpec:
    """Return the declaration for a name, a `module:function` or a function, which need not be registered."""
    found = _find(recipe, all_recipes(), "recipe") if isinstance(recipe, str) else recipe
    if isinstance(found, RecipeSpec):
        return found
    declared = next((spec for spec in _registered() if inspect.unwrap(spec.function) is inspect.unwrap(found)), None)
    name = getattr(found, "__name__", type(found).__name__)
    return replace(declared, function=found) if declared else RecipeSpec(name, found)


def find_stage(name: str) -> Any:
    return _find(name, STAGES | _stages, "stage")


def _find(name: str, known: Mapping[str, Any], kind: str) -> Any:
    if name in known:
        return known[name]
    if ":" not in name:
        raise RecipeError(f"there is no {kind} {name!r}. {suggest(name, known)}")
    if not callable(found := import_object(name)):
        raise RecipeError(f"{name} is a {type(found).__name__}, not a {kind}.")
    return found
