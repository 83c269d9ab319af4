"""The exceptions and the warning that latentpipes raises."""

import sys
import warnings
from contextvars import ContextVar
from typing import Literal

from .messages import redact

if sys.version_info < (3, 11):
    import exceptiongroup  # noqa: F401  # it makes tracebacks show notes

ErrorKind = Literal[
    "unreadable",
    "missing",
    "missing_key",
    "not_finite",
    "shape",
    "dtype",
    "index",
    "duplicate",
    "orphan",
    "passed_over",
    "audio",
]


class PipeError(Exception):
    """The base class of all latentpipes errors. Logins and query strings are removed from URLs in its message."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact(arg) if isinstance(arg, str) else arg for arg in args))


class RecipeError(PipeError):
    """A chain of stages, a recipe, a YAML file or an argument is invalid."""


class StateError(PipeError):
    """A saved state, or the state of another rank, does not match this loader."""


class StorageError(PipeError):
    """The storage or the machine failed, not a sample, so `on_error` never hides it."""


class MissingPackageError(PipeError, ImportError):
    """An optional package is needed and not installed."""


class WorkerError(PipeError, RuntimeError):
    """A worker died or timed out. The state is intact, and requesting the batch again starts new workers."""


class PipeWarning(UserWarning):
    """Data is left out, repeated or skipped, or something is slower than it could be."""


class SampleError(PipeError):
    """One sample or file is bad. Raise it in your own stage to let `on_error` handle the sample.

    `cause` says what is wrong and how to fix it. The loader fills in `key` and `stage`.
    """

    def __init__(
        self,
        cause: str,
        *,
        file: str | None = None,
        kind: ErrorKind = "unreadable",
        key: str | None = None,
        stage: str | None = None,
    ) -> None:
        super().__init__(cause)
        self.cause = redact(str(cause))
        self.file = file
        self.kind = kind
        self.key = key
        self.stage = stage
        self.source = 0  # the index of the source in a mix

    def __str__(self) -> str:
        text = f"{redact(str(self.file))}: {self.cause}" if self.file else self.cause
        key = self.key and redact(str(self.key))  # a manifest's key may be a signed URL
        where = [f"{label} {value}" for label, value in (("sample", key), ("stage", self.stage)) if value]
        return f"{text} [{', '.join(where)}]" if where else text


def add_note(error: BaseException, note: str) -> None:
    """Do the same as `error.add_note`, which Python 3.10 lacks."""
    error.__notes__ = [*getattr(error, "__notes__", ()), redact(note)]


# While this holds a list, `warn` records its messages there, so that a cached table can repeat them.
emitted_warnings: ContextVar[list[str] | None] = ContextVar("latentpipes_warnings", default=None)


def warn(message: str) -> None:
    message = redact(message)
    if (messages := emitted_warnings.get()) is not None:
        messages.append(message)
    warnings.warn(message, PipeWarning, stacklevel=2)
