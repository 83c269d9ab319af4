"""The pickle in a file of `torch.save`, read without running any of it.

Each name that it may call stands for a function of this module, which notes what to build. The result is an outline
that knows nothing of a file, so files that hold the same pickle share one.
"""

import io
import math
import pickle
import pickletools
from collections import OrderedDict
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch

from ..errors import SampleError
from ..storage import File
from ..tensors.lazy import Shape
from ..tensors.ref import Ref, check_shape
from ..tensors.tree import materialize

MAX_UNBACKED = 1 << 30  # bytes of an expanded or sparse tensor, whose values the file does not hold
MAX_ITEMS = 1 << 24  # that a pickle may stand for by naming the same lists again and again

NO_VALUES = "it holds a meta tensor, which has no values. Save ordinary tensors."
NO_SHAPE = "it holds a nested tensor, which has no one shape. Save ordinary tensors."


class UnsafeGlobalError(Exception):
    """The pickle needs the class or function with this name, which is not known to be harmless."""


class TensorStorage(NamedTuple):
    key: str
    dtype: torch.dtype
    nbytes: int


class Outline(NamedTuple):
    content: Any
    storages: dict[str, TensorStorage]


Places = dict[str, tuple[File, int]]  # where the bytes of each storage start


class _View(NamedTuple):
    key: str
    dtype: torch.dtype
    skip: int
    shape: Shape
    strides: Shape


class _Later(NamedTuple):
    """A tensor that is computed from the values of others."""

    function: Callable[..., torch.Tensor]
    arguments: tuple[Any, ...]


def pickle_end(data: bytes, start: int = 0) -> int:
    """Where the pickle at `start` ends. Python's unpickler allocates what a length or an index says, so check those."""
    stream = io.BytesIO(data)
    stream.seek(start)
    for opcode, argument, _ in pickletools.genops(stream):
        if opcode.code in "pr" and not 0 <= argument <= len(data):  # type: ignore[operator]  # PUT, LONG_BINPUT
            raise ValueError("an index is out of range")
        if opcode.code in "\x82\x83\x84":  # EXT, whose objects need not pass `find_class`
            raise ValueError("it uses a private extension of pickle")
    return stream.tell()


def read_outline(data: bytes) -> Outline:
    """Of a pickle that has passed `pickle_end`."""
    unpickler = _Unpickler(io.BytesIO(data), encoding="utf-8")
    unpickler.storages = {}
    content = unpickler.load()
    if _count(content, {}) > max(len(data), MAX_ITEMS):
        raise ValueError("it repeats its lists too often")
    return Outline(content, unpickler.storages)


