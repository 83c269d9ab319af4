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
from .types import TEXTS, as_plain, is_binary, is_large, plain, validate_layout, without_extensions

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
            if min(self.counts, default=0) < 0:
                raise ValueError(f"it claims {min(self.counts):,} rows")
        if self.edges[-1] > (limit := min(MAX_ROWS, MAX_ROWS_PER_BYTE * file.size)):
            cause = f"it claims {self.edges[-1]:,} rows, and the limit for its size is {limit:,}."
            raise file.bad(f"{cause} Write it in smaller files or row groups.")

    @abstractmethod
    def _open(self) -> tuple[pa.Schema, list[int]]:
        """Return the schema and the number of rows in each part."""

    @abstractmethod
    def batches(self, parts: range, names: Sequence[str], rows: int | None = None) -> Iterator[pa.RecordBatch]:
        """Decode these columns of `parts` with pyarrow: `rows` at a time if possible, and by default a few MB."""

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
        except pa.ArrowNotImplementedError as error:
            cause = f"pyarrow {pa.__version__} does not support it ({str(error).strip()}). Upgrade that, or convert it."
            raise self.file.bad(cause) from None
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

    def checked(self, part: int | None, names: Sequence[str], rows: int | None = None) -> Iterator[pa.RecordBatch]:
        """Yield the batches of a part, or of all parts, with `plain` types, and raise for damage.

        As this is a generator, the caller's errors do not count as damage.
        """
        parts = range(len(self.counts)) if part is None else range(part, part + 1)
        count, claimed = 0, self.edges[parts.stop] - self.edges[parts.start]
        with self.parsing():
            schema = self.plain_schema(names)
            for batch in self.batches(parts, names, rows):
                for name in names:
                    validate_layout(batch[name])
                count += len(batch)
                yield pa.record_batch([as_plain(batch[name]) for name in names], schema) if names else batch
            if count != claimed:
                raise ValueError(f"it claims {claimed:,} rows where it holds {count:,}")

    def require_text(self, name: str, cells: pa.Array | pa.ChunkedArray) -> None:
        """Raise unless a column that the table is known to need, such as the key, has only valid text."""
        try:
            if cells.type in TEXTS:
                cells.validate(full=True)
        except pa.ArrowInvalid:
            raise self.file.bad(f"its column {name!r} has text that is not UTF-8. Correct it.") from None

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
            table = pa.Table.from_batches(self.checked(None, names) if parts else (), self.plain_schema(names))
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
