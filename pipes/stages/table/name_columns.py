"""Finds the column of a joined table that names the samples' files, for a `join` without `on`."""

from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from ...core.spelling import canonical, looks_like_file, without_extension
from ...core.table import KEY, TEXT, Table, forward_slashes

_PREVIEW = 1000  # the rows that show whether a column is worth comparing in full


class NameMatch(NamedTuple):
    """A column of the other table and one of the samples, both reduced to the part in which they agree best."""

    column: str
    ours: pa.Array
    theirs: pa.Array
    is_numeric: bool  # bare numbers may be file stems, but also labels, ranks or row numbers
    shared: int  # how many distinct names both sides have
    looseness: int  # the index into the result of `_parts`

    @property
    def rank(self) -> tuple[bool, int, int]:
        return not self.is_numeric, self.shared, -self.looseness

    def agrees_by_line(self) -> bool:
        if len(self.ours) != len(self.theirs):
            return False
        same = pc.equal(self.ours, self.theirs)
        if self.is_numeric:  # the row number 7 says nothing against the file 007
            same = same.filter(pc.is_in(self.theirs, value_set=self.ours))
        return bool(pc.all(same, min_count=0).as_py())


def best_name_matches(table: Table, other: Table) -> list[NameMatch]:
    """Return the columns of `other` that name the files of `table` best. Several are returned if they tie."""
    files = [x for x in _plain_columns(table) if x in table.roots or looks_like_file(str(table.stored(x)[0].as_py()))]
    matches: list[NameMatch] = []
    for name in files or [KEY] * (table.row_numbers() is None):
        ours = _parts(table.text(name))
        for column in _plain_columns(other):
            theirs = other.text(column)
            if pc.any(pc.is_in(_parts(theirs[:_PREVIEW])[-1], value_set=ours[-1], skip_nulls=True)).as_py():
                matches += _matches(column, ours, theirs)
    best = max((match.rank for match in matches), default=None)
    return [match for match in matches if match.rank == best]


def _matches(column: str, ours: list[pa.Array], names: pa.Array) -> Iterator[NameMatch]:
    is_numeric = pc.all(pc.utf8_is_decimal(names)).as_py()
    if is_numeric and len(pc.unique(names)) < len(names):
        return
    has_extensions = looks_like_file(names.drop_null()[0].as_py())
    for looseness, (left, right) in enumerate(zip(ours, _parts(names), strict=True)):
        shared = pc.sum(pc.is_in(pc.unique(right), value_set=left, skip_nulls=True)).as_py()
        # A few captions or labels may equal a file's stem by chance.
        if shared and (has_extensions or 2 * shared > min(len(left), len(right))):
            yield NameMatch(column, left, right, is_numeric, shared, looseness)


def _parts(names: pa.Array) -> list[pa.Array]:
    """Return the full paths, those without extension, the base names, and the stems."""
    whole = canonical(forward_slashes(names))
    base = pc.replace_substring_regex(whole, "^.*/", "")
    return [whole, without_extension(whole), base, pc.replace_substring_regex(base, r"(\.[A-Za-z]\w*)+$", "")]


def _plain_columns(table: Table) -> list[str]:
    """Return the columns of text and of whole numbers."""
    types = {name: table.data.field(name).type for name in table.names if len(table)}
    types = {name: kind.value_type if pa.types.is_dictionary(kind) else kind for name, kind in types.items()}
    return [name for name, kind in types.items() if kind in (pa.string(), TEXT) or pa.types.is_integer(kind)]
