"""One sample for each file."""

import re
from dataclasses import dataclass

import pyarrow as pa

from ...core.arguments import as_list
from ...core.context import TableContext
from ...core.stage import Fields, Source
from ...core.table import NAME, TEXT, Table
from ...errors import RecipeError
from ...storage import paths


@dataclass(frozen=True)
class ListFiles(Source):
    """One sample for each file under `root` that matches `pattern`, sorted, with its path in `to`.

    A pattern without a slash is for file names, at any depth unless `recursive` is false. One with a slash is
    for the path below `root`, where `**` is any folders. Links are followed. A hidden file or folder is
    listed only where the pattern spells its dot. What would match but for being hidden, compressed or in another
    letter case gets a warning.
    """

    root: paths.PathLike
    pattern: Fields = "*"
    to: str = "path"
    recursive: bool = True
    is_repeatable = True

    def table(self, context: TableContext) -> Table:
        root, patterns = paths.normalize(self.root), as_list(self.pattern)
        try:
            names = pa.array(context.find(root, patterns, self.recursive), TEXT)
        except UnicodeEncodeError as error:
            raise RecipeError(f"{root}: the name {error.object!a} is not UTF-8. Rename the file.") from None
        endings = [re.split(r"[*?\]/]", pattern)[-1] for pattern in patterns]
        return Table(pa.table({NAME: names, self.to: names}), root, {self.to: root}, {self.to: endings})
