"""Compares file names whatever the letter case of their extension and the Unicode form of their accents."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from .table import TEXT

_GLOB_EXTENSION = re.compile(r"(\.[\w*?]+)+$|(?<=\*)[a-z0-9]+$", re.ASCII | re.IGNORECASE)
_FILE_NAME = re.compile(r".*\S\.[a-z][a-z0-9]{1,10}", re.IGNORECASE)


def looks_like_file(text: str) -> bool:
    """Return whether `text` ends in something like a file extension."""
    return _FILE_NAME.fullmatch(text) is not None


def any_case(pattern: str) -> str:
    """Return a glob whose extension matches in any letter case. An extension with brackets is left as written."""
    extension = _GLOB_EXTENSION.search(pattern)
    start = extension.start() if extension else len(pattern)
    return pattern[:start] + "".join(f"[{x.lower()}{x.upper()}]" if x.isalpha() else x for x in pattern[start:])


def without_extension(names: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(names, r"\.[^./]*$", "")


def canonical(names: pa.Array, are_files: bool = True) -> pa.Array:
    """Return `names` with decomposed accents and, if they are files, with extensions in lower case."""
    names = pc.utf8_normalize(names, "NFD")
    if not are_files:
        return names
    extensions = pc.utf8_lower(pc.replace_substring_regex(names, r"(?s)^.*?(\.[^./]*)?$", r"\1", max_replacements=1))
    return pc.binary_join_element_wise(without_extension(names), extensions, pa.scalar("", TEXT))


def spelled_as(names: pa.Array, known: pa.Array, are_files: bool = True) -> pa.Array:
    """Return each name as `known` spells it, or null if it is not there in any spelling."""
    return known.take(pc.index_in(canonical(names, are_files), value_set=canonical(known, are_files), skip_nulls=True))
