"""Imports optional packages."""

import importlib
from types import ModuleType

from .errors import MissingPackageError


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional package, or raise an error that names the extra to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingPackageError(
            f"{purpose} needs the package {module.partition('.')[0]!r} ({error}). "
            f"Install latentpipes with its {extra!r} extra: pip install '.[{extra}]' in its checkout."
        ) from error