def build(item: Any, places: Places) -> Any:
    """A copy of an outline's content, with a `Ref` for each tensor that can be read in place."""
    kind = type(item)
    if kind is _View:
        file, start = places[item.key]
        check_shape(item.shape, file.size)
        return Ref(file, start, item.dtype, ()).restrided(item.skip, item.shape, item.strides)
    if kind is dict or kind is OrderedDict:
        return {key: build(value, places) for key, value in dict.items(item)}
    if kind is list or kind is tuple:
        return kind([build(value, places) for value in item])
    if kind is _Later:
        return item.function(*materialize(build(item.arguments, places)))
    if kind is TensorStorage:
        return build(_tensor(item, 0, (item.nbytes // item.dtype.itemsize,), (1,)), places)
    return item.copy() if kind is set or kind is bytearray else item


def _count(item: Any, known: dict[int, int]) -> int:
    if type(item) is FunctionType:
        raise UnsafeGlobalError("class or function")
    if type(item) not in (dict, OrderedDict, list, tuple, _Later):
        return 1
    if id(item) not in known:
        parts = item[1:] if type(item) is _Later else dict.values(item) if isinstance(item, dict) else item
        known[id(item)] = 1 + sum(_count(part, known) for part in parts)
    return known[id(item)]


def _view(storage: TensorStorage, dtype: torch.dtype, skip: int, shape: Shape, strides: Shape) -> _View:
    shape, strides = tuple(shape), tuple(strides)
    if type(storage) is not TensorStorage or type(dtype) is not torch.dtype:
        raise ValueError("a tensor has no storage")
    if not all(type(number) is int and 0 <= number < 1 << 60 for number in (skip, *shape, *strides)):
        raise ValueError("a tensor has an impossible shape")
    end = skip + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) + 1
    if all(shape) and end * dtype.itemsize > storage.nbytes:
        raise ValueError(f"a tensor of shape {list(shape)} does not fit its {storage.nbytes:,} bytes")
    _check_backed(shape, dtype, storage.nbytes)
    return _View(storage.key, dtype, skip, shape, strides)


def _check_backed(shape: Shape, dtype: torch.dtype, stored: int) -> None:
    if (size := math.prod(shape) * dtype.itemsize) > max(stored, MAX_UNBACKED):
        raise SampleError(
            f"an expanded or sparse tensor of shape {list(shape)} would take {size:,} bytes. "
            "The file is damaged, or needs that tensor saved dense and contiguous."
        )


def _tensor(
    storage: TensorStorage, skip: int, shape: Shape, strides: Shape, dtype: torch.dtype | None = None, flags: Any = None
) -> _View | _Later:
    view = _view(storage, dtype or storage.dtype, skip, shape, strides)
    if view.dtype in _INTEGERS:
        raise ValueError("a quantised tensor has no scale")
    return _Later(_resolved, (view, flags.get("conj"), flags.get("neg"))) if flags else view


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
    storage: TensorStorage, skip: int, shape: Shape, strides: Shape, scheme: tuple[Any, ...], *_: Any
) -> _Later:
    return _Later(_dequantised, (_view(storage, _INTEGERS[storage.dtype], skip, shape, strides), storage.dtype, scheme))


def _dequantised(integers: torch.Tensor, dtype: torch.dtype, scheme: tuple[Any, ...]) -> torch.Tensor:
    """By torch's own arithmetic, whose rounding differs between schemes."""
    if scheme[0] != torch.per_tensor_affine and {len(scheme[1]), len(scheme[2])} != {integers.shape[scheme[3]]}:
        raise ValueError("a quantised tensor does not have one scale for each channel")
    storage = torch.TypedStorage(wrap_storage=integers.untyped_storage(), dtype=dtype, _internal=True)
    rebuild: Any = torch._utils._rebuild_qtensor  # noqa: SLF001  # saved files name it, so it cannot change
    tensor: torch.Tensor = rebuild(storage, 0, integers.shape, integers.stride(), scheme, False, OrderedDict())
    return tensor.dequantize()


def _refuse(cause: str) -> None:
    raise SampleError(cause)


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
_CONSTANTS |= {  # a class of storages stands for its dtype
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
    "torch._tensor._rebuild_from_type_v2": lambda function, _, args, __: function(*args),  # one with attributes
    "torch._utils._rebuild_sparse_tensor": lambda *args: _Later(_sparse, args),
    "torch._utils._rebuild_qtensor": _quantised,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda *args: _Later(torch.Tensor.to, args[:2]),
    "torch._utils._rebuild_meta_tensor_no_storage": lambda *_: _refuse(NO_VALUES),
    "torch._utils._rebuild_nested_tensor": lambda *_: _refuse(NO_SHAPE),
    "torch.serialization._get_layout": _CONSTANTS.__getitem__,
    "torch.Tensor": lambda: _refuse(NO_VALUES),  # these two are named, and never called
    "torch.nn.parameter.Parameter": lambda: _refuse(NO_VALUES),
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": dict,
    "_codecs.encode": lambda text, _: text.encode("latin-1"),  # how protocol 2 spells bytes
    "builtins.bytes": lambda: b"",
    "builtins.bytearray": lambda data=b"": bytearray(memoryview(data)),  # never a length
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
        return lambda *args: _FUNCTIONS[name](*args)  # a new one, since a pickle can set attributes of what it gets

    def persistent_load(self, saved: Any) -> TensorStorage:
        kind, dtype, key, _, count, *part_of = saved
        if any(part_of):
            raise UnsafeGlobalError("view of a storage")  # which torch wrote before 0.4
        if (kind, type(dtype), type(key), type(count)) != ("storage", torch.dtype, str, int) or count < 0:
            raise ValueError("a storage is described wrongly")
        storage = TensorStorage(key, dtype, count * dtype.itemsize)
        if self.storages.setdefault(key, storage).nbytes != storage.nbytes:
            raise ValueError("a storage has two sizes")
        return storage
