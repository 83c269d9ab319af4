"""Defines the source that lists the files in a folder."""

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
    """Make one sample of each file in a folder.

        lp.list_files("data/videos", "*.mp4", to="clip")

    Args:
        root: the folder or its URL. Files come sorted, and links are followed.
        pattern: one or more globs. Without a slash it is for file names; with one, for the path below `root`, where
            `**` is any folders.
        to: the column for the path
        recursive: whether a pattern without a slash also matches in subfolders
        unique: list a file once, although links give it several paths. The path without links is preferred.

    Extensions match in any letter case, so "*.jpg" also lists `a.JPG`. As in a shell, a hidden file or folder is listed
    only where the pattern spells its dot. A match that exists only in compressed form, such as `a.jpg.gz`, raises an
    error. An extension with brackets, as in "*[.]jpg", matches exactly what it says and nothing else is considered.
    """

    root: paths.PathLike
    pattern: Fields = "*"
    to: str = "path"
    recursive: bool = True
    unique: bool = True
    is_repeatable = True

    def table(self, context: TableContext) -> Table:
        root, patterns = paths.normalize(self.root), as_list(self.pattern)
        try:
            names = pa.array(context.find(root, patterns, self.recursive, self.unique), TEXT)
        except UnicodeEncodeError as error:
            raise RecipeError(f"{root}: the name {error.object!a} is not UTF-8. Rename the file.") from None
        extensions = [re.split(r"[*?\]/]", pattern.replace("[.]", "."))[-1] for pattern in patterns]
        return Table(pa.table({NAME: names, self.to: names}), root, {self.to: root}, {self.to: extensions})
