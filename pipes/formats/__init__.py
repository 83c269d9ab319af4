"""One file a format: bytes to references, rows or frames."""
