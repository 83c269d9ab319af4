"""Bytes from a path or URL: handles, ranges, retries and the cache."""

from .file import ArchiveMember, File, MemoryFile, member_path
from .storage import Storage

__all__ = ["ArchiveMember", "File", "MemoryFile", "Storage", "member_path"]
