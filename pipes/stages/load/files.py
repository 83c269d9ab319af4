"""These stages open tensor files. They read only headers; the values go straight into the batch later."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar

from ...core.arguments import as_list, call
from ...core.names import Keys, is_glob, matching, select_keys
from ...core.optional import skips_absent_files
from ...core.rows import ABSENT, Rows, per_sample
from ...core.stage import Declaration, Fields, RowsStage
from ...formats.numpy import inflated, read_numpy
from ...formats.registry import format_named, has_value, read_any
from ...formats.safetensors import read_header
from ...formats.torch_file import read_torch
from ...storage import File, Storage
from ...tensors.ref import Ref
from ...tensors.tree import from_numpy, tensors
from ..sample.selection import Narrow
from .rows import LoadRows


def claim(content: Any, stage: RowsStage) -> Any:
    """Label the references in `content` with `stage`, so that errors and profiles name it."""
    label = stage.stage_label()
    for _, tensor in tensors(content):
        if isinstance(tensor, Ref):
            tensor.stage = label
    return content


@dataclass(frozen=True)
class _Load(LoadRows):
    """Makes fields of a file's content, or of the sample's row if the file is a shard."""

    field: str
    keys: Keys = None
    _: KW_ONLY
    to: str | None = None
    slice: Mapping[str, Any] | None = None

    needs_whole_file: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self.require(self.keys is None or self.to is None, "to rename keys, give a mapping {field: key}, not `to`")
        if self.slice is not None:
            self._narrow(["*"])

    def _read(self, file: File, format: str | None) -> Any:
        """Return the file's content. `format` is that of the source's shards, if it has one."""
        raise NotImplementedError

    def _narrow(self, fields: Sequence[str]) -> Narrow:
        return call(Narrow, "slice", (), {"fields": fields, **(self.slice or {})})

    def is_random(self) -> bool:
        return self.slice is not None and self.slice.get("start") == "random"

    def declare(self) -> Declaration:
        writes = [*self._named(), *as_list((self.slice or {}).get("report"))]
        return Declaration([self.field], writes, writes_more=self.keys is None and not self.to, loads=True)

    def noise_key(self) -> Sequence[str]:
        return [self.stage_name(), *self._named()]

    def _named(self) -> list[str]:
        if self.keys is None:
            return [self.to or self.field]
        return list(self.keys) if isinstance(self.keys, Mapping) else as_list(self.keys)

    def check_steps(self, rows: Rows) -> Iterator[RowsStage]:
        if not self.is_random() or rows.columns.get(self.field, [""])[0] is None:
            yield self
            return
        before = {id(x): x for _, x in tensors(rows.samples()[0])}
        yield self._unsliced  # so that the values outside the slice are checked too
        [sample] = rows.samples()
        yield self._narrow([name for name in sample if any(id(x) not in before for _, x in tensors(sample[name]))])

    @cached_property
    def _unsliced(self) -> "_Load":
        return replace(self, slice=None)

    @skips_absent_files
    def run(self, rows: Rows) -> None:
        row_column = self._row_column(rows)
        paths = rows[self.field]
        self.require(self.to is None or row_column is None, "rows are loaded by `keys`, not `to`")
        if row_column is not None and isinstance(paths[0], Hashable):  # otherwise `rows.read` says what is wrong
            names = self._load_rows(rows, paths, rows[row_column], partial(self._open_shard, rows))
        else:
            read = partial(self._fields, rows.table.formats.get(self.field), False)
            loaded = rows.read(self.field, read, self.needs_whole_file and self.slice is None)
            names = list(dict.fromkeys(name for fields in loaded.values() for name in fields))
            for name in names:
                rows[name] = per_sample(paths, {path: fields.get(name, ABSENT) for path, fields in loaded.items()})
        if self.slice is not None:
            self._narrow([name for name in names if any(tensors(rows[name][0]))]).run(rows)

    def _open_shard(self, rows: Rows, shard: str, numbers: list[int]) -> Mapping[str, Any]:
        file, format = rows.open(self.field, shard), rows.table.formats.get(self.field)
        if format == "numpy":
            file = inflated(rows.storage, file)  # otherwise each batch would inflate all of a compressed .npz
        return self._fields(format, True, file)

    def _fields(self, format: str | None, is_shard: bool, file: File) -> dict[str, Any]:
        content = self._read(file, format)
        if is_shard and not isinstance(content, Mapping):
            content = {self.field: content}
        if self.keys is not None:
            fields = select_keys(content, self.keys, file.path)
        elif self.to is None and isinstance(content, Mapping):
            fields = {str(key): value for key, value in content.items()}
        else:
            fields = {self.to or self.field: content}
        claimed: dict[str, Any] = claim({name: from_numpy(value) for name, value in fields.items()}, self)
        return claimed

    def _row_column(self, rows: Rows) -> str | None:
        return rows.table.row_columns.get(self.field)


@dataclass(frozen=True)
class LoadTorch(_Load):
    """Load a file that `torch.save` wrote, on the CPU.

        pipe.load_torch("path", keys=["mean", "logvar"])
        pipe.load_torch("path", keys={"text": "prompt.embeds.0"})

    Args:
        field: the field with the file's path
        keys: the fields to make: names, globs, or a mapping from field to key, where dots reach into dicts and lists.
            Without it, a dict gives a field for each entry, and anything else replaces `field`.
        to: one field for the whole content, instead of `keys`
        slice: arguments of `narrow`, for the loaded tensors
        allow_pickle: unpickle any object, which can run code. Otherwise only tensors and plain values are read.

    Sparse tensors become dense, and quantised ones float32.
    """

    _: KW_ONLY
    allow_pickle: bool = False

    needs_whole_file = True

    def _read(self, file: File, format: str | None) -> Any:
        content = read_torch(file, self.allow_pickle)
        if self.keys is None and not self.allow_pickle and not next(tensors(content), None):
            raise file.bad(f"it holds a {type(content).__name__} and no tensor. Write it again, or give `keys`.")
        return content


@dataclass(frozen=True)
class LoadNumpy(_Load):
    """Load a .npy or .npz file as tensors, or after `numpy_rows` the sample's row.

        pipe.load_numpy("path", to="latents")

    Args:
        field, keys, to, slice: as for `load_torch`
    """

    def _read(self, file: File, format: str | None) -> Any:
        wanted = list(self.keys.values()) if isinstance(self.keys, Mapping) else as_list(self.keys)
        content = read_numpy(file, (lambda name: any(matching(key, [name]) for key in wanted)) if wanted else None)
        if isinstance(content, dict) and not all(matching(key, content) for key in wanted):
            return read_numpy(file)  # so that the error can say what is there
        return content


@dataclass(frozen=True)
class LoadSafetensors(_Load):
    """Load tensors of a safetensors file, or after `safetensors_rows` the sample's row of each.

        pipe.load_safetensors("path", keys={"latents": "encoded_video"})

    Args:
        field, keys, to, slice: as for `load_torch`
        row: another column to take the row's number from
    """

    _: KW_ONLY
    row: str | None = None

    def _read(self, file: File, format: str | None) -> Any:
        if not (content := read_header(file).tensors):
            raise file.bad("it holds no tensor. Write it again.")
        return dict(content)

    def _fields(self, format: str | None, is_shard: bool, file: File) -> dict[str, Any]:
        return file.parsed(self._shard_fields) if is_shard else super()._fields(format, is_shard, file)

    def _shard_fields(self, file: File) -> dict[str, Any]:
        """Return a shard's fields for all batches to reuse. They are copies, as other stages label the originals."""
        return {name: copy(ref) for name, ref in super()._fields(None, True, file).items()}

    def _row_column(self, rows: Rows) -> str | None:
        return self.row or super()._row_column(rows)


