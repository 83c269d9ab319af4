"""The splits that a dataset names itself: in a column `split`, or in the names of its manifests, folders and files."""

import pyarrow as pa
import pyarrow.compute as pc

from .table import KEY, MANIFEST, NAME, RECORD, ROW, TEXT, Table

SPLIT = "split"  # the column

_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "eval"),
    "test": ("test", "testing"),
}
SIDES = {name: side for side, names in _NAMES.items() for name in names}

# The name is a whole word that ends a folder's name, precedes a number, or is in the name of a file with many samples,
# which is followed by "::" or "#". So "test tube.png" is in no split. An absolute path is searched from its end.
_IN_PATH = rf"(?i)^(?:(?:/|\w+://).*[-_./]|(?:.*?[-_./:])??)(?P<name>{'|'.join(SIDES)})"
_IN_PATH += r"(?:/|[-_]?\d|(?:[-_.][^/]*)?(?:::|#\d*$))"


def named_splits(table: Table) -> pa.Array:
    """Return "train", "val", "test" or null for each sample."""
    columns, found = table.data.column_names, [pa.nulls(len(table), TEXT)]
    if SPLIT in columns and "string" in str(table.stored(SPLIT).type):
        found.append(_sides(pc.utf8_trim_whitespace(table.text(SPLIT))))
    if files := next((name for name in (MANIFEST, NAME if ROW in columns else None) if name in columns), None):
        codes, names = table.codes(files)
        found.append(_in_paths(pa.array([f"{name}#" for name in names], TEXT)).take(codes))
    if RECORD in columns or ROW not in columns:
        found.append(_in_paths(table.column(KEY)))
    return pc.coalesce(*found)


def _in_paths(paths: pa.Array) -> pa.Array:
    return _sides(pc.struct_field(pc.extract_regex(paths, _IN_PATH), "name"))


def _sides(names: pa.Array) -> pa.Array:
    places = pc.index_in(pc.utf8_lower(names), pa.array(list(SIDES), names.type))
    return pa.array(list(SIDES.values()), TEXT).take(places)
