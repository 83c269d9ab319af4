"""Takes the signature of the user's encoder and functions: digests of their code, settings and weights, by name.

Unlike a cache key, it must be equal on every rank and machine. So a package's code counts only by its name, and values
that are not plain data are skipped.
"""

import dataclasses
import dis
import hashlib
import json
import math
import os
import re
import sys
import time
from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from numbers import Number
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from ...formats.signature import installed_version

_PLAIN = (type(None), Number, str, bytes, os.PathLike, range, slice, Enum, re.Pattern, torch.dtype, np.generic)
_PER_PROCESS = re.compile(  # names whose values differ between equal runs; the last two are in diffusers' configs
    r"(?i).*[.\[']_*((local_|global_)?rank|world_size|num_workers|(device|gpu)(_id)?|pid"
    r"|use_default_values|diffusers_version)('\])?"
)
_DEVICE = re.compile(r"(cpu|cuda|mps|xpu)(:\d+)?")
_MODULE_INTERNALS = set(vars(torch.nn.Module()))
_MAX_ITEMS, _MAX_PARTS = 100, 50_000  # a larger container is one part
_TENSOR_SAMPLES = 1024  # values
_LONGEST_RUN = 30 * 86400  # seconds; a float this close to the present is a reading of the clock

Children = Iterator[tuple[str, Any]]  # what to append to a part's name, and the value there


def take_signature(roots: Mapping[str, Any]) -> dict[str, str]:
    """Return a digest for each of `roots`, and for everything that it refers to, such as "encoder.forward.SCALE"."""
    return _Walk(roots).parts


class _Walk:
    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.parts: dict[str, str] = {}
        self._roots = list(roots.values())
        self._names: set[str] = set()  # the names and strings in the code so far
        self._seen: dict[int, Any] = {}  # it keeps them alive, so that no id is reused
        self._namespaces: list[tuple[str, dict[str, Any]]] = []
        pending = deque(roots.items())
        while pending and len(self.parts) < _MAX_PARTS:
            name, value = pending.popleft()
            if not _PER_PROCESS.fullmatch(name):
                pending += ((name + suffix, child) for suffix, child in self._visit(name, value))
            if not pending:  # of a module or of parsed arguments, only what the code names counts
                for prefix, items in self._namespaces:
                    pending += ((f"{prefix}.{key}", items.pop(key)) for key in sorted(self._names & items.keys()))

    def _record(self, name: str, content: object) -> None:
        self.parts[name] = hashlib.blake2b(ascii(content).encode(), digest_size=8).hexdigest()

    def _visit(self, name: str, value: Any) -> Children:
        if isinstance(value, (*_PLAIN, torch.Tensor, np.ndarray)):
            is_clock = isinstance(value, float) and 0 <= time.time() - value < _LONGEST_RUN
            if not is_clock and (content := _plain(value)) is not None:
                self._record(name, content)
            return
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, dict | list | tuple | set | frozenset):
            yield from self._container(name, value)
        elif isinstance(value, partial):
            yield from (("", value.func), (".args", value.args), (".keywords", value.keywords))
        elif isinstance(value, MethodType | classmethod | staticmethod):
            yield from (("", value.__func__), (".self", getattr(value, "__self__", None)))
        elif isinstance(value, BuiltinMethodType):
            self._record(name, value.__name__)
            yield ".self", value.__self__
        elif isinstance(value, property):
            yield "", value.fget
        elif isinstance(value, FunctionType):
            yield from self._function(name, value)
        elif isinstance(value, type):
            yield from self._class(name, value, self._is_root(value))
        elif isinstance(value, ModuleType):
            if not installed_version(value.__name__):
                self._namespaces.append((name, dict(vars(value))))
        else:
            yield from self._object(name, value)

    def _container(self, name: str, value: Any) -> Children:
        if isinstance(value, dict) and len(value) <= _MAX_ITEMS:
            keys = [key for key in value if isinstance(key, _PLAIN)]
            self._record(name, sorted(map(repr, keys)))
            yield from ((f"[{key!r}]", value[key]) for key in keys)
        elif isinstance(value, list | tuple) and len(value) <= _MAX_ITEMS:
            self._record(name, len(value))
            yield from ((f"[{index}]", item) for index, item in enumerate(value))
        else:
            self._record(name, len(value))
            with suppress(TypeError, ValueError, RecursionError):  # keys that are not plain, or a cycle
                self._record(name, json.dumps(value, default=_item, sort_keys=True))

    def _function(self, name: str, function: FunctionType) -> Children:
        module, code = function.__globals__.get("__name__", ""), function.__code__
        if installed_version(module) and hasattr(function, "__wrapped__"):  # such as under torch.no_grad()
            yield "", function.__wrapped__
            return
        self._record(name, function.__name__)
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # an empty cell
                yield f".{variable}", cell.cell_contents
        if not _is_users(module, self._is_root(function)):
            return
        yield ".defaults", [function.__defaults__, function.__kwdefaults__]
        steps = list(_instructions(code))
        self._record(f"{name} (its code, in Python {sys.version_info[0]}.{sys.version_info[1]})", steps)
        self._record(f"{name} (its constants)", sorted({repr(x) for _, x in steps if isinstance(x, float)}))
        self._names.update(argument for _, argument in steps if isinstance(argument, str))
        for variable in dict.fromkeys(x for step, x in steps if step in ("LOAD_GLOBAL", "LOAD_NAME")):
            if variable in function.__globals__:
                yield f".{variable}", function.__globals__[variable]

    def _class(self, name: str, kind: type, is_root: bool) -> Children:
        self._record(name, kind.__name__)
        members = {}
        for base in reversed(kind.__mro__):
            for key, item in vars(base).items() if _is_users(base.__module__, is_root and base is kind) else ():
                if isinstance(item, FunctionType) or not key.startswith("__"):
                    members[f".{key}" if base is kind else f".{base.__name__}.{key}"] = item
        self._roots += members.values() if is_root else ()
        yield from members.items()

    def _object(self, name: str, value: Any) -> Children:
        kind, package = type(value), type(value).__module__.partition(".")[0]
        if package in ("pandas", "polars", "pyarrow") and hasattr(kind, "__array__"):  # a table or a column
            self._record(name, json.dumps(np.asarray(value).tolist(), default=_item))
            yield ".index", getattr(value, "index", None)
            return
        if package == "omegaconf":
            items = {}
            for key in value if isinstance(value, Mapping) else ():
                with suppress(Exception):  # a value that is missing or cannot be resolved
                    items[key] = value[key]
            self._namespaces.append((name, items))
            yield ".items", list(value) if isinstance(value, Sequence) else None
            return
        is_users = _is_users(kind.__module__, self._is_root(value))
        is_dataset = hasattr(kind, "__getitem__") and hasattr(kind, "__len__") and not isinstance(value, Mapping)
        attributes = dict(getattr(value, "__dict__", {}))
        if dataclasses.is_dataclass(kind):  # it may have slots
            attributes |= {field.name: getattr(value, field.name, None) for field in dataclasses.fields(kind)}
        if "__wrapped__" in attributes:  # such as under lru_cache
            yield "", attributes["__wrapped__"]
            return
        if not (callable(value) or is_dataset):
            if is_users or isinstance(value, Namespace | SimpleNamespace):
                bases = [base for base in reversed(kind.__mro__) if _is_users(base.__module__, False)]
                self._namespaces.append((name, {x: y for base in bases for x, y in vars(base).items()} | attributes))
            return
        yield from self._class(name, kind, self._is_root(value))
        if isinstance(value, np.ufunc):
            self._record(name, value.__name__)
        if is_dataset:
            with suppress(Exception):
                self._record(f"{name} (its length)", len(value))
        if isinstance(value, torch.nn.Module):
            attributes = {key: item for key, item in attributes.items() if key not in _MODULE_INTERNALS}
            attributes |= dict(value.named_parameters(recurse=False)) | dict(value.named_buffers(recurse=False))
            attributes |= dict(value.named_children())
        for key, item in attributes.items():
            if is_users or _is_setting(key, item):
                yield f".{key}", item

    def _is_root(self, value: Any) -> bool:
        return any(value is root for root in self._roots)