@dataclass(frozen=True)
class LoadFile(RowsStage):
    """Replace paths by their files' content, in any registered format.

        pipe.load_file(["npy", "txt"])

    Args:
        fields: the fields with paths, as names or globs
        allow_pickle: as for `load_torch`
        keys, slice: make fields of one file's content, as `load_torch` does. After `file_rows` they are the sample's
            row of each.
        format: safetensors, torch, numpy, json, text (stripped), number (.cls, .id), pickle, gzip, image, bytes, or one
            that you registered. By default it is detected from the file's extension, or else its first bytes.
        encoding: of all the text files, if they are not Unicode
        raw: fields to give as bytes. If it is given, even as [], so is a file whose extension `load_file` cannot
            decode, such as .mp4, unless `format` is given.
    """

    fields: Fields
    allow_pickle: bool = False
    _: KW_ONLY
    keys: Keys = None
    slice: Mapping[str, Any] | None = None
    format: str | None = None
    encoding: str | None = None
    raw: Fields | None = None

    def __post_init__(self) -> None:
        self.require(self.keys is None or isinstance(self.fields, str), "keys are for one field")
        self.require(self.keys is not None or self.slice is None, "slice needs keys")
        self.require(self.keys is None or not self.raw, "give either keys or raw")
        if self.format is not None:
            format_named(self.format)
        for name in as_list(self.raw):
            is_loaded = any(matching(x, [name]) for x in as_list(self.fields))
            self.require(is_loaded or is_glob(name), f"raw names {name!r}, which is not among the fields")
        self._by_keys()

    def _by_keys(self) -> "_LoadKeys | None":
        return None if self.keys is None else _LoadKeys(str(self.fields), self.keys, slice=self.slice, stage=self)

    def declare(self) -> Declaration:
        by_keys = self._by_keys()
        return by_keys.declare() if by_keys else Declaration(as_list(self.fields), as_list(self.fields), loads=True)

    def prepared(self, storage: Storage) -> RowsStage:
        return self._by_keys() or self

    def check_steps(self, rows: Rows) -> Iterator[RowsStage]:
        """Yield one stage per field, so that a bad file does not hide the next."""
        return (self._for_field(name) for name in rows.names(as_list(self.fields)))

    def read(self, file: File, format: str | None = None) -> Any:
        return read_any(file, self.format or format, self.allow_pickle, self.encoding)

    def run(self, rows: Rows) -> None:
        for name in rows.require_names(as_list(self.fields)):
            self._for_field(name).load(rows)

    def _for_field(self, name: str) -> "LoadFile":
        if self.fields == name:
            return self
        return replace(self, fields=name, raw=self.raw and [x for x in as_list(self.raw) if matching(x, [name])])

    @skips_absent_files
    def load(self, rows: Rows) -> None:
        """Load the only field of this stage."""
        name = str(self.fields)
        rows[name] = per_sample(rows[name], rows.read(name, partial(self._content, name), whole=True))

    def _content(self, name: str, file: File) -> Any:
        is_raw = self.raw is not None and (
            any(matching(x, [name]) for x in as_list(self.raw)) or not (self.format or has_value(file.path))
        )
        return file.read() if is_raw else claim(self.read(file), self)


@dataclass(frozen=True, kw_only=True)
class _LoadKeys(_Load):
    """Runs instead of `load_file` when that has `keys`."""

    stage: LoadFile

    @classmethod
    def stage_name(cls) -> str:
        return LoadFile.stage_name()

    def _read(self, file: File, format: str | None) -> Any:
        return self.stage.read(file, format)
