"""Finds the functions and classes that a worker cannot import, because they are defined in a notebook."""

import io
import os
import pickle
import sys
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from ..core.stage import Stage
from ..core.table import Table
from ..errors import RecipeError


def require_importable(parts: dict[str, Any], start_method: str) -> None:
    """Raise if workers need a definition from a `__main__` without a file. The keys of `parts` name them in errors."""
    if start_method == "fork" or os.path.isfile(getattr(sys.modules["__main__"], "__file__", None) or ""):
        return
    if found := [pair for label, part in parts.items() for pair in _Finder(label, part).find()]:
        owner, name = found[0]
        raise RecipeError(
            f"{owner} uses {name!r}, which is defined in a notebook or another __main__ without a file. Workers cannot "
            f"import it from there with the start method {start_method!r}. Move it to a .py file and import it, or use "
            "num_workers=0. On Linux, the start method 'fork' works too."
        )


class _Finder(pickle.Pickler):
    """Visits what pickling `root` would visit, except for bulk data."""

    def __init__(self, label: str, root: Any) -> None:
        super().__init__(io.BytesIO())
        self._label, self._root = label, root
        self._found: list[tuple[str, str]] = []

    def find(self) -> list[tuple[str, str]]:
        """Return the label of the owner and the name of each definition from `__main__`."""
        with suppress(Exception):  # starting the workers reports it, and can pickle more, such as locks
            self.dump(self._root)
        return self._found

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Stage) and value is not self._root:
            self._found += _Finder(f"the stage {value.stage_label()}", value).find()
        elif getattr(value, "__module__", None) == "__main__" and hasattr(value, "__qualname__"):
            self._found.append((self._label, value.__qualname__))
        elif not isinstance(value, Table | torch.Tensor | np.ndarray):
            return NotImplemented
        return int, ()  # a placeholder, so that its contents are skipped
