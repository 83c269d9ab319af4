"""Finds a file format by its name, a file's extension or a file's first bytes."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, ClassVar, TypeVar

from ..errors import RecipeError, SampleError
from ..messages import suggest
from ..storage import File, Storage, paths

T = TypeVar("T")
F = TypeVar("F", bound=type["Format"])

_HEAD = 64  # bytes that a format is recognised by


class UnknownFormat(RecipeError):
    """No registered format can read the file."""


class Format:
    """Subclass this with `endings`, `first_bytes` and `read`, and pass the class to `register_format`."""

    endings: ClassVar[Sequence[str]] = ()  # such as ".h5"
    first_bytes: ClassVar[Sequence[bytes]] = ()
    detects_itself: ClassVar[bool] = False  # it raises for files of other formats, so it can be tried on any file

    def __init__(self, allow_pickle: bool = False, encoding: str | None = None) -> None:
        self.allow_pickle, self.encoding = allow_pickle, encoding

    @classmethod
    def recognizes(cls, head: bytes) -> bool:
        return head.startswith(tuple(cls.first_bytes))

    def read(self, file: File) -> Any:
        """Return the content: plain values in dicts and lists, with a `Ref` for each tensor that is read in place."""
        name = type(self).__name__.lower()
        raise UnknownFormat(f"{file.path}: the format {name} needs a stage such as decode_frames or decode_audio.")

    def shape(self, file: File) -> Sequence[int] | None:
        """Return the shape from the header if `read` would have to decode, or None to take it from the content."""
        return None

    def declared_size(self, file: File) -> int | None:
        """Return the file size that the header declares, so that shapes can still be read from a truncated file."""
        return None

    def open_shard(self, storage: Storage, root: str, name: str) -> File:
        return storage.open(paths.join(root, name))

    def rows(self, storage: Storage, root: str, name: str) -> Any:
        """Return a shard's content, in which each tensor or list has one entry per row."""
        return self.read(self.open_shard(storage, root, name))


FORMATS: dict[str, type[Format]] = {}


def register_format(format: F, name: str | None = None) -> F:
    """Let `load_file`, `file_rows` and `probe` read a format. Its name is its class's, in lower case. A decorator."""
    if not (isinstance(format, type) and issubclass(format, Format)):
        raise RecipeError(f"register_format takes a subclass of lp.extend.Format, not {format!r}.")
    if isinstance(format.endings, str) or isinstance(format.first_bytes, bytes):
        raise RecipeError(f"{format.__name__}: endings and first_bytes are lists, such as ['.h5'] and [b'HDF'].")
    FORMATS[name or format.__name__.lower()] = format
    return format


def format_named(name: str) -> type[Format]:
    if name not in FORMATS:
        raise RecipeError(f"there is no format {name!r}. {suggest(name, FORMATS)}")
    return FORMATS[name]


def _by_extension(path: str) -> type[Format] | None:
    path = path.removesuffix("?***").lower()  # the redacted query of a signed URL
    return next((format for format in reversed(FORMATS.values()) if path.endswith(tuple(format.endings))), None)


def has_value(path: str) -> bool:
    """Return whether the path's extension belongs to a format that implements `read`."""
    format = _by_extension(path.lower().removesuffix(".gz"))
    return format is not None and format.read is not Format.read


def call_with_format(file: File, use: Callable[[type[Format]], T], name: str | None = None) -> T:
    """Call `use` with the format `name`. Without one, try the file's extension first and then its first bytes."""
    if name is not None:
        return use(format_named(name))
    by_extension, failure = _by_extension(file.path), None
    if by_extension is not None:
        try:
            return use(by_extension)
        except SampleError as error:
            failure = error
    head = file.read(0, min(file.size, _HEAD))
    for format in reversed(FORMATS.values()):
        if format is not by_extension and format.recognizes(head):
            try:
                return use(format)
            except SampleError as error:
                failure = failure or error
    if failure is not None:
        raise failure
    for format in FORMATS.values():
        if format.detects_itself:
            with suppress(SampleError, UnknownFormat):
                return use(format)
    raise UnknownFormat(f"{file.path}: its format cannot be detected from its extension or first bytes. Give `format`.")


def read_any(file: File, format: str | None = None, allow_pickle: bool = False, encoding: str | None = None) -> Any:
    return call_with_format(file, lambda kind: kind(allow_pickle, encoding).read(file), format)


def with_declared_size(file: File, format: str | None) -> File:
    """Pad or cut a damaged file to the size that its header declares. Only its shapes may be used."""

    def resized(kind: type[Format]) -> File:
        if (size := kind().declared_size(file)) is None:
            raise file.bad("its header declares no size.")
        return _Resized(file, size)

    return call_with_format(file, resized, format)


class _Resized(File):
    def __init__(self, file: File, size: int) -> None:
        super().__init__(file.path, size, file.stamp)
        self._file = file

    def read_into(self, offset: int, target: memoryview) -> None:
        data = self._file.read(min(offset, self._file.size), max(min(len(target), self._file.size - offset), 0))
        target[:] = data.ljust(len(target), b"\0")
