"""Reads MDS, the format of mosaicml-streaming, by byte range."""

from .encodings import RawBytes
from .index import Shard, find_shard, read_index
from .rows import read_rows
from .shard import check_shard, open_shard

__all__ = ["RawBytes", "Shard", "check_shard", "find_shard", "open_shard", "read_index", "read_rows"]
