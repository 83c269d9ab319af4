"""Runs the command line. A command's module, and with it torch, is imported only when that command runs."""

import importlib
import json
import os
import sys
import traceback
import warnings
from collections.abc import Sequence

from ..errors import PipeError, PipeWarning
from .parser import parse
from .text import escape_controls

COULD_NOT_RUN = 2


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    args = parse(argv)
    with warnings.catch_warnings():
        warnings.simplefilter("default", PipeWarning)
        warnings.showwarning = lambda message, *_, **__: print(
            escape_controls(f"warning: {message}", "\n"), file=sys.stderr
        )
        try:
            for module in args.imports:
                _import(module)
            status: int = importlib.import_module(f".{args.command}", __name__).main(args)
            sys.stdout.flush()
            return status
        except KeyboardInterrupt:
            return 130
        except BrokenPipeError:  # as after `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except Exception as error:
            message = report_error(error)
            if args.json:
                print(json.dumps({"error": message}))
            return COULD_NOT_RUN


def _import(name: str) -> None:
    from ..core.functions import import_module  # it imports torch

    import_module(name.removesuffix(".py"))


def report_error(error: Exception) -> str:
    """Print an expected failure as a message, or a bug with its traceback. Return the message."""
    if isinstance(error, PipeError | OSError | MemoryError):
        message = str(error) or type(error).__name__
        print(escape_controls(f"error: {message}", "\n"), file=sys.stderr)
        return message
    traceback.print_exception(error)
    return f"{type(error).__name__}: {error}"
