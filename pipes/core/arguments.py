"""Checks and converts arguments by a function's signature, in the same way for Python and for YAML."""

import collections.abc as abc
import dataclasses
import inspect
import numbers
import os
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal, TypeVar

from ..errors import RecipeError
from ..messages import suggest

T = TypeVar("T")

_FROM_RUNNER = object()  # a placeholder for an argument that the runner passes
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_TYPE_NAMES: dict[Any, str] = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_TYPE_NAMES |= {type(None): "null", os.PathLike: "a path", abc.Callable: "a function"}
_TYPE_NAMES |= {abc.Mapping: "a mapping", dict: "a mapping"}
_LISTS = abc.Sequence, list, tuple
# The type for text that is given to an argument without a type hint, by the type of its default.
_TYPE_BY_DEFAULT: dict[type, Any] = {int: float, float: float, tuple: str | tuple, list: str | list}
_TUPLE = re.compile(r"\((?=.*,)(?:[^()]|\([^()]*\))*\)")


class _MismatchError(Exception):
    pass


def call(function: Callable[..., T], name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> T:
    """Call `function`, which users know as `name`, with arguments of the declared types."""
    bound = _bind(function, name, args, kwargs)
    return function(*bound.args, **bound.kwargs)


def with_arguments(function: Callable[..., T], name: str, kwargs: Mapping[str, Any]) -> Callable[..., T]:
    """Return a user's sample function with `kwargs` checked and bound."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # a builtin
        return partial(function, **kwargs)
    bound = _bind(function, name, [_FROM_RUNNER], {**kwargs, **({"rng": _FROM_RUNNER} if "rng" in parameters else {})})
    return partial(function, **{key: bound.arguments.get(key, value) for key, value in kwargs.items()})


def _bind(
    function: Callable[..., Any], name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> inspect.BoundArguments:
    signature = inspect.signature(function)
    parameters = signature.parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in kwargs:
            if key not in parameters:
                raise RecipeError(f"{name} has no argument {key!r}. {suggest_argument(key, parameters, kwargs)}")
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise RecipeError(f"{name}: {error}. It takes {', '.join(parameters)}.") from None
    declared = hints(function)
    for key, value in bound.arguments.items():
        parameter = parameters[key]
        is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if not is_variadic and value is not _FROM_RUNNER and value is not parameter.default:
            guess = _TYPE_BY_DEFAULT.get(type(parameter.default), Any) if isinstance(value, str) else Any
            bound.arguments[key] = conform(value, declared.get(key, guess), f"{name}: {key}")
    return bound


def suggest_argument(name: str, valid: Iterable[str], given: Mapping[str, Any]) -> str:
    """Return advice for an unknown argument. YAML reads `{size: (32, 32)}` as two arguments, `size` and `32)`."""
    return (any(key.endswith(")") for key in given) and _tuple_advice(given)) or suggest(name, valid)


def _tuple_advice(value: Any) -> str:
    """Return how to write the first Python tuple in the text of `value` as a list, or "" if it has none."""
    if not (found := _TUPLE.search(_as_written(value)[:1000])):
        return ""
    items = re.sub(r",\s*", ", ", re.sub(r",\s*\)", ")", found[0])).replace("(", "[").replace(")", "]")
    return f"Write {items}, because YAML and the command line read {found[0]} as text."


def _as_written(value: Any) -> str:
    """Join the pieces of text that YAML has split at commas."""
    if isinstance(value, Mapping):
        return ", ".join(str(key) if item is None else _as_written(item) for key, item in value.items())
    if isinstance(value, list):
        return ", ".join(map(_as_written, value))
    return str(value) if isinstance(value, str | int | float) else ""


def _is_tuple_text(value: Any) -> bool:
    """Tell whether `value` is what YAML makes of `(a, b)` or of `[(32, 32)]`."""
    if isinstance(value, list) and value and isinstance(value[0], str):
        return value[0].startswith("(") and value[0][1:].isdecimal()
    return isinstance(value, str) and value.startswith("(") and bool(_TUPLE.fullmatch(value))


def _takes_list(hint: Any) -> bool:
    return (typing.get_origin(hint) or hint) in _LISTS or any(map(_takes_list, typing.get_args(hint)))


def hints(function: Any) -> dict[str, Any]:
    """Return the type hint of each argument, except those that only a type checker can resolve."""
    plain_class = isinstance(function, type) and not dataclasses.is_dataclass(function)
    function = function.__init__ if plain_class else function
    with suppress(NameError, TypeError):
        return typing.get_type_hints(function)
    found: dict[str, Any] = {}
    names = getattr(inspect.getmodule(function), "__dict__", {})
    for key, annotation in getattr(function, "__annotations__", {}).items():
        with suppress(NameError, TypeError):
            found |= typing.get_type_hints(types.SimpleNamespace(__annotations__={key: annotation}), names)
    return found


def conform(value: Any, hint: Any, where: str) -> Any:
    """Return a copy of `value` with the type `hint`. Text and numbers are converted only if nothing else matches."""
    if _is_tuple_text(value) and _takes_list(hint) and (advice := _tuple_advice(value)):
        raise RecipeError(f"{where}: {advice}")  # even if text is valid too, such as a column's name for `size`
    for convert in (False, True):
        with suppress(_MismatchError):
            return _conform(value, hint, convert)
    shown = f"this {type(value).__name__}" if "storage_options" in where else f"{value!r:.200}"
    choices = _choices(hint)
    advice = suggest(value, choices) if choices and isinstance(value, str) else ""
    advice = advice or (_tuple_advice(value) if _takes_list(hint) else "")
    raise RecipeError(f"{where} must be {describe(hint)}, not {shown}. {advice}".rstrip())


def _conform(value: Any, hint: Any, convert: bool) -> Any:
    origin, args = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        for option in args:
            with suppress(_MismatchError):
                return _conform(value, option, convert)
    elif origin is Literal:
        if isinstance(value, abc.Hashable) and value in args:
            return value
    elif origin in (abc.Mapping, dict):
        if isinstance(value, Mapping):
            keys, values = args or (Any, Any)
            return {_conform(k, keys, convert): _conform(v, values, convert) for k, v in value.items()}
    elif origin in _LISTS:
        items = value.tolist() if convert and hasattr(value, "tolist") else value
        if isinstance(items, Sequence) and not isinstance(items, str | bytes):
            fixed = origin is tuple and args and ... not in args
            kinds = args if fixed else (args[0] if args else Any,) * len(items)
            if len(kinds) == len(items):
                converted = [_conform(item, kind, convert) for item, kind in zip(items, kinds, strict=True)]
                return tuple(converted) if origin is tuple else converted
    elif origin in (bool, int, float, str):
        return _scalar(value, origin, convert)
    elif _accepts_anything(origin) or isinstance(value, origin):
        return value
    raise _MismatchError


def _accepts_anything(kind: Any) -> bool:
    return kind is Any or not isinstance(kind, type) or getattr(kind, "_is_protocol", False)


def _scalar(value: Any, kind: type, convert: bool) -> Any:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if kind in (bool, str) and isinstance(value, kind):
        return value
    if is_number and kind in (int, float) and isinstance(value, numbers.Integral):
        return int(value)
    if is_number and kind is float:
        return float(value)
    if convert and kind is str and (is_number or isinstance(value, os.PathLike)):
        return str(value)
    if convert and kind is bool and str(value).strip().lower() in _BOOLEANS:
        return _BOOLEANS[str(value).strip().lower()]
    if convert and kind in (int, float) and (is_number or isinstance(value, str)):
        with suppress(ValueError):
            number = int(value) if isinstance(value, str) and value.strip().isdigit() else float(value)
            if kind is float or float(number).is_integer():
                return kind(number)
    raise _MismatchError


def _choices(hint: Any) -> list[Any]:
    if typing.get_origin(hint) is Literal:
        return list(typing.get_args(hint))
    return [choice for arg in typing.get_args(hint) for choice in _choices(arg)]


def describe(hint: Any) -> str:
    """Describe a type in plain words, for an error message."""
    origin, args = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return " or ".join(dict.fromkeys(describe(arg) for arg in args))
    if origin is Literal:
        return " or ".join(repr(arg) for arg in args)
    if origin in _LISTS:
        return f"a list ({describe(args[0])})" if args and args[0] is not Any else "a list"
    return _TYPE_NAMES.get(origin) or f"a {getattr(origin, '__name__', '').removeprefix('Any')}"


def as_list(value: object) -> list[Any]:
    """Return as a list an argument that takes one item, several items or None."""
    if value is None:
        return []
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]
