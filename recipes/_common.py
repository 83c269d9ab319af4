"""Holds the types and helpers that several recipes share."""

import os
from collections.abc import Mapping, Sequence

import torch

from .. import Location, RecipeError

Path = str | os.PathLike[str]
Patterns = str | Sequence[str]
Dtypes = torch.dtype | str | Mapping[str, torch.dtype | str | None] | None

# The folders of the splits that a recipe leaves out when it reads train/.
HELD_OUT = ["[Vv]al", "[Vv]alid", "[Vv]alidation", "[Ee]val", "[Tt]est", "[Tt]esting"]

# The name of a clip without the suffix that PySceneDetect or OpenVid gives each scene of a video.
SOURCE_VIDEO = r"^(.+?)(?:(?:-Scene-\d+|_\d+_\d+to\d+)(?:\.\w+)*)?$"


def working_dtype(dtype: Dtypes, field: str) -> str | None:
    """Return float32 if the final cast will round `field`, so that it is rounded only once, and otherwise None."""
    target = dtype.get(field, dtype.get("*")) if isinstance(dtype, Mapping) else dtype
    return None if target is None else "float32"


def first_file(root: Location, *names: Path) -> Location:
    """Return the first of `names` that is a file in `root`, and raise if there is none."""
    for name in names:
        if (root / name).is_file():
            return root / name
    wanted = " or ".join(str(root / name) for name in names)
    raise RecipeError(f"there is no {wanted}. Give as data_dir the folder that holds it.")
