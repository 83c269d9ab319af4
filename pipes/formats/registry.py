"""Every file format by its name, its endings and its first bytes."""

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
    """Nothing says how to turn this file into a value."""


class Format:
    """Subclass this with `endings`, `first_bytes` and `read`, and pass the class to `register_format`."""

    endings: ClassVar[Sequence[str]] = ()  # such as ".h5"
    first_bytes: ClassVar[Sequence[bytes]] = ()
    detects_itself: ClassVar[bool] = False  # it refuses what is not its own, so any file may be tried on it

    def __init__(self, allow_pickle: bool = False, encoding: str | None = None) -> None:
        self.allow_pickle, self.encoding = allow_pickle, encoding

    @classmethod
    def recognizes(cls, head: bytes) -> bool:
        return head.startswith(tuple(cls.first_bytes))

    def read(self, file: File) -> Any:
        """The content: plain values, in dicts and lists, with a `Ref` for each tensor that can be read in place."""
        raise NotImplementedError

    def shape(self, file: File) -> Sequence[int] | None:
        """From the header, for a format whose `read` has to decode. None: take it from the content."""
        return None

    def open_shard(self, storage: Storage, root: str, name: str) -> File:
        return storage.open(paths.join(root, name))

    def rows(self, storage: Storage, root: str, name: str) -> Any:
        """Like the content of a shard, where each tensor or list has one entry for each row."""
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


def in_its_format(file: File, use: Callable[[type[Format]], T], name: str | None = None) -> T:
    """`use` of the format `name`; by default of that of the file's ending, or if that fails, of its first bytes."""
    if name is not None:
        return use(format_named(name))
    path = file.path.removesuffix("?***").lower()  # a signed URL's query is shown so
    stated = next((format for format in reversed(FORMATS.values()) if path.endswith(tuple(format.endings))), None)
    failure = None
    if stated is not None:
        try:
            return use(stated)
        except SampleError as error:
            failure = error
    head = file.read(0, min(file.size, _HEAD))
    for format in reversed(FORMATS.values()):
        if format is not stated and format.recognizes(head):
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
    raise UnknownFormat(f"{file.path}: its format cannot be told from its ending or its first bytes. Give `format`.")


def read_any(file: File, format: str | None = None, allow_pickle: bool = False, encoding: str | None = None) -> Any:
    return in_its_format(file, lambda own: own(allow_pickle, encoding).read(file), format)
