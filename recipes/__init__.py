"""The built-in recipes. Each public module of this folder defines and registers the function of the same name."""

import importlib
import pkgutil

__all__ = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
globals().update({name: getattr(importlib.import_module(f".{name}", __name__), name) for name in __all__})
