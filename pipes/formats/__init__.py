"""One file a format: bytes to references, rows or frames."""

from . import built_in  # noqa: F401  # which registers them
