"""Reads Parquet files, both shards and manifests."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from ...storage import File
from .file import ArrowInput, ColumnFile
from .types import NUMBERS, leaves_of

BLOCK = 8 << 20  # bytes read, and decoded, at once


class _NoData(ArrowInput):
    """Stops a reader at its first read, which comes after it has checked the metadata of its columns."""

    def read(self, length: int) -> pa.Buffer:
        raise EOFError


class ParquetFile(ColumnFile):
    title = "a Parquet file"

    def _reader(self, metadata: Any = None, source: type[ArrowInput] = ArrowInput) -> Any:
        import pyarrow.parquet as pq

        # No threads, here or in reading: the process forks later, and they would call back into Python.
        return pq.ParquetFile(
            source(self.file),
            metadata=metadata,
            pre_buffer=False,
            buffer_size=BLOCK if source is ArrowInput else 1,
            page_checksum_verification=True,
        )

    def _open(self) -> tuple[pa.Schema, list[int]]:
        reader = self._reader()
        self._metadata = metadata = reader.metadata
        self._leaves = [(field.name, leaf) for field in reader.schema_arrow for leaf in leaves_of(field.type)]
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        counts = [group.num_rows for group in groups]
        if sum(counts) != metadata.num_rows or any(group.num_columns != len(self._leaves) for group in groups):
            raise ValueError("its row groups do not add up")
        return reader.schema_arrow, counts

    def _chunks(self, part: int, names: Sequence[str]) -> list[tuple[Any, pa.DataType]]:
        group = self._metadata.row_group(part)
        with self.parsing():
            with suppress(EOFError):  # the reader raises for damage on which `group.column` would abort the process
                self._reader(self._metadata, _NoData).read_row_group(part, names, use_threads=False)
            return [(group.column(place), leaf) for place, (name, leaf) in enumerate(self._leaves) if name in names]

    def batches(self, parts: range, names: Sequence[str], rows: int | None = None) -> Iterator[pa.RecordBatch]:
        for part in filter(self.counts.__getitem__, parts):
            size = rows or min(max(self.counts[part] * BLOCK // self.unpacked_size(part, names), 1), 1 << 16)
            yield from self._reader(self._metadata).iter_batches(size, [part], names, use_threads=False)

    def ranges(self, part: int, names: Sequence[str]) -> Iterator[tuple[File, int, int]]:
        for chunk, _ in self._chunks(part, names):
            start = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)), default=0)
            yield self.file, start, chunk.total_compressed_size

    def unpacked_size(self, part: int, names: Sequence[str]) -> int:
        sizes = [
            chunk.num_values * leaf.bit_width // 8 if leaf in NUMBERS else chunk.total_uncompressed_size
            for chunk, leaf in self._chunks(part, names)
        ]
        return max(int(sum(sizes)), 1)
