"""File formats. Each module turns one format's bytes into tensor references, rows or frames."""

from . import built_in  # noqa: F401  # importing it registers the formats
