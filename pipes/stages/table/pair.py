"""The `pair` stage finds each sample's sidecar file."""

import dataclasses
import fnmatch
import glob
import json
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.arguments import as_list, conform
from ...core.context import Missing, TableContext
from ...core.json_type import is_json
from ...core.listing import find
from ...core.names import is_glob
from ...core.optional import as_optional
from ...core.spelling import any_case, spelled_as
from ...core.stage import Declaration, Fields, TableStage
from ...core.table import TEXT, Mask, Table, forward_slashes, rows_where
from ...errors import RecipeError, SampleError, StorageError
from ...messages import format_list
from ...storage import paths

Candidates = list[tuple[str, pa.Array]]  # roots to search in, each with a name for each sample

_SPELLINGS: tuple[Literal["NFC", "NFD", "listed"], ...] = ("NFC", "NFD", "listed")


@dataclass(frozen=True)
class Pair(TableStage):
    """Find each sample's sidecar file, such as its caption, and make sure at start that all of them exist.

        lp.list_files("videos", "*.latent.pt").pair("path", root="captions", suffix=".embed.pt", to="caption")

    Here `videos/a.latent.pt` gets `captions/a.embed.pt`. Extensions match in any letter case, and accents in either
    Unicode form.

    Args:
        field: the column with the name or path to start from. With several, the first whose sidecar exists is taken.
        to: the column for the sidecar's path
        root: where the sidecars are; by default the root of `field`. With several, the first that has it is taken.
        suffix: what replaces the end of the name
        strip: the end of the name to remove. By default it is the end of the pattern that listed the file, or else a
            path's last extension.
        missing: for a sample without a sidecar, "error" or "drop"
        pattern: a glob in place of `suffix`, for names with a part that you cannot know: with "_*.npz", `a.png` gets
            `a_0512x0512.npz`. A file that fits several samples belongs to the one with the longest name, so pair before
            you filter.
        every: put all matches in the columns `<to>_0`, `<to>_1` and so on, for `choose`; otherwise several are an
            error. Without a pattern, it does that for a `field` that holds a list of names.
        optional: let some samples lack the sidecar. Loading gives None there, which `fill_missing` replaces. It is an
            error if no sample has one. A column of true and false says which samples may lack it.
        owner: a column that says what each sidecar was made from. It is an error if two of those get the same file, as
            `a/take.mp4` and `b/take.mp4` do in a cache that is named by the stem.
        hint: a sentence to add to the error for a missing sidecar, such as a recipe's way to do without it
    """

    field: Fields
    _: KW_ONLY
    to: str
    root: paths.PathLike | Sequence[paths.PathLike] | None = None
    suffix: str | None = None
    strip: str | None = None
    missing: Missing = "error"
    pattern: str | None = None
    every: bool = False
    optional: bool | str = False
    owner: str | None = None
    hint: str = dataclasses.field(default="", repr=False)

    adds_columns_only = True
    is_repeatable = True

    def __post_init__(self) -> None:
        with suppress(RecipeError):  # "true" is no column
            object.__setattr__(self, "optional", conform(self.optional, bool, "optional"))
        self.require(self.field, "name the field to pair")
        self.require(self.suffix is None or self.pattern is None, "give either suffix or pattern")
        self.require(not is_glob((self.pattern or "").rpartition("/")[0]), "a pattern's folders take no wildcard")
        self.require(self.pattern or not self.every or isinstance(self.field, str), "every takes one field of lists")

    def declare(self) -> Declaration:
        reads = [name for name in (*as_list(self.field), self.owner, self.optional) if isinstance(name, str)]
        return Declaration(reads, [f"{self.to}_[0-9]*" if self.every else self.to])

    def apply(self, table: Table, context: TableContext) -> Table:
        fields = as_list(self.field)
        if self.every and self.pattern is None:
            table, columns = self._pair_lists(table, context, fields[0])
        elif self.pattern is not None:
            table, columns = self._pair_by_pattern(table, context, self._candidates(table, fields), self.pattern)
        else:
            table, columns = self._pair_by_name(table, context, self._candidates(table, fields), self.to), [self.to]
        for name in columns[0 if self.optional else 1 :]:
            table = as_optional(table, name)
        if self.optional is True and 0 < len(table) == table.stored(columns[0]).null_count:
            self._require_some(table, context, columns)
        if context.bad_files.is_collecting and table.complete:
            context.reject(self._orphans(table, context, columns))
        return table if self.owner is None else self._reject_shared(table, context, columns[0], self.owner)

    def _reject_shared(self, table: Table, context: TableContext, column: str, owner: str) -> Table:
        files, owners = table.text(column), table.text(owner)
        firsts = owners.take(pc.index_in(files, value_set=files, skip_nulls=True))
        rivals = {row: firsts[row] for row in rows_where(pc.not_equal(owners, firsts).fill_null(False))}
        causes = {
            files[row]: f"it is the {self.to} file of both {first} and {owners[row]}, and can be right for only one. "
            "Rename one and write both files again, or `exclude` the report of a check."
            for row, first in rivals.items()
        }
        rows = rows_where(np.asarray(pc.is_in(files, value_set=pa.array(list(causes), TEXT))) & ~table.drop_mask())
        errors = {row: SampleError(causes[files[row]], file=table.files(row)[column], kind="index") for row in rows}
        return context.reject_rows(table, errors, f"samples share a {self.to} file")

    def _require_some(self, table: Table, context: TableContext, columns: Sequence[str]) -> None:
        """Raise because no sample has a sidecar, unless the samples that an earlier stage removed may have them."""
        if not table.complete and self._orphans(table, context, columns):
            return
        root, names = self._candidates(table, as_list(self.field))[0]
        example = paths.redact(paths.join(root, f"{names[0].as_py()}{self.pattern or ''}"))
        raise RecipeError(
            f"{self.describe()}: no sample has such a file; the first would be {example}. Correct `root`, `strip` or "
            f"`{'pattern' if self.pattern else 'suffix'}`, or remove this stage if the dataset has no such files."
        )

    def _require_stripped(self, table: Table, suspect: Mask) -> None:
        """Raise if `strip` does not fit the name of one of the `suspect` samples."""
        suspect = suspect & ~table.drop_mask()
        for field in as_list(self.field):
            fits = pc.ends_with(table.text(field), self.strip, ignore_case=True).fill_null(True)
            suspect &= ~np.asarray(fits)
        if rows := rows_where(suspect):
            name = paths.redact(table.text(as_list(self.field)[0])[rows[0]].as_py())
            raise RecipeError(
                f"{self.describe()}: {name} does not end in {self.strip!r}, so its {self.to} file is not found. "
                "Correct `strip`, or `filter` out such names before this stage."
            )

    def _candidates(self, table: Table, fields: Sequence[str]) -> Candidates:
        return [
            (paths.normalize(root), self._names(table, field))
            for field in fields
            for root in as_list(self.root) or [table.roots.get(field, table.origin)]
        ]

    def _pair_by_name(
        self, table: Table, context: TableContext, candidates: Candidates, to: str, rest: bool = False
    ) -> Table:
        """Add the column `to` with each sample's first existing candidate. With `rest`, a null name is no error."""
        root, chosen = candidates[0]
        absent = ~_exist(context, root, chosen, context.unmatched)
        tries = [(*candidate, None) for candidate in candidates[1:]]
        respelled = [(*candidate, spelling) for candidate in candidates for spelling in _SPELLINGS]
        for other_root, names, spelling in tries + respelled:
            rows = np.flatnonzero(absent)
            wanted = names.take(rows)
            if spelling is not None:
                wanted = _as_listed(context, other_root, wanted) if spelling == "listed" else _in_form(wanted, spelling)
            exists = _exist(context, other_root, wanted)
            found = rows[exists]
            if len(found) == len(table):
                root, chosen = other_root, wanted
            elif len(found):
                full = pa.array([paths.join(other_root, name) for name in wanted.filter(exists).to_pylist()], TEXT)
                chosen = pc.replace_with_mask(chosen, pa.array(np.isin(np.arange(len(table)), found)), full)
            absent[found] = False
        if rest:
            absent &= np.asarray(chosen.is_valid())
        return self._with_sidecars(table, context, to, root, chosen, absent)

    def _with_sidecars(
        self, table: Table, context: TableContext, to: str, root: str, names: pa.Array, absent: Mask
    ) -> Table:
        def file(row: int) -> str:
            name = names[row].as_py()
            return table.where(row) if name is None else paths.redact(paths.join(root, name))

        if self.strip is not None and not self.every:
            is_itself = self.root is None and not (self.suffix or self.pattern)
            self._require_stripped(table, is_itself | (absent & (bool(self.optional) or self.missing == "drop")))
        if self.optional:
            excused = absent
            if isinstance(self.optional, str):
                self.require(table.column(self.optional).type == pa.bool_(), "optional must hold true and false")
                excused = absent & np.asarray(table.column(self.optional).fill_null(False))
            names, absent = pc.if_else(pa.array(excused), pa.scalar(None, TEXT), names), absent & ~excused
        what = self.to if self.to.endswith("file") else f"{self.to} file"
        fix = "Add it, or correct the root or the extensions (`strip` is the old one, `suffix` the new)"
        paired = context.handle_missing(
            table, absent, what, self.missing, file, fails_later=True, if_all=fix, hint=self.hint
        )
        return paired.with_column(to, names, root)

    def _pair_lists(self, table: Table, context: TableContext, field: str) -> tuple[Table, list[str]]:
        holds_json = is_json(table.stored(field).type)
        cells = [json.loads(x) if x and holds_json else x for x in table.column(field).to_pylist()]
        columns = self._spread([[str(x) for x in as_list(cell) if x is not None] for cell in cells])
        for number, (to, names) in enumerate(columns.items()):
            table = table.with_column(to, names, table.origin)
            table = self._pair_by_name(table, context, self._candidates(table, [to]), to, rest=number > 0)
        return table, list(columns)

    def _pair_by_pattern(
        self, table: Table, context: TableContext, candidates: Candidates, pattern: str
    ) -> tuple[Table, list[str]]:
        root, stems = candidates[0]
        found: list[list[str]] = [[]] * len(table)
        for other_root, other_stems in candidates:
            more = _matches(context, other_root, other_stems.to_pylist(), pattern)
            more = more if other_root == root else [[paths.join(other_root, name) for name in names] for names in more]
            found = [old or new for old, new in zip(found, more, strict=True)]
        if not self.every:
            errors = {}
            for row in rows_where(np.array([len(names) > 1 for names in found], bool) & ~table.drop_mask()):
                cause = f"it has {len(found[row])} {self.to} files: {paths.redact(format_list(found[row], 3))}."
                fix = "Remove the stale ones, narrow the pattern, or pass every=True."
                errors[row] = SampleError(f"{cause} {fix}", kind="index")
            table = context.reject_rows(table, errors, f"samples have several {self.to} files")
        (to, first), *rest = (columns := self._spread(found)).items()
        wanted = pc.binary_join_element_wise(stems, pa.scalar(pattern, TEXT), pa.scalar("", TEXT))
        absent = np.asarray(first.is_null())
        table = self._with_sidecars(table, context, to, root, pc.coalesce(first, wanted), absent)
        for to, names in rest:
            table = table.with_column(to, names, root)
        return table, list(columns)

    def _spread(self, names: Sequence[Sequence[str]]) -> dict[str, pa.Array]:
        """Return a column of each sample's first name, one of its second name, and so on."""
        columns = [f"{self.to}_{n}" for n in range(max([1, *map(len, names)]))] if self.every else [self.to]
        return {to: pa.array([x[n] if n < len(x) else None for x in names], TEXT) for n, to in enumerate(columns)}

    def _names(self, table: Table, field: str) -> pa.Array:
        names, new_suffix = table.text(field), self.pattern if self.suffix is None else self.suffix
        if field not in table.endings:  # a listed name is as the file system has it
            names = forward_slashes(names)
        if self.strip is not None:
            suffix = re.escape(self.strip)
        elif new_suffix is not None and field in table.roots:
            listed = table.endings.get(field, ())
            if new_suffix.startswith("."):  # the 0 of "*0.pt" picks files, and is not part of their extension
                listed = [re.sub(r"^[^\W_][^.]*", "", suffix) for suffix in listed]
            suffix = "|".join(map(re.escape, listed)) if listed and all(listed) else r"\.[^./]*"
        else:
            suffix = ""
        if suffix:
            names = pc.replace_substring_regex(names, f"(?i:{suffix})$", "", max_replacements=1)
        return pc.binary_join_element_wise(names, pa.scalar(self.suffix or "", TEXT), pa.scalar("", TEXT))

    def _orphans(self, table: Table, context: TableContext, columns: Sequence[str]) -> list[SampleError]:
        """Return an error for each sidecar that no sample has. Without a suffix, only sidecars' folders are listed."""
        root = table.roots[columns[0]]
        named = {
            name: {paths.join(table.roots[name], path) for path in table.text(name).drop_null().to_pylist()}
            for name in table.roots
        }
        sidecars = set().union(*(named[name] for name in columns))
        if suffix := self.pattern or glob.escape(self.suffix or ""):
            wanted = f"**/*{suffix}" if self.pattern else f"*{suffix}"
            present = [paths.join(root, name) for name in find(context.storage, root, [wanted])]
        else:
            globs = {f"*.{glob.escape(path.rpartition('.')[2])}" for path in sidecars}
            present = [
                paths.join(folder, name)
                for folder in sorted({paths.parent(path) for path in sidecars})
                for name in find(context.storage, folder, sorted(globs), recursive=False)
            ]
        known = set().union(*named.values())
        cause = f"no sample has this {self.to} file. Add the sample that it belongs to, or remove it."
        return [SampleError(cause, file=paths.redact(path), kind="orphan") for path in present if path not in known]


