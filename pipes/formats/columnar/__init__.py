"""Reads Parquet and Arrow files whose rows are samples.

A cell is always read from uncompressed Arrow: from the file itself, or else from a copy of its row group in the cache.
"""

from .arrow import ArrowFile
from .cells import Picture
from .file import ColumnFile
from .parquet import ParquetFile
from .rows import ColumnOutline, open_picture, outline, read_cells, read_column

__all__ = [
    "ArrowFile",
    "ColumnFile",
    "ColumnOutline",
    "ParquetFile",
    "Picture",
    "open_picture",
    "outline",
    "read_cells",
    "read_column",
]
