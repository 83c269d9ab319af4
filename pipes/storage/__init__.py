"""Reads bytes from a path or URL, with byte ranges, retries and a local cache."""

from .file import ArchiveMember, File, MemoryFile, member_path
from .storage import Storage

__all__ = ["ArchiveMember", "File", "MemoryFile", "Storage", "member_path"]
