"""Types and small decisions that several recipes share."""

import os
from collections.abc import Mapping

import torch

Path = str | os.PathLike[str]
Dtypes = torch.dtype | str | Mapping[str, torch.dtype | str | None] | None


def working_dtype(dtype: Dtypes, field: str) -> str | None:
    """For arithmetic on `field`: float32 if the closing cast will round it, else as stored. It rounds once."""
    return None if (dtype.get(field) if isinstance(dtype, Mapping) else dtype) is None else "float32"