def _exist(context: TableContext, root: str, names: pa.Array, others: dict[str, list[str]] | None = None) -> Mask:
    exists = np.zeros(len(names), bool)
    prefix = f"{root.rstrip('/')}/"
    known = names.drop_null().to_pylist()
    wanted = [paths.join(root, name) if ":" in name or name[:1] == "/" else prefix + name for name in known]
    exists[np.asarray(names.is_valid())] = context.storage.existing(wanted, others)
    return exists


def _in_form(names: pa.Array, form: Literal["NFC", "NFD"]) -> pa.Array:
    """Return the names in a Unicode form, as those from macOS need. A name that this does not change becomes null."""
    pairs = ((name, name and unicodedata.normalize(form, name)) for name in names.to_pylist())
    return pa.array([None if new == old else new for old, new in pairs], TEXT)


def _as_listed(context: TableContext, root: str, names: pa.Array) -> pa.Array:
    """Return the names as the listings of their folders spell them, or null."""

    def listing(folder: str) -> list[str]:
        with suppress(StorageError):  # a folder may allow opening its files without allowing a listing
            files = context.storage.list_folder(paths.join(root, folder).rstrip("/") or "/")[0]
            return sorted(folder + name for name in files if name.isprintable())
        return []

    folders = pc.unique(pc.replace_substring_regex(names.drop_null(), "[^/]+$", "")).to_pylist()
    return spelled_as(names, pa.array([x for files in context.storage.each(listing, folders) for x in files], TEXT))


