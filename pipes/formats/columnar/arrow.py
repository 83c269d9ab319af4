"""Reads Arrow streams, as `datasets` saves them, and Arrow or Feather files."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from ...storage import File
from . import ipc
from .cells import Array
from .file import ArrowInput, ColumnFile
from .types import fields_of, leaves_of, plain, storage_of, validate_layout


class ArrowFile(ColumnFile):
    title = "an Arrow file"

    def _open(self) -> tuple[pa.Schema, list[int]]:
        messages, has_footer = ipc.messages(self.file)
        if has_footer:
            options = pa.ipc.IpcReadOptions(use_threads=False)
            schema = pa.ipc.open_file(ArrowInput(self.file), options=options).schema
        else:
            schema = pa.ipc.read_schema(pa.py_buffer(self.file.read(0, messages[0].end)))
        self._batches = [message for message in messages if message.kind == ipc.BATCH]
        self._dictionaries = [message for message in messages if message.kind == ipc.DICTIONARY]
        self._has_footer = has_footer
        self._arrays: dict[int, dict[str, Array]] = {}
        self._plain = {field.name for field in schema if plain(field.type) == field.type}
        return schema, [batch.rows for batch in self._batches]

    def in_place(self, part: int, names: Sequence[str]) -> bool:
        """Return whether these columns of a record batch can be read without decoding."""
        return not self._batches[part].is_compressed and self._plain.issuperset(names)

    def arrays(self, part: int) -> dict[str, Array]:
        """Return the location of each column of a record batch."""
        if part not in self._arrays:
            self._arrays[part] = self._locate(self._batches[part])
        return self._arrays[part]

    def _locate(self, batch: ipc.Message) -> dict[str, Array]:
        nodes, buffers, variadic = list(batch.nodes[::-1]), iter(batch.buffers), iter(batch.variadic)

        def array(field: pa.Field, column: str) -> Array:
            kind, (length, nulls) = storage_of(field.type), nodes.pop()
            is_indirect = pa.types.is_union(kind) or pa.types.is_run_end_encoded(kind)
            if min(getattr(kind, "list_size", 0), kind.byte_width if pa.types.is_fixed_size_binary(kind) else 0) < 0:
                raise ValueError(f"{column!r} has items of a negative size")
            count = kind.num_buffers - (pa.types.is_null(kind) or (is_indirect and batch.version >= ipc.V5))
            count += next(variadic, 0) if kind in (pa.string_view(), pa.binary_view()) else 0
            if len(spans := list(islice(buffers, count))) < count:
                raise ValueError("a record batch has fewer buffers than its schema")
            return Array(self.file, column, field, length, nulls, spans, [array(x, column) for x in fields_of(kind)])

        with self.parsing():
            arrays = {name: array(field, name) for name, field in self.fields.items()}
            if nodes or list(buffers) or any(x.length != batch.rows for x in arrays.values()):
                raise ValueError("a record batch does not fit its schema")
        return arrays

    def _spans(self, part: int, names: Sequence[str]) -> list[ipc.BufferSpan]:
        arrays = self._locate(self._batches[part])
        return [span for name in names for span in arrays[name].spans() if span[1]]

    def ranges(self, part: int, names: Sequence[str]) -> Iterator[tuple[File, int, int]]:
        batch = self._batches[part]
        return ((self.file, *span) for span in [(batch.start, batch.body - batch.start), *self._spans(part, names)])

    def batches(self, parts: range, names: Sequence[str], rows: int | None = None) -> Iterator[pa.RecordBatch]:
        wanted = sorted(map(self.schema.get_field_index, names))
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=wanted)
        reader = pa.ipc.open_stream(_JoinedMessages(self._messages(parts, names)), options=options)
        for part, decoded in zip(parts, reader, strict=False):
            if self.in_place(part, names):  # copy it, so that it does not keep its whole message alive
                for column in decoded.columns:
                    validate_layout(column)
                yield pa.ipc.read_record_batch(decoded.serialize(), decoded.schema)
            else:
                yield decoded

    def _messages(self, parts: range, names: Sequence[str]) -> Iterator[Any]:
        """Yield a stream of just these batches. The memory for their other columns is allocated but never touched."""
        yield self.schema.serialize()
        pending = deque(self._dictionaries)
        if not any(pa.types.is_dictionary(leaf) for name in names for leaf in leaves_of(self.fields[name].type)):
            # pyarrow needs one dictionary for each dictionary column, even if that column is not read.
            pending = deque(islice(pending, _count_dictionaries(pa.struct(self.schema))))
        for part in parts:
            batch = self._batches[part]
            while pending and (self._has_footer or pending[0].start < batch.start):
                dictionary = pending.popleft()
                yield self.file.read(dictionary.start, dictionary.end - dictionary.start)
            message = np.empty(batch.end - batch.start, np.uint8).data
            for _, offset, length in self.ranges(part, names):
                self.file.read_into(offset, message[offset - batch.start : offset - batch.start + length])
            yield message

    def unpacked_size(self, part: int, names: Sequence[str]) -> int:
        if self.in_place(part, names):
            return 0
        spans = self._spans(part, names)
        if not self._batches[part].is_compressed:
            return max(sum(length for _, length in spans), 1)
        sizes = [(int.from_bytes(self.file.read(at, 8), "little", signed=True), length) for at, length in spans]
        return max(sum(map(max, sizes)), 1)  # a compressed buffer starts with its true size, or -1


def _count_dictionaries(kind: pa.DataType) -> int:
    leaves = filter(pa.types.is_dictionary, leaves_of(kind))
    return sum(1 + _count_dictionaries(leaf.value_type) for leaf in leaves)


class _JoinedMessages:
    """Gives pyarrow a stream whose messages are read when it gets to them. It never asks for bytes of two at once."""

    closed = False

    def __init__(self, messages: Iterator[Any]) -> None:
        self._messages, self._rest = messages, pa.py_buffer(b"")

    def read(self, length: int) -> pa.Buffer:
        if length and not self._rest.size:
            self._rest = pa.py_buffer(next(self._messages, b""))
        head = self._rest[:length]
        self._rest = self._rest[head.size :]
        return head
