"""A user's function, stage or dataset, by its name."""

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from ..errors import RecipeError
from ..messages import suggest
from .trust import check_import


def import_object(name: str) -> Any:
    """What "package.module:attribute" names. The working folder is searched too, as `python -m` does."""
    module, _, attribute = name.partition(":")
    if not module or not attribute or module.startswith(".") or "/" in module:
        raise RecipeError(f"{name!r} must have the form 'package.module:name'.")
    check_import(name)
    if "" not in sys.path and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # stays, because spawned workers import by this path too
    try:
        found: Any = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise RecipeError(f"{name}: there is no module {module!r}. Add its folder to PYTHONPATH.") from None
    for part in attribute.split("."):
        if not hasattr(found, part):
            public = [key for key in dir(found) if not key.startswith("_")]
            raise RecipeError(f"{name}: {module} has no {part!r}. {suggest(part, public)}")
        found = getattr(found, part)
    return found


def as_function(function: Callable[..., Any] | str) -> Callable[..., Any]:
    """For an argument that is a function or its `module:name`."""
    found: Callable[..., Any] = import_object(function) if isinstance(function, str) else function
    if not callable(found):
        raise RecipeError(f"{function!r} must name a function, not a {type(found).__name__}.")
    return found
