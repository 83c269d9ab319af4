"""A second file for each sample."""

import glob
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.arguments import as_list
from ...core.context import Missing, TableContext
from ...core.listing import find
from ...core.spelling import FORMS, not_respelled, respelled
from ...core.stage import Declaration, Fields, TableStage
from ...core.table import TEXT, Mask, Table, forward_slashes
from ...errors import SampleError, warn
from ...storage import paths


@dataclass(frozen=True)
class Pair(TableStage):
    """Put the path of each sample's partner file in `to`, and make sure at start that all of them exist.

    `videos/a.latent.pt` with `root="captions", suffix=".embed.pt"` becomes `captions/a.embed.pt`. The partner is
    `field`'s value below `root` (default: the root of `field`), with `suffix` in place of its ending. The ending
    is `strip` if you give it. If not, it is the end of the pattern that listed the file, or else a path's last
    extension. With several fields or roots, the first that exists is taken. Accents may be spelled either way that
    Unicode allows.
    """

    field: Fields
    _: KW_ONLY
    to: str
    root: paths.PathLike | Sequence[paths.PathLike] | None = None
    suffix: str | None = None
    strip: str | None = None
    missing: Missing = "error"

    adds_columns_only = True
    is_repeatable = True

    def __post_init__(self) -> None:
        self.require(self.field, "name the field to pair")

    def declare(self) -> Declaration:
        return Declaration(as_list(self.field), [self.to])

    def apply(self, table: Table, context: TableContext) -> Table:
        candidates = [
            (paths.normalize(root), self._names(table, field))
            for field in as_list(self.field)
            for root in as_list(self.root) or [table.roots.get(field, table.origin)]
        ]
        root, chosen = candidates[0]
        absent = ~_exist(context, root, chosen)
        tries = [(*candidate, None) for candidate in candidates[1:]]
        for other_root, names, form in tries + [(*candidate, form) for candidate in candidates for form in FORMS]:
            rows = np.flatnonzero(absent)
            own = names.take(rows) if form is None else respelled(names.take(rows), form)
            exists = _exist(context, other_root, own)
            found = rows[exists]
            if form is not None and self.missing == "drop":
                context.pass_over(
                    [not_respelled(paths.redact(paths.join(other_root, x))) for x in own.filter(exists).to_pylist()]
                )
                continue
            if len(found) == len(table):
                root, chosen = other_root, own
            elif len(found):
                whole = [paths.join(other_root, name) for name in own.filter(exists).to_pylist()]
                chosen = pc.replace_with_mask(
                    chosen, pa.array(np.isin(np.arange(len(table)), found)), pa.array(whole, TEXT)
                )
            absent[found] = False

        def file(row: int) -> str:
            name = chosen[row].as_py()
            return table.where(row) if name is None else paths.redact(paths.join(root, name))

        paired = context.lacking(table, absent, f"{self.to} file", self.missing, file, fails_later=True)
        paired = paired.with_column(self.to, chosen, root)
        if context.problems is not None and table.complete:
            context.refuse(self._orphans(paired, context))
        return paired

    def _names(self, table: Table, field: str) -> pa.Array:
        names = table.text(field)
        if field not in table.endings:  # a listed name is as the file system has it
            names = forward_slashes(names)
        if self.strip is not None:
            ending = re.escape(self.strip)
            if len(odd := names.filter(pc.invert(pc.ends_with(names, self.strip)))):
                which = f"{len(odd):,} names, such as {odd[0].as_py()},"
                warn(f"{self.describe()}: {which} do not end in `strip`, and keep their ending.")
        elif self.suffix is not None and field in table.roots:
            listed = table.endings.get(field, ())
            if self.suffix.startswith("."):  # the 0 of "*0.pt" picks files, and is no part of their ending
                listed = [re.sub(r"^[^\W_][^.]*", "", ending) for ending in listed]
            ending = "|".join(map(re.escape, listed)) if listed and all(listed) else r"\.[^./]*"
        else:
            ending = ""
        if ending:
            names = pc.replace_substring_regex(names, f"(?:{ending})$", "", max_replacements=1)
        return pc.binary_join_element_wise(names, pa.scalar(self.suffix or "", TEXT), pa.scalar("", TEXT))

    def _orphans(self, table: Table, context: TableContext) -> list[SampleError]:
        """Files of the partners' kind that no sample names. Without a suffix, only beside partners."""
        root = table.roots[self.to]
        named = {
            name: {paths.join(table.roots[name], path) for path in table.text(name).drop_null().to_pylist()}
            for name in table.roots
        }
        if self.suffix:
            there = [
                paths.join(root, name)
                for name in find(context.storage, root, [f"*{glob.escape(self.suffix)}"], passed=None)
            ]
        else:
            endings = {f"*.{glob.escape(path.rpartition('.')[2])}" for path in named[self.to]}
            there = [
                paths.join(folder, name)
                for folder in sorted({paths.parent(path) for path in named[self.to]})
                for name in find(context.storage, folder, sorted(endings), recursive=False, passed=None)
            ]
        known = set().union(*named.values())
        cause = f"no sample has this {self.to} file. Add the sample that it belongs to, or remove it."
        return [SampleError(cause, file=paths.redact(path), kind="orphan") for path in there if path not in known]


def _exist(context: TableContext, root: str, names: pa.Array) -> Mask:
    exists = np.zeros(len(names), bool)
    prefix = f"{root.rstrip('/')}/"
    known = names.drop_null().to_pylist()
    wanted = [paths.join(root, name) if ":" in name or name[:1] == "/" else prefix + name for name in known]
    exists[names.is_valid().to_numpy(zero_copy_only=False)] = context.storage.existing(wanted)
    return exists
