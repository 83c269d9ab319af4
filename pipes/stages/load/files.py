"""Stages that open tensor files. They read headers; the values go straight into the batch later."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from ...core.arguments import as_list, call
from ...core.names import is_glob, matching
from ...core.rows import ABSENT, Rows, spread
from ...core.stage import Fields, RowsStage
from ...errors import SampleError
from ...formats.numpy import read_numpy
from ...formats.registry import read_any
from ...formats.safetensors import read_header
from ...formats.torch_file import read_torch
from ...messages import suggest
from ...storage import File
from ...tensors.columns import Picked, RowsOf
from ...tensors.ref import Ref
from ...tensors.tree import from_numpy, tensors
from ..sample.chance import Narrow

Keys = Fields | Mapping[str, str] | None


def pick(content: Any, keys: Keys, file: str) -> dict[str, Any]:
    """The fields that `keys` makes of a file's content."""
    if isinstance(keys, Mapping):
        return {name: look_up(content, key, file) for name, key in keys.items()}
    names = [x for key in as_list(keys) for x in (matching(key, _keys(content)) if is_glob(key) else [key])]
    return {name: look_up(content, name, file) for name in names or as_list(keys)}  # some key must match


def look_up(content: Any, key: str, file: str) -> Any:
    """The item at a dotted path. A key that has dots itself wins, and a glob must match exactly one."""
    value, rest = content, key
    while True:
        names = _keys(value)
        found = matching(rest, names) if rest in names or is_glob(rest) else ()
        if len(found) == 1:
            return value[names[found[0]]]
        head = max((name for name in names if rest.startswith(f"{name}.")), key=len, default=None)
        if head is None or found:
            if found:
                detail = f"It matches {', '.join(found)}; give one."
            elif names:
                detail = suggest(rest, names)
            else:
                kind = "tensor" if isinstance(value, Ref) else type(value).__name__
                detail = f"In its place is a {kind}, with no keys."
            raise SampleError(f"it has no key {key!r}. {detail}", file=file, kind="missing_key")
        value, rest = value[names[head]], rest[len(head) + 1 :]


def _keys(value: Any) -> dict[str, Any]:
    keys = value if isinstance(value, Mapping) else range(len(value)) if isinstance(value, list | tuple) else ()
    return {str(key): key for key in keys}


def claim(content: Any, stage: RowsStage) -> Any:
    """Mark the references in `content` as this stage's work."""
    label = stage.stage_label()
    for _, tensor in tensors(content):
        if isinstance(tensor, Ref):
            tensor.stage = label
    return content


@dataclass(frozen=True)
class _Load(RowsStage):
    field: str
    keys: Keys = None
    _: KW_ONLY
    to: str | None = None
    slice: Mapping[str, Any] | None = None

    needs_whole_file: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self.require(self.keys is None or self.to is None, "to rename keys, give a mapping {field: key}, not `to`")
        self._narrow(["*"])

    def _read(self, file: File) -> Any:
        raise NotImplementedError

    def _narrow(self, fields: Sequence[str]) -> Narrow | None:
        return None if self.slice is None else call(Narrow, "slice", (), {"fields": fields, **self.slice})

    def is_random(self) -> bool:
        return self.slice is not None and self.slice.get("start") == "random"

    def fields_written(self) -> Sequence[str]:
        if self.keys is None:
            return [self.to or self.field]
        return list(self.keys) if isinstance(self.keys, Mapping) else as_list(self.keys)

    def run(self, rows: Rows) -> None:
        loaded = rows.read(self.field, self._fields, self.needs_whole_file and self.slice is None)
        names = list(dict.fromkeys(name for fields in loaded.values() for name in fields))
        by_name = {name: {path: fields.get(name, ABSENT) for path, fields in loaded.items()} for name in names}
        rows.columns |= self._columns(rows, by_name)
        if self.slice is not None:
            narrow = self._narrow([name for name in names if next(tensors(rows[name][0]), None)])
            assert narrow is not None
            narrow.run(rows)

    def _fields(self, file: File) -> dict[str, Any]:
        content = self._read(file)
        if self.keys is not None:
            fields = pick(content, self.keys, file.path)
        elif self.to is None and isinstance(content, Mapping):
            fields = {str(key): value for key, value in content.items()}
        else:
            fields = {self.to or self.field: content}
        claimed: dict[str, Any] = claim({name: from_numpy(value) for name, value in fields.items()}, self)
        return claimed

    def _columns(self, rows: Rows, by_name: dict[str, dict[Any, Any]]) -> dict[str, Sequence[Any]]:
        """From each field's value in each file."""
        return {name: spread(rows[self.field], values) for name, values in by_name.items()}


