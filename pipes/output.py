"""Writes output files atomically: readers see either the old file or the complete new one."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .errors import MissingPackageError, RecipeError, StorageError
from .storage import Storage, local, paths

PARTIAL = ".latentpipes-{}.partial"  # the name of a file that is still being written


def writable(path: paths.PathLike) -> Path:
    """Return `path` as a local file that can be written. Commands call this to fail before their long work."""
    if paths.is_url(os.fspath(path)):
        raise RecipeError(f"{paths.redact(os.fspath(path))}: results are written to local files. Give a local path.")
    target = Path(path).expanduser()
    if target.is_dir():
        raise RecipeError(f"{path} is a folder. Give the name of a file.")
    if target.exists() and not target.is_file():  # such as /dev/null
        return target
    target = target.resolve()
    if not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        raise RecipeError(f"{path}: {target.parent} is not a writable folder. Give another path.")
    return target


def write_file(path: paths.PathLike, data: bytes) -> None:
    target = writable(path)
    if target.exists() and not target.is_file():
        target.write_bytes(data)
    else:
        _replace(target, [data])


def write_atomically(storage: Storage, path: str, chunks: Iterable[bytes | memoryview]) -> None:
    """Write to a normalized path or URL, and create its folder if necessary."""
    with _writing(path):
        if not paths.is_url(path):
            os.makedirs(paths.parent(path), exist_ok=True)
            _replace(Path(path), chunks)
            return
        system, target = _file_system(storage, path)
        upload_path = target
        if not system.async_impl:  # async ones are object stores, which have no folders and show only complete uploads
            system.makedirs(paths.parent(target), exist_ok=True)
            upload_path = f"{paths.parent(target)}/{_partial_name()}"
        file = system.open(upload_path, "wb")
        try:
            for chunk in chunks:
                file.write(chunk)
        except BaseException:
            with suppress(Exception):
                file.discard()
                file.closed = True  # else the garbage collector would finish the upload
            raise
        file.close()
        if upload_path != target:
            system.mv(upload_path, target)


def remove(storage: Storage, path: str) -> None:
    """Delete a file, if it still exists."""
    with _writing(path), suppress(FileNotFoundError):
        if paths.is_url(path):
            system, target = _file_system(storage, path)
            system.rm_file(target)
        else:
            os.unlink(path)
            local.close_descriptors(path)


def _partial_name() -> str:
    return PARTIAL.format(os.urandom(6).hex())


def _replace(target: Path, chunks: Iterable[bytes | memoryview]) -> None:
    partial = target.with_name(_partial_name())
    try:
        with partial.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _file_system(storage: Storage, url: str) -> Any:
    """Return the fsspec file system of `url`, and the path within it."""
    import fsspec

    if paths.is_web(url):
        raise RecipeError(f"{paths.shown(url)}: a web server cannot be written to. Give a folder or a bucket.")
    try:
        return fsspec.core.url_to_fs(url, **storage.options_for(url))
    except ImportError as error:
        raise MissingPackageError(f"Writing to {paths.shown(url)} needs another package: {error}") from None


@contextmanager
def _writing(path: str) -> Iterator[None]:
    try:
        yield
    except (RecipeError, MissingPackageError, MemoryError):
        raise
    except Exception as error:  # each file system has different exception classes
        cause = paths.redact(getattr(error, "strerror", None) or f"{type(error).__name__}: {error}")
        raise StorageError(
            f"{paths.redact(path)} cannot be written: {cause}. Check the free space there, and your permissions."
        ) from None
