"""Converts a stage's arguments to the form that enters the fingerprints of `precompute`."""

import dataclasses
import os
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from .names import REQUIRED, frozen_stage


def settings_of(value: Any) -> Any:
    """Return `value` as JSON data that is equal in every process. Arguments with their frozen default are left out."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        frozen, given = frozen_stage(value), {}
        for field in dataclasses.fields(value):
            name = frozen.renamed.get(field.name, field.name)
            if field.init and name not in frozen.ignored:
                setting = settings_of(getattr(value, field.name))
                if setting != settings_of(frozen.defaults.get(name, _default(field))):
                    given[name] = setting
        return [frozen.name, given]
    if isinstance(value, Mapping):
        return {str(key): settings_of(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(settings_of, value))
    if isinstance(value, set | frozenset):
        return sorted(map(settings_of, value), key=repr)
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return settings_of(value.tolist())
    if isinstance(value, partial):
        return settings_of([value.func, value.args, value.keywords])
    return getattr(value, "__name__", None) or re.sub(r"<(?:\w+\.)*| at 0x[0-9a-f]+", "", repr(value))


def _default(field: "dataclasses.Field[Any]") -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def changed_defaults(stage: Any) -> dict[str, Any]:
    """Return the frozen default of each argument whose Python default has changed, by the argument's stored name."""
    frozen, found = frozen_stage(stage), {}
    for field in dataclasses.fields(stage) if dataclasses.is_dataclass(stage) else ():
        name = frozen.renamed.get(field.name, field.name)
        default = frozen.defaults.get(name, REQUIRED)
        if default is not REQUIRED and settings_of(default) != settings_of(_default(field)):
            found[name] = default
    return found
