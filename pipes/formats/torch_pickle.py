"""Parses the pickle in a `torch.save` file without running any code from it.

Each global that the pickle may call is replaced by a function here that only records what to build. The result is an
`Outline`, which does not refer to a file, so files that hold the same pickle can share one.
"""

import io
import math
import pickle
import pickletools
from collections import OrderedDict
from collections.abc import Callable
from types import FunctionType
from typing import Any, Literal, NamedTuple, NoReturn

import torch

from ..errors import SampleError
from ..storage import File
from ..tensors.lazy import Shape
from ..tensors.ref import Ref, check_empty_shape
from ..tensors.tree import materialize

MAX_UNBACKED = 1 << 30  # bytes of an expanded or sparse tensor, whose values the file does not hold
MAX_ITEMS = 1 << 24  # items that a pickle may expand to by referring to the same lists repeatedly


class UnsafeGlobalError(Exception):
    """The pickle needs the class or function with this name, which is not known to be harmless."""


class TensorStorage(NamedTuple):
    key: str
    dtype: torch.dtype
    nbytes: int


class Outline(NamedTuple):
    """A saved object with placeholders for its tensors, and the storages that they use."""

    content: Any
    storages: dict[str, TensorStorage]


StorageLocations = dict[str, tuple[File, int]]  # the file and offset of each storage


class _View(NamedTuple):
    key: str
    dtype: torch.dtype
    offset: int
    shape: Shape
    strides: Shape


class _Computed(NamedTuple):
    """A tensor that is computed from the values of others."""

    function: Callable[..., torch.Tensor]
    arguments: tuple[Any, ...]


def pickle_end(data: bytes, start: int = 0) -> int:
    """Return where the pickle at `start` ends. Check its lengths and indices, which Python's unpickler allocates."""
    stream = io.BytesIO(data)
    stream.seek(start)
    for opcode, argument, _ in pickletools.genops(stream):
        if opcode.code in "pr" and not 0 <= argument <= len(data):  # type: ignore[operator]  # PUT, LONG_BINPUT
            raise ValueError("an index is out of range")
        if opcode.code in "\x82\x83\x84":  # EXT, whose objects need not pass `find_class`
            raise ValueError("it uses a private extension of pickle")
    return stream.tell()


def read_outline(data: bytes) -> Outline:
    """Return the outline of a pickle that `pickle_end` has checked."""
    unpickler = _Unpickler(io.BytesIO(data), encoding="utf-8")
    unpickler.storages = {}
    content = unpickler.load()
    if _count_items(content, {}) > max(len(data), MAX_ITEMS):
        raise ValueError("it repeats its lists too often")
    return Outline(content, unpickler.storages)


