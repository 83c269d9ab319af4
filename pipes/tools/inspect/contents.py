"""Describes a file's content from its header."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from PIL import Image

from ...errors import MissingPackageError, RecipeError, SampleError
from ...formats import manifest, mds, tar
from ...formats.built_in import Columnar
from ...formats.manifest.columns import fold
from ...formats.registry import FORMATS, Format, UnknownFormat, call_with_format
from ...storage import File, Storage, member_path, paths
from ...tensors.dtypes import name_of
from ...tensors.tree import TENSORS, from_numpy, leaves
from .heads import HEAD, MAX_WHOLE, RECORDS, first_records, is_list_of_objects
from .names import extension_of

MAX_SMALL = 16  # the most numbers in a cell of a manifest

MANIFESTS = {extension: format for extension, format in manifest.EXTENSIONS.items() if format != "parquet"}

Form = Literal["tensors", "mds", "tar", "columns", "video", "audio", "image", "manifest", "value", "other"]
MEDIA: Sequence[Form] = "image", "video", "audio"


@dataclass(frozen=True)
class Item:
    """The type and shape of one value in a file."""

    dtype: str
    shape: tuple[int, ...] | None = None  # None unless it is a tensor


@dataclass
class Content:
    """A summary of what one file holds."""

    form: Form = "other"
    format: str | None = None
    items: dict[str, Item] = field(default_factory=dict)  # by dotted key; "" is a whole file
    keys: list[str] = field(default_factory=list)  # the top-level keys or columns
    optional: list[str] = field(default_factory=list)  # the members that only some samples of a tar have
    large: list[str] = field(default_factory=list)  # the columns that stay out of the table
    records: list[dict[str, Any]] = field(default_factory=list)  # a manifest's first records
    error: str | None = None

    @property
    def outline(self) -> object:
        """Return a value that is equal for files with the same role in a dataset."""
        if self.form in ("columns", "manifest"):
            return frozenset(self.keys)
        if self.form != "tensors":
            return self.form
        ranks = {re.sub(r"\d+", "", key): len(x.shape) for key, x in self.items.items() if x.shape is not None}
        return frozenset(ranks.items())


def read_content(storage: Storage, path: str, allow_pickle: bool, encoding: str | None) -> Content:
    try:
        file, extension = storage.open(path), extension_of(path).lower()
        is_scanned = extension in (".tar", ".gz", *FORMATS["torch"].endings)  # their readers would search all of it
        if is_scanned and file.size > MAX_WHOLE and not any(file.read(8, HEAD)):
            raise file.bad("it starts with zeros. It may be an unfinished copy.")
        if re.search(r"\.mds(\.\w+)?$", path):
            return _mds(storage, path, allow_pickle)
        if re.search(r"\.(tar|tgz|tar\.\w+)$", path):
            return _tar(storage, path, allow_pickle, encoding)
        if extension == ".jsonl" and not file.size:  # such as the report of a check that found nothing
            return Content()
        if extension in MANIFESTS and (found := _manifest(file, MANIFESTS[extension], encoding)):
            return found
        return _single(storage, file, allow_pickle, encoding)
    except UnknownFormat:
        return Content()
    except (SampleError, RecipeError, MissingPackageError) as error:
        return Content(error=str(error))


def _single(storage: Storage, file: File, allow_pickle: bool, encoding: str | None) -> Content:
    def read(format: type[Format]) -> Content:
        name = next(name for name, known in FORMATS.items() if known is format)
        if issubclass(format, Columnar):
            return _columns(storage, file, format(), name)
        if name == "video":
            from ...formats.audio import is_sound_only  # loads FFmpeg

            format = FORMATS[name := "audio" if is_sound_only(file) else name]
        if (shape := format().shape(file)) is not None:
            form = next((form for form in MEDIA if form == name), None)
            dtype = "sound" if form == "audio" else "pixels" if form else ""
            return Content(form or "tensors", name, {"": Item(dtype, tuple(shape))})
        if file.size > MAX_WHOLE and name in ("gzip", "json", "text", "number", "pickle"):
            return Content(format=name)
        value = from_numpy(format(allow_pickle, encoding).read(file))
        items = items_of(value)
        form = "tensors" if any(item.shape is not None for item in items.values()) else "value"
        return Content(form, name, items, list(map(str, value)) if isinstance(value, Mapping) else [])

    return call_with_format(file, read)


def _columns(storage: Storage, file: File, format: Columnar, name: str) -> Content:
    """Describe a columnar file. A Parquet file without tensors, images or bytes counts as a manifest."""
    outlines, parsed = format.outline(storage, file), format.open(file)
    items = {
        key: Item("pixels", (x.shape or ())[1:]) if x.dtype == "image" else Item(_plain_type(x.dtype), x.shape)
        for key, x in outlines.items()
    }
    large = [key for key, x in outlines.items() if x.is_loaded]
    if name != "parquet" or any(items[x].shape is None or math.prod(items[x].shape or ()) > MAX_SMALL for x in large):
        return Content("columns", name, items, list(items), large=large)
    rows = next(parsed.checked(0, parsed.small, RECORDS)).slice(0, RECORDS).to_pylist() if parsed.edges[-1] else []
    records = [{fold(key): value for key, value in row.items()} for row in rows]
    return Content("manifest", name, items, [fold(key) for key in items], records=records)


def items_of(value: Any) -> dict[str, Item]:
    return {key: _item(leaf) for key, leaf in leaves(value)}


def _item(value: Any) -> Item:
    if isinstance(value, mds.RawBytes):
        return Item("bytes")
    if isinstance(value, TENSORS):
        return Item(name_of(value.dtype), tuple(value.shape))
    if isinstance(value, Image.Image):
        return Item("pixels", (value.height, value.width))
    return Item("text" if isinstance(value, str) else "null" if value is None else type(value).__name__)


def _manifest(file: File, format: str, encoding: str | None) -> Content | None:
    """Describe a manifest. Return None for a caption, and for JSON that is not a list of records."""
    head = file.read(0, min(file.size, HEAD))
    if format == "lines" and not re.match(rb"(\S[^\n]*\.\w{2,12}\r?\n){2}", head):  # a list of files
        return None
    if format == "json" and not is_list_of_objects(head):
        return None
    table = manifest.read_manifest(first_records(file), format=format, encoding=encoding).drop_columns([manifest.LINE])
    items = {column.name: Item(_plain_type(str(column.type))) for column in table.schema}
    return Content("manifest", format, items, table.column_names, records=table.slice(0, RECORDS).to_pylist())


def _plain_type(name: str) -> str:
    if name.startswith(("extension", "struct", "list", "large_list", "map")):
        return "nested"
    return "text" if "string" in name else {"double": "float64", "float": "float32"}.get(name, name)


def _tar(storage: Storage, path: str, allow_pickle: bool, encoding: str | None) -> Content:
    """Describe the members of a tar's first samples. `keys` are the extensions that nearly all samples have."""
    samples: dict[str, dict[str, tar.Member]] = {}
    for member in tar.read_members(storage, storage.open(path)):
        if match := re.fullmatch(r"((?:.*/)?[^./]+)\.([^/]+)", member[0]):
            samples.setdefault(match[1], {})[match[2].lower()] = member
    items: dict[str, Item] = {}
    members = {extension: member for sample in reversed(samples.values()) for extension, member in sample.items()}
    for extension, member in sorted(members.items())[:64]:
        try:
            inner = _single(storage, storage.open(member_path(path, *member)), allow_pickle, encoding).items
        except (SampleError, RecipeError):
            inner = {}
        items |= {f"{extension}:{key}" if key else extension: x for key, x in (inner or {"": Item("bytes")}).items()}
    counts = Counter(extension for sample in samples.values() for extension in sample)
    usual = sorted(extension for extension, count in counts.items() if count >= 0.9 * len(samples))
    return Content("tar", "tar", items, usual, sorted(x for x, count in counts.items() if count < len(samples)))


def _mds(storage: Storage, path: str, allow_pickle: bool) -> Content:
    folder, name = paths.parent(path), paths.basename(path)
    while not storage.is_file(f"{folder}/index.json") and name.count("/") < 2:  # only a merged index may be left
        folder, name = paths.parent(folder), f"{paths.basename(folder)}/{name}"
    shard = mds.find_shard(storage, folder, name[: name.rindex(".mds") + 4])
    columns: Sequence[str] = [x for x, encoding in shard.columns.items() if allow_pickle or encoding != "pkl"]
    row = mds.read_rows(storage, mds.open_shard(storage, folder, shard), shard, [0], columns, allow_pickle=allow_pickle)
    items = {x: _item(row[x][0]) if x in row else Item("pickle") for x in shard.columns}
    images = [x for x, encoding in shard.columns.items() if encoding in ("pil", "png", "jpeg")]
    items |= {x: Item("pixels", (items[x].shape or ())[-2:]) for x in images}
    return Content("mds", "mds", items, list(columns))
