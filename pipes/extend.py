"""Exports the names for writing a custom source, stage or format. See docs/extending.md."""

from .core.stage import Declaration, RowsStage, Source, TableStage
from .formats.registry import Format, register_format
from .storage import File
from .tensors.ref import Ref

__all__ = ["Declaration", "File", "Format", "Ref", "RowsStage", "Source", "TableStage", "register_format"]