def build(item: Any, locations: StorageLocations) -> Any:
    """Return a copy of an outline's content, with a `Ref` for each tensor that can be read in place."""
    kind = type(item)
    if kind is _View:
        file, start = locations[item.key]
        check_empty_shape(item.shape, file.size)
        return Ref(file, start, item.dtype, ()).restrided(item.offset, item.shape, item.strides)
    if kind is dict or kind is OrderedDict:
        return {key: build(value, locations) for key, value in dict.items(item)}
    if kind is list or kind is tuple:
        return kind([build(value, locations) for value in item])
    if kind is _Computed:
        return item.function(*materialize(build(item.arguments, locations)))
    if kind is TensorStorage:
        return build(_tensor(item, 0, (item.nbytes // item.dtype.itemsize,), (1,)), locations)
    return item.copy() if kind is set or kind is bytearray else item


def _count_items(item: Any, known: dict[int, int]) -> int:
    """Return how many items `build` would create. `known` caches the counts by id."""
    if type(item) is FunctionType:
        raise UnsafeGlobalError("class or function")
    if type(item) not in (dict, OrderedDict, list, tuple, _Computed):
        return 1
    if id(item) not in known:
        parts = dict.values(item) if isinstance(item, dict) else item
        if type(item) is _Computed:
            parts = [item.arguments]
        known[id(item)] = 1 + sum(_count_items(part, known) for part in parts)
    return known[id(item)]


def _view(storage: TensorStorage, dtype: torch.dtype, offset: int, shape: Shape, strides: Shape) -> _View:
    shape, strides = tuple(shape), tuple(strides)
    if type(storage) is not TensorStorage or type(dtype) is not torch.dtype:
        raise ValueError("a tensor has no storage")
    if not all(type(number) is int and 0 <= number < 1 << 60 for number in (offset, *shape, *strides)):
        raise ValueError("a tensor has an impossible shape")
    end = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) + 1
    if all(shape) and end * dtype.itemsize > storage.nbytes:
        raise ValueError(f"a tensor of shape {list(shape)} does not fit its {storage.nbytes:,} bytes")
    _check_backed(shape, dtype, storage.nbytes)
    return _View(storage.key, dtype, offset, shape, strides)


def _check_backed(shape: Shape, dtype: torch.dtype, stored: int) -> None:
    if (size := math.prod(shape) * dtype.itemsize) > max(stored, MAX_UNBACKED):
        raise SampleError(
            f"an expanded or sparse tensor of shape {list(shape)} would take {size:,} bytes. "
            "The file is damaged, or needs that tensor saved dense and contiguous."
        )


def _tensor(
    storage: TensorStorage,
    offset: int,
    shape: Shape,
    strides: Shape,
    dtype: torch.dtype | None = None,
    flags: Any = None,
) -> _View | _Computed:
    view = _view(storage, dtype or storage.dtype, offset, shape, strides)
    if view.dtype in _INTEGERS:
        raise ValueError("a quantised tensor has no scale")
    return _Computed(_resolved, (view, flags.get("conj"), flags.get("neg"))) if flags else view


def _resolved(tensor: torch.Tensor, is_conjugate: bool, is_negative: bool) -> torch.Tensor:
    tensor = tensor.conj_physical() if is_conjugate else tensor
    return -tensor if is_negative else tensor


def _sparse(layout: torch.layout, parts: tuple[Any, ...]) -> torch.Tensor:
    if layout == torch.sparse_coo:
        indices, values, shape = parts[:3]
        tensor = torch.sparse_coo_tensor(indices, values, shape, device="cpu", check_invariants=True)
    else:
        tensor = torch.sparse_compressed_tensor(*parts, layout=layout, device="cpu", check_invariants=True)
    _check_backed(tensor.shape, tensor.dtype, 0)
    return tensor.to_dense()


def _quantised(
    storage: TensorStorage, offset: int, shape: Shape, strides: Shape, scheme: tuple[Any, ...], *_: Any
) -> _Computed:
    integers = _view(storage, _INTEGERS[storage.dtype], offset, shape, strides)
    return _Computed(_dequantised, (integers, storage.dtype, scheme))


def _dequantised(integers: torch.Tensor, dtype: torch.dtype, scheme: tuple[Any, ...]) -> torch.Tensor:
    """Dequantise with torch's arithmetic, whose rounding differs between schemes."""
    if scheme[0] != torch.per_tensor_affine and {len(scheme[1]), len(scheme[2])} != {integers.shape[scheme[3]]}:
        raise ValueError("a quantised tensor does not have one scale for each channel")
    storage = torch.TypedStorage(wrap_storage=integers.untyped_storage(), dtype=dtype, _internal=True)
    rebuild: Any = torch._utils._rebuild_qtensor  # noqa: SLF001  # saved files name it, so it cannot change
    tensor: torch.Tensor = rebuild(storage, 0, integers.shape, integers.stride(), scheme, False, OrderedDict())
    return tensor.dequantize()


def unsupported(kind: Literal["meta", "nested"]) -> NoReturn:
    """Raise for a kind of tensor that cannot go into a batch."""
    missing = "values" if kind == "meta" else "single shape"
    raise SampleError(f"it holds a {kind} tensor, which has no {missing}. Save ordinary tensors.")


_INTEGERS = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}

_STORAGES = {
    "Untyped": torch.uint8,
    "Byte": torch.uint8,
    "Char": torch.int8,
    "Short": torch.int16,
    "Int": torch.int32,
    "Long": torch.int64,
    "Bool": torch.bool,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Float": torch.float32,
    "Double": torch.float64,
    "ComplexFloat": torch.complex64,
    "ComplexDouble": torch.complex128,
    "QInt8": torch.qint8,
    "QUInt8": torch.quint8,
    "QInt32": torch.qint32,
}
_CONSTANTS = {
    f"torch.{name}": value
    for name, value in vars(torch).items()
    if type(value) in (torch.dtype, torch.qscheme, torch.layout)
}
_CONSTANTS |= {  # A storage class is replaced by its dtype.
    f"{module}.{name}Storage": dtype
    for name, dtype in _STORAGES.items()
    for module in ("torch", "torch.cuda", "torch.storage")
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": lambda *args: _tensor(*args[:4]),
    "torch._utils._rebuild_tensor_v2": lambda *args: _tensor(args[0], args[1], args[2], args[3], None, *args[6:]),
    "torch._utils._rebuild_tensor_v3": lambda *args: _tensor(*args[:4], *args[6:]),
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda function, _, args, __: function(*args),  # has attributes
    "torch._utils._rebuild_sparse_tensor": lambda *args: _Computed(_sparse, args),
    "torch._utils._rebuild_qtensor": _quantised,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda *args: _Computed(torch.Tensor.to, args[:2]),
    "torch._utils._rebuild_meta_tensor_no_storage": lambda *_: unsupported("meta"),
    "torch._utils._rebuild_nested_tensor": lambda *_: unsupported("nested"),
    "torch.serialization._get_layout": _CONSTANTS.__getitem__,
    "torch.Tensor": lambda: unsupported("meta"),  # Pickles name these two, but never call them.
    "torch.nn.parameter.Parameter": lambda: unsupported("meta"),
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": dict,
    "_codecs.encode": lambda text, _: text.encode("latin-1"),  # how protocol 2 stores bytes
    "builtins.bytes": lambda: b"",
    "builtins.bytearray": lambda data=b"": bytearray(memoryview(data)),  # An integer would allocate that many bytes.
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "builtins.complex": complex,
}


class _Unpickler(pickle.Unpickler):
    storages: dict[str, TensorStorage]

    def find_class(self, module: str, name: str) -> Any:
        name = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        if name not in _FUNCTIONS:
            raise UnsafeGlobalError(name)
        # Return a new function, because a pickle can set attributes on the objects that it gets.
        return lambda *args: _FUNCTIONS[name](*args)

    def persistent_load(self, saved: Any) -> TensorStorage:
        kind, dtype, key, _, count, *view_metadata = saved
        if any(view_metadata):
            raise UnsafeGlobalError("view of a storage")  # which torch wrote before 0.4
        if (kind, type(dtype), type(key), type(count)) != ("storage", torch.dtype, str, int) or count < 0:
            raise ValueError("a storage is described wrongly")
        storage = TensorStorage(key, dtype, count * dtype.itemsize)
        if self.storages.setdefault(key, storage).nbytes != storage.nbytes:
            raise ValueError("a storage has two sizes")
        return storage
