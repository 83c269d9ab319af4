"""Writing a result to a file that the user named."""

import os
from pathlib import Path

from .errors import RecipeError
from .storage import paths


def writable(path: paths.PathLike) -> Path:
    """Lets a command refuse a path before its long work."""
    if paths.is_url(os.fspath(path)):
        raise RecipeError(f"{paths.redact(os.fspath(path))}: results are written to local files. Give a local path.")
    target = Path(path).expanduser()
    if target.is_dir():
        raise RecipeError(f"{path} is a folder. Give the name of a file.")
    if target.exists() and not target.is_file():  # such as /dev/null
        return target
    target = target.resolve()
    if not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        raise RecipeError(f"{path}: {target.parent} is not a folder that can be written to. Give another path.")
    return target


def write_file(path: paths.PathLike, data: bytes) -> None:
    """Readers see the old file or the whole new one."""
    target = writable(path)
    if target.exists() and not target.is_file():
        target.write_bytes(data)
        return
    partial = target.with_name(f".latentpipes-{os.urandom(6).hex()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
