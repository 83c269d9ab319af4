"""Holds all code that knows a training framework by name. docs/trainers.md shows each framework in use."""

import importlib
from typing import TYPE_CHECKING

from ..extras import import_extra
from .lightning import lightning_callback

if TYPE_CHECKING:
    from .accelerate import prepare_loader
    from .transformers import TrainerMixin

__all__ = ["TrainerMixin", "lightning_callback", "prepare_loader"]

# Each module is named after its framework, and imported on first use.
_FRAMEWORKS = {"TrainerMixin": "transformers", "prepare_loader": "accelerate"}


if not TYPE_CHECKING:  # a type checker would accept any misspelt name if it saw this

    def __getattr__(name):
        if (framework := _FRAMEWORKS.get(name)) is None:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import_extra(framework, framework, name)
        return getattr(importlib.import_module(f".{framework}", __name__), name)