@dataclass(frozen=True)
class LoadTorch(_Load):
    """Load the `torch.save` file whose path is in `field`, on the CPU.

    `keys` are the fields to make: names, globs, or a mapping from field to key, where "y_feat.0" reaches into
    dicts and lists. Without `keys`, a dict gives a field for each entry, and anything else replaces `field`;
    `to` takes the whole content instead. `slice` holds arguments of `narrow` for the loaded tensors. Only
    tensors and plain values are unpickled, unless `allow_pickle` is set. Sparse tensors become dense, and
    quantised ones float32.
    """

    _: KW_ONLY
    allow_pickle: bool = False

    needs_whole_file = True

    def _read(self, file: File) -> Any:
        content = read_torch(file, self.allow_pickle)
        if self.keys is None and not self.allow_pickle and not next(tensors(content), None):
            raise file.bad(f"it holds a {type(content).__name__} and no tensor. Write it again, or give `keys`.")
        return content


@dataclass(frozen=True)
class LoadNumpy(_Load):
    """Load the .npy or .npz file whose path is in `field`, as tensors. The arguments are `load_torch`'s."""

    def _read(self, file: File) -> Any:
        wanted = list(self.keys.values()) if isinstance(self.keys, Mapping) else as_list(self.keys)
        content = read_numpy(file, (lambda name: any(matching(key, [name]) for key in wanted)) if wanted else None)
        if isinstance(content, dict) and not all(matching(key, content) for key in wanted):
            return read_numpy(file)  # so that the error can say what is there
        return content


@dataclass(frozen=True)
class LoadSafetensors(_Load):
    """Load tensors of the safetensors file whose path is in `field`. The arguments are `load_torch`'s.

    After `safetensors_rows` it takes the sample's row of each tensor; `row` names another column to take the
    row number from.
    """

    _: KW_ONLY
    row: str | None = None

    def _read(self, file: File) -> Any:
        if not (content := read_header(file).tensors):
            raise file.bad("it holds no tensor. Write it again.")
        return dict(content)

    def _columns(self, rows: Rows, by_name: dict[str, dict[Any, Any]]) -> dict[str, Sequence[Any]]:
        column = self.row or rows.table.row_columns.get(self.field)
        if column is None:
            return super()._columns(rows, by_name)
        self.require(self.to is None, "rows are loaded by `keys`, not `to`")
        paths, numbers = rows[self.field], rows[column]
        picked: dict[Any, Picked] = {path: ([], []) for path in dict.fromkeys(paths)}
        for place, path in enumerate(paths):
            places, own = picked[path]
            places.append(place)
            own.append(numbers[place])
        are_numbers = set(map(type, numbers)) == {int}

        def one_by_one(refs: dict[Any, Any]) -> list[Any]:
            takers = {path: (lambda row: ABSENT) if ref is ABSENT else ref.row_taker() for path, ref in refs.items()}
            return [takers[path](row) for path, row in zip(paths, numbers, strict=True)]

        return {name: (are_numbers and RowsOf.of(refs, picked)) or one_by_one(refs) for name, refs in by_name.items()}


@dataclass(frozen=True)
class LoadFile(RowsStage):
    """Replace the paths in `fields` (names or globs) by each file's content, by the ending of its name.

    It reads .safetensors, .pt and .pth, .npy and .npz, .json, .txt (stripped), .cls (a number) and images.
    """

    fields: Fields
    allow_pickle: bool = False

    def fields_written(self) -> Sequence[str]:
        return as_list(self.fields)

    def run(self, rows: Rows) -> None:
        for name in rows.names(as_list(self.fields)):
            loaded = rows.read(name, lambda file: claim(read_any(file, self.allow_pickle), self), whole=True)
            rows[name] = spread(rows[name], loaded)
