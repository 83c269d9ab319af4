"""Computes a digest of the code that reads files, so that a change to that code invalidates cached results."""

import hashlib
import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from .. import __version__
from .registry import FORMATS

_LIBRARY = __name__.partition(".")[0]
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def formats_signature() -> str:
    """Return a digest of this library's version and of every format that the program has registered.

    It covers a format's code, and the constants, functions and classes that the code refers to. Other edits to the
    same script leave it unchanged. An installed package is identified by the modification time of its file.
    """
    digest, seen = hashlib.blake2b(__version__.encode(), digest_size=16), dict[int, Any]()
    pending: list[Any] = [item for item in FORMATS.items() if item[1].__module__.partition(".")[0] != _LIBRARY]
    while pending:
        value = pending.pop()
        if isinstance(value, str | bytes | int | float | complex | os.PathLike | None):
            digest.update(repr(value).encode())
        elif id(value) not in seen:
            seen[id(value)] = value  # kept alive, so that its id is not reused
            pending += [type(value).__qualname__, *_parts(value)]
    return digest.hexdigest()


def _parts(value: Any) -> Iterator[Any]:
    """Yield the objects that determine how `value` behaves."""
    if isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from value
    elif isinstance(value, set | frozenset):
        yield from sorted(value, key=repr)
    elif isinstance(value, CodeType):
        yield from (value.co_code, value.co_consts, value.co_names)
    elif isinstance(value, classmethod | staticmethod | MethodType):
        yield from (value.__func__, getattr(value, "__self__", None))
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, ModuleType):
        yield from (value.__name__, installed_version(value.__name__))
    elif isinstance(value, FunctionType | type) and (version := installed_version(value.__module__)):
        yield from (value.__qualname__, version)
    elif isinstance(value, FunctionType):
        yield from (value.__code__, value.__defaults__, value.__kwdefaults__, *_referenced(value))
    elif isinstance(value, type):
        yield from (value.__bases__, vars(value))
    elif isinstance(value, Namespace | SimpleNamespace) or not installed_version(type(value).__module__):
        yield from (type(value), getattr(value, "__dict__", None))
    elif " at 0x" not in (text := repr(value)):
        yield text  # such as a dtype, an array or a pattern
    else:
        yield getattr(value, "__wrapped__", None)  # such as a function under lru_cache


def _referenced(function: FunctionType) -> Iterator[Any]:
    """Yield the closure values and globals that a function uses, including attributes of the program's modules."""
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    names = sorted({name for code in codes for name in code.co_names})
    values = [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
    values += [function.__globals__.get(name, sys.modules.get(name)) for name in names]
    modules = []
    for value in values:
        yield value
        if isinstance(value, ModuleType) and value not in modules and not installed_version(value.__name__):
            modules.append(value)
            values += [vars(value).get(name) for name in names]


def installed_version(module: str) -> object:
    """Return what identifies the release of an installed module, or None if it belongs to the program."""
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    if f"-packages{os.sep}" in path and os.path.exists(path):
        return os.stat(path).st_mtime_ns
    is_built_in = module.partition(".")[0] in (_LIBRARY, *sys.builtin_module_names)
    return sys.version if is_built_in or path.startswith(_STANDARD_LIBRARY) else None