def _matches(context: TableContext, root: str, stems: Sequence[str | None], pattern: str) -> list[list[str]]:
    """Return for each stem the files whose names continue with `pattern`. Each folder is listed once."""
    inner, slash, tail = pattern.rpartition("/")
    fits, composed = re.compile(fnmatch.translate(any_case(tail))).match, partial(unicodedata.normalize, "NFC")
    found: dict[str, dict[str, list[str]]] = {}  # by folder and by the start of the name
    lists: list[list[str]] = []
    for stem in stems:
        folder, mark, start = f"{stem}{inner}{slash}".rpartition("/")
        lists.append([] if stem is None else found.setdefault(folder + mark, {}).setdefault(composed(start), []))

    def search(folder: str) -> None:
        starts = found[folder]
        lengths = sorted(set(map(len, starts)), reverse=True)
        for name in context.storage.list_folder(paths.join(root, folder).rstrip("/") or "/")[0]:
            normalized = composed(name)
            length = next(
                (n for n in lengths if normalized[:n] in starts and n <= len(normalized) and fits(normalized, n)), None
            )
            if length is not None and (length or not name.startswith(".")):
                starts[normalized[:length]].append(folder + name)
        for names in (names for names in starts.values() if len(names) > 1):
            names.sort(key=lambda name: re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name) + name)

    context.storage.each(search, list(found))
    return lists
