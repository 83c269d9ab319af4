"""Bytes from a path or URL: handles, ranges, retries and the cache."""

from .file import File, MemoryFile, Section, member_path
from .storage import Storage

__all__ = ["File", "MemoryFile", "Section", "Storage", "member_path"]
