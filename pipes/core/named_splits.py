"""Detects a dataset's predefined splits from a column `split`, or from the names of manifests, folders and files."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from .identity import below
from .path_patterns import as_text
from .table import ITEM, KEY, MANIFEST, NAME, RECORD, ROW, SPLIT, TEXT, Table

_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "eval"),
    "test": ("test", "testing"),
}
SIDES = {name: side for side, names in _NAMES.items() for name in names}

# The name is a whole word that ends a folder's name, precedes a number, or is in the name of a file with many samples,
# which is followed by "::" or "#". So "test tube.png" is in no split. An absolute path is searched from its end.
_START = rf"(?i)^(?:(?:/|\w+://).*[-_./]|(?:.*?[-_./:])??)(?P<name>{'|'.join(SIDES)})"
_IN_PATH = _START + r"(?:/|[-_]?\d+(?:[-_./:#]|$)|(?:[-_.][^/]*)?(?:::|#\d*$))"
_IN_FOLDER = _START + r"(?:[-_][^/]*|[ab])/"  # such as train_images/ or testA/, but also test_tube/


def named_splits(table: Table) -> pa.Array:
    """Return "train", "val", "test" or null for each sample."""
    columns, found = table.data.column_names, [pa.nulls(len(table), TEXT)]
    for name in (*(x for x in columns if x.lower() == "split"), SPLIT):
        if name in columns and table.is_text(name):
            found.append(_sides(pc.replace_substring_regex(pc.utf8_trim_whitespace(table.text(name)), "^dev$", "val")))
    for name in (MANIFEST, *[NAME] * (ROW in columns), *table.row_columns):  # files with many samples
        if name in columns:
            codes, files = table.codes(name)
            found.append(_in_paths([pa.array([f"{file}#" for file in files], TEXT)]).take(codes))
    paths = [table.without(ITEM).column(KEY)] if RECORD in columns or ROW not in columns else []
    paths += [below(table.text(x), table.roots[x]) for x in list(table.roots)[:1] if x not in table.row_columns]
    return pc.coalesce(*found, _in_paths(paths)) if paths else pc.coalesce(*found)


def splits_of_files(names: Sequence[str], are_shards: bool = False) -> list[str | None]:
    """Return the split that each path names, or None."""
    return list(_in_paths([as_text([name + "#" * are_shards for name in names])]).to_pylist())


def _in_paths(columns: list[pa.Array]) -> pa.Array:
    """Detect splits in paths. Longer folder names count only if they give both a train and a held-out split."""
    certain, likely = (
        pc.coalesce(*(_sides(pc.struct_field(pc.extract_regex(paths, pattern), "name")) for paths in columns))
        for pattern in (_IN_PATH, _IN_FOLDER)
    )
    both = pc.coalesce(certain, likely)
    sides = pc.unique(both).drop_null().to_pylist()
    return both if "train" in sides and len(sides) > 1 else certain


def _sides(names: pa.Array) -> pa.Array:
    indices = pc.index_in(pc.utf8_lower(names), pa.array(list(SIDES), names.type))
    return pa.array(list(SIDES.values()), TEXT).take(indices)