@lru_cache(maxsize=1024)
def _is_users(module: str, is_given: bool) -> bool:
    """Tell whether a module's code counts: it is not installed, or the user gave it and it is no common package's."""
    package = module.partition(".")[0]
    is_common = package in (*sys.stdlib_module_names, "latentpipes", "numpy", "transformers", "diffusers", "datasets")
    return not installed_version(module) or (is_given and not is_common and not package.startswith("torch"))


def _is_setting(key: str, value: Any) -> bool:
    """Tell whether an attribute of a package's object counts. Its paths, versions and records differ by machine."""
    if isinstance(value, torch.Tensor | torch.nn.Module) or key == "_fingerprint":  # of a Hugging Face dataset
        return True
    is_path = isinstance(value, os.PathLike) or (isinstance(value, str) and "/" in value)
    return not (key.startswith("_") or "version" in key or is_path or isinstance(value, dict))


def _instructions(code: CodeType) -> Iterator[tuple[str, Any]]:
    """Yield the operations of `code` and of the functions in it, without line numbers, docstrings and local names."""
    for step in dis.get_instructions(code):
        argument = code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval
        if isinstance(argument, CodeType):
            yield from _instructions(argument)
        elif step.opcode in dis.haslocal:
            yield step.opname, step.arg
        else:
            yield step.opname, _plain(argument) if isinstance(argument, frozenset) else argument


def _item(value: Any) -> Any:
    """Return JSON data for an item of a large container, which may be a record of the user's."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    is_record = isinstance(value, SimpleNamespace) or _is_users(type(value).__module__, False)
    return getattr(value, "__dict__", None) if is_record and not isinstance(value, _PLAIN) else _plain(value)


def _plain(value: Any) -> Any:
    """Return JSON data for a value, or None if it is skipped. A large tensor is sampled."""
    if isinstance(value, set | frozenset):
        return sorted(repr(item) for item in value if isinstance(item, (*_PLAIN, tuple)))
    if isinstance(value, torch.Tensor | np.ndarray):
        with suppress(Exception):  # one without values, such as on the meta device
            shape = tuple(value.shape)
            count = math.prod(shape)
            if count > _TENSOR_SAMPLES:
                value = value[
                    np.unravel_index(np.arange(_TENSOR_SAMPLES) * (count - 1) // (_TENSOR_SAMPLES - 1), shape)
                ]
            return [str(value.dtype), shape, list(map(_plain, value.reshape(-1).tolist()))]
        return None
    if isinstance(value, str) and _DEVICE.fullmatch(value):
        return None
    if isinstance(value, np.generic | os.PathLike):
        return repr(value.item() if isinstance(value, np.generic) else os.fspath(value))
    return repr(value) if isinstance(value, _PLAIN) else None
