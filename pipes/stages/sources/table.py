"""Defines the source for a table that is already in memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...core.columns import to_arrow
from ...core.context import TableContext
from ...core.functions import import_object
from ...core.stage import Fields, Source
from ...core.table import Table
from ...storage.paths import PathLike


@dataclass(frozen=True)
class FromTable(Source):
    """Make one sample of each row of a table that you have in memory.

        lp.from_table([{"file": "a.pt", "label": 3}, {"file": "b.pt", "label": 5}], key="file", paths="file")

    Args:
        rows: an Arrow or pandas table, a dict of columns, or a list of dicts. In YAML, also the `module:name` of a
            table or of a function that returns one.
        key: the column that identifies a sample; by default its first path, or else its content
        paths: the columns that hold paths
        root: what those are relative to; by default the working folder
        ranges: for samples that are ranges of bytes in larger files. `{"file": ("offset", "size")}` names the columns
            that say which, and any load stage then reads that range as a file.
    """

    rows: Any = field(repr=False)
    key: str | None = None
    paths: Fields = ()
    root: PathLike | None = None
    ranges: Mapping[str, tuple[str, str]] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        is_name = isinstance(self.rows, str) and ":" in self.rows
        rows = import_object(self.rows) if is_name else self.rows
        object.__setattr__(self, "rows", to_arrow(rows() if callable(rows) else rows))

    def table(self, context: TableContext) -> Table:
        return context.table(self.rows, self.key, self.paths, self.root, self.ranges)
