"""Defines the interface of Parquet and Arrow files. A part of a file is a row group or a record batch."""

import json
import re
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import accumulate
from typing import BinaryIO, ClassVar

import pyarrow as pa

from ...errors import PipeError, SampleError
from ...messages import suggest
from ...storage import File, Storage
from .types import is_binary, is_large, plain, without_extensions

MAX_ROWS = 2**31 - 1
MAX_RATIO = 1 << 16  # no codec compresses better than this
MAX_ROWS_PER_BYTE = 4096  # a constant column takes almost no space, but a damaged count must not fill the memory


class ColumnFile(ABC):
    """Holds the parsed headers of a file, and no values. `file.parsed` creates and caches it."""

    title: ClassVar[str]

    def __init__(self, file: File) -> None:
        self.file = file
        with self.parsing():
            self.schema, self.counts = self._open()
            self.edges = [0, *accumulate(self.counts)]
            self.fields: dict[str, pa.Field] = {field.name: field for field in self.schema}
            if min(self.counts, default=0) < 0 or self.edges[-1] > min(MAX_ROWS, MAX_ROWS_PER_BYTE * file.size):
                raise ValueError(f"it claims {self.edges[-1]:,} rows")

    @abstractmethod
    def _open(self) -> tuple[pa.Schema, list[int]]:
        """Return the schema and the number of rows in each part."""

    @abstractmethod
    def batches(self, part: int, names: Sequence[str], rows: int | None = None) -> Iterator[pa.RecordBatch]:
        """Decode these columns of a part with pyarrow: `rows` at a time if possible, and by default a few MB."""

    @abstractmethod
    def ranges(self, part: int, names: Sequence[str]) -> Iterator[tuple[File, int, int]]:
        """Yield the byte ranges that `batches` reads."""

    @abstractmethod
    def unpacked_size(self, part: int, names: Sequence[str]) -> int:
        """Estimate the cache space for these columns of a part, which is 0 if they are read in place."""

    @contextmanager
    def parsing(self) -> Iterator[None]:
        """Turn parser errors into a `SampleError`. Running out of memory counts only if the size is impossible."""
        try:
            yield
        except PipeError:
            raise
        except (pa.ArrowException, OSError, ValueError, LookupError, OverflowError, struct.error) as error:
            requested = re.search(r"size (\d+)", str(error))
            if isinstance(error, MemoryError) and not (requested and int(requested[1]) > MAX_RATIO * self.file.size):
                raise
            self.file.check_content(self.title)
            cause = f"it is cut off, damaged or not {self.title} ({str(error).strip()}). Copy or write it again."
            raise self.file.bad(cause) from None

    @cached_property
    def large(self) -> dict[str, tuple[str, ...]]:
        """Map each column that stays out of the table to its stored columns: itself, or its bytes, shape and dtype."""
        if len(self.fields) < len(self.schema):
            raise self.file.bad("two of its columns have one name. Rename one of them.")
        found: dict[str, tuple[str, ...]] = {}
        with self.parsing():
            for name, field in self.fields.items():
                stem = name if f"{name}_shape" in self.fields else name.removesuffix("_bytes")
                trio = name, f"{stem}_shape", f"{stem}_dtype"
                if is_binary(plain(field.type)) and all(column in self.fields for column in trio):
                    found[name if stem in self.fields else stem] = trio
                elif is_large(field.type) and not name.endswith("_shape"):
                    found[name] = (name,)
        return found

    @cached_property
    def small(self) -> list[str]:
        return [name for name in self.fields if all(name != stored[0] for stored in self.large.values())]

    def stored(self, name: str) -> tuple[str, ...]:
        if name not in self.large and name not in self.fields:
            cause = f"it has no column {name!r}. {suggest(name, [*self.large, *self.small])}"
            raise SampleError(cause, file=self.file.path, kind="missing_key")
        return self.large.get(name, (name,))

    def may_hold_images(self, name: str) -> bool:
        """Return False for audio, video and PDFs, which `datasets` stores like images but labels in the schema."""
        with suppress(ValueError, LookupError, TypeError):
            return '"Image"' in json.dumps(json.loads(self.schema.metadata[b"huggingface"])["info"]["features"][name])
        return True

    def checked(self, part: int, names: Sequence[str], rows: int | None = None) -> Iterator[pa.RecordBatch]:
        """Yield the `validated` batches without dictionary and view types."""
        schema = self.plain_schema(names)
        with self.parsing():
            for batch in self.validated(part, names, rows):
                yield pa.record_batch([batch[field.name].cast(field.type) for field in schema], schema)

    def validated(self, part: int, names: Sequence[str], rows: int | None = None) -> Iterator[pa.RecordBatch]:
        """Yield `batches`, and raise for damage. As this is a generator, the caller's errors do not count as damage."""
        count = 0
        with self.parsing():
            for batch in self.batches(part, names, rows):
                batch.validate(full=True)
                count += len(batch)
                yield batch
            if count != self.counts[part]:
                raise ValueError(f"a part of it claims {self.counts[part]:,} rows and holds {count:,}")

    def plain_schema(self, names: Sequence[str]) -> pa.Schema:
        return pa.schema(self.fields[name].with_type(plain(self.fields[name].type)) for name in names)

    def unpack(self, part: int, names: Sequence[str], out: BinaryIO) -> None:
        """Write these columns of a part as an uncompressed Arrow stream."""
        options = pa.ipc.IpcWriteOptions(allow_64bit=True)
        with pa.ipc.new_stream(out, self.plain_schema(names), options=options) as writer:
            for batch in self.checked(part, names):
                writer.write_batch(batch)

    def table(self, storage: Storage, names: Sequence[str]) -> pa.Table:
        """Return all rows of these stored columns, without reading the other columns."""
        parts = range(len(self.counts)) if names else ()
        with self.parsing(), storage.prefetch(span for part in parts for span in self.ranges(part, names)):
            batches = [batch for part in parts for batch in self.checked(part, names)]
            table = pa.Table.from_batches(batches, self.plain_schema(names))
            return pa.table({name: table[name].cast(without_extensions(table[name].type)) for name in names})


class ArrowInput:
    """Wraps a file for pyarrow. Unlike `File.stream`, it never reads ahead, and it reuses Arrow's memory."""

    closed = False

    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, length: int) -> pa.Buffer:
        self._file.check_range(self._position, length := min(length, self._file.size - self._position))
        buffer = pa.allocate_buffer(length)
        if length:
            self._file.read_into(self._position, memoryview(buffer).cast("B"))
        self._position += length
        return buffer
