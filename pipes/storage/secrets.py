"""Finds URLs in data, because those with a login or a signature must not be written to the cache."""

import re
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from .signatures import SIGNATURE

# A normalized URL has its query in the place of the login, and ";query=@" there if it has none.
_LOGIN = r"://[^/\s\"',@]*[^/\s\"',@=]@"
_SECRET = f"{SIGNATURE.pattern}|{_LOGIN}"
_PATTERNS = [re.compile(pattern.encode()) for pattern in (SIGNATURE.pattern, _LOGIN)]


def holds_secret(data: bytes | memoryview) -> bool:
    """Return whether encoded text contains a URL with a login or a signature."""
    return re.search(rb":\\?/", data) is not None and any(pattern.search(data) for pattern in _PATTERNS)


def table_holds_secret(table: pa.Table) -> bool:
    """Return whether any string in `table` contains a URL with a login or a signature."""
    found = (pc.match_substring_regex(urls, _SECRET) for column in table.columns for urls in _with_urls(column))
    return any(pc.any(matches).as_py() for matches in found)


def servers_in(column: pa.ChunkedArray) -> set[str]:
    """Return the start of each URL in `column`, up to its host and port."""
    starts = (pc.extract_regex(urls, r"^(?P<start>[A-Za-z][\w+.-]+://[^/?]*)") for urls in _with_urls(column))
    return {start for found in starts for start in found.drop_null().field("start").unique().to_pylist()}


def _with_urls(values: pa.Array | pa.ChunkedArray) -> Iterator[pa.Array]:
    """Yield the strings that contain a URL, from any depth of lists and structs."""
    if isinstance(values, pa.ChunkedArray):
        parts = values.chunks
    elif isinstance(values, pa.ExtensionArray):
        parts = [values.storage]
    elif isinstance(values, pa.DictionaryArray):
        parts = [values.dictionary]
    elif isinstance(values, pa.StructArray):
        parts = values.flatten()
    elif isinstance(values, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        parts = [values.values]
    else:
        parts = []
        if isinstance(values, pa.StringArray | pa.LargeStringArray):
            yield values.filter(pc.match_substring(values, "://"))
    for part in parts:
        yield from _with_urls(part)
