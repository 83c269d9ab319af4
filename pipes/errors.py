"""The errors that latentpipes raises, and functions that word them."""

import difflib
import importlib
import pickle
import re
import traceback
import warnings
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Literal

Kind = Literal["unreadable", "missing", "missing_key", "not_finite", "shape", "dtype", "index", "duplicate", "orphan"]


class PipeError(Exception):
    """The base of every error that latentpipes raises."""


class RecipeError(PipeError):
    """A chain, a recipe, a YAML file or an argument cannot work."""


class StateError(PipeError):
    """A saved state, or another rank, does not fit this loader."""


class StorageError(PipeError):
    """The storage or the machine failed, not a sample, so `on_error` never hides it."""


class MissingPackageError(PipeError, ImportError):
    """An optional package is needed and not installed."""


class WorkerError(PipeError, RuntimeError):
    """A worker died or timed out. The state is intact, and asking for the batch again starts new workers."""


class PipeWarning(UserWarning):
    """Something is left out, repeated or passed over."""


class SampleError(PipeError):
    """One sample or file is bad. Raise it in your own stage to let `on_error` handle the sample.

    `cause` says what is wrong and how to mend it. The loader fills in `key` and `stage`.
    """

    def __init__(
        self,
        cause: str,
        *,
        file: str | None = None,
        kind: Kind = "unreadable",
        key: str | None = None,
        stage: str | None = None,
    ) -> None:
        super().__init__(cause)
        self.cause = cause
        self.file = file
        self.kind = kind
        self.key = key
        self.stage = stage
        self.stream = 0  # which source of a mix

    def __str__(self) -> str:
        text = f"{self.file}: {self.cause}" if self.file else self.cause
        key = self.key and redact(str(self.key))  # a manifest's key may be a signed URL
        where = [f"{label} {value}" for label, value in (("sample", key), ("stage", self.stage)) if value]
        return f"{text} [{', '.join(where)}]" if where else text


def portable(error: Exception) -> Exception:
    """A copy that is sure to reach another process, with its traceback as text."""
    trace = "".join(traceback.format_exception(error)).rstrip()
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        return PipeError(f"a worker raised an error that cannot be pickled:\n{trace}")
    if not isinstance(error, PipeError):
        copy.add_note(f"In the worker:\n{trace}")
    return copy


def redact(text: str) -> str:
    """`text` without the user, password and query of any URL in it."""
    text = re.sub(r"(?<=://)[^/\s]*@", "***@", text)
    return re.sub(r"(https?://[^\n?]*)\?[^\s'\"]+", r"\1?***", text)  # a path may hold spaces and quotes


def warn(message: str) -> None:
    warnings.warn(message, PipeWarning, stacklevel=2)


def some(items: Sequence[object], most: int = 20, separator: str = ", ") -> str:
    """The first `most` items, and how many more there are."""
    text = separator.join(str(item) for item in items[:most])
    return text if len(items) <= most else f"{text}{separator}and {len(items) - most:,} more"


def suggest(name: object, valid: Iterable[object]) -> str:
    """A sentence that gives the nearest valid name, or else the choices."""
    names = [str(item) for item in valid]
    nearest = difflib.get_close_matches(str(name), names, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"There are: {some(names, 40) or 'none'}."


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional package, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingPackageError(
            f"{purpose} needs the package {module.partition('.')[0]!r} ({error}). "
            f"Install latentpipes with its {extra!r} extra: pip install '.[{extra}]' in its checkout."
        ) from error
