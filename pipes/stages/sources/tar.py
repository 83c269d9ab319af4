"""Defines the source for samples in tars, grouped as WebDataset groups them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.arguments import as_list
from ...core.context import Missing, TableContext
from ...core.listing import is_clutter
from ...core.optional import as_optional
from ...core.shard_names import require_whole_sets
from ...core.shards import shard_columns
from ...core.stage import Fields, Source
from ...core.table import GROUP, NAME, SHARD, TEXT, Table
from ...errors import SampleError
from ...formats import tar
from ...formats.built_in import Image
from ...messages import format_list, suggest
from ...storage import member_path, paths

_NO_DATA = re.compile(r"(?i)[:/]((readme|licen[cs]e)\.(md|txt|rst)|thumbs\.db|desktop\.ini)$")
_BRACES = re.compile(r"\{(?:([0-9]+)\.\.([0-9]+)|([^{}]*,[^{}]*))\}")


@dataclass(frozen=True)
class TarRows(Source):
    """Make one sample of each group of members in uncompressed tars, as WebDataset groups them.

        lp.tar_rows("data/train-{0000..0146}.tar", members=["npy", "txt"]).load_file(["npy", "txt"])

    A member's name up to its first dot says which sample it belongs to. The rest (`npy`, `latent.pth`) is the column
    that holds its path, which any load stage can read. If the samples have one image each, in several formats, that
    column is `image`.

    Args:
        root: a folder, one tar, or tars in braces. Those need no listing, and may also be as in "data/{a,b}.tar".
        pattern: which tars of a folder
        members: the extensions that every sample needs; by default all that occur. A mapping such as
            `{"image": ["jpg", "png"], "caption": "txt"}` names the columns, and each takes the first that a sample has.
        missing: for a sample that lacks one, "error" or "drop"
        optional: extensions, or columns of that mapping, that a sample may lack. Loading gives None there, which
            `fill_missing` replaces.
    """

    root: paths.PathLike
    pattern: Fields = "*.tar"
    members: Sequence[str] | Mapping[str, Fields] | None = None
    missing: Missing = "error"
    _: KW_ONLY
    optional: Fields = ()

    is_repeatable = True

    def table(self, context: TableContext) -> Table:
        storage, optional = context.storage, as_list(self.optional)
        root, names = self._tars(context)
        skipped: list[SampleError] = []
        with context.notes(root, "tar_rows") as notes:

            def read(name: str) -> tuple[pa.Table, int]:
                file = storage.open(paths.join(root, name))
                found = (
                    _samples(name, tar.read_members(storage, file), file.path, skipped),
                    storage.cache_bytes_for(file),
                )
                notes[name] = file.identity
                return found

            def recall(name: str) -> tuple[pa.Table, int] | None:
                """Return a bad tar's samples with unreadable members, since the old offsets may now hold anything."""
                if (known := tar.known_members(storage, notes.get(name, ""))) is None:
                    return None
                return _samples(name, [(member, 1 << 62, 1) for member, _, _ in known], name, []), 0

            found = context.readable(names, read, recall)
        context.reject_skipped(sorted(skipped, key=str))
        self.require(found or context.bad_files.collected, f"no tar under {paths.redact(root)} can be read")
        tables = [part for part, _ in found.values()] or [pa.table({NAME: pa.array([], TEXT)})]
        data = pa.concat_tables(tables, promote_options="default")
        members = self._extensions(data)
        shards, _ = shard_columns(list(found), [len(part) for part, _ in found.values()])
        columns = {name: pc.coalesce(*data.select(extensions).columns) for name, extensions in members.items()}
        data = pa.table({NAME: data[NAME], **columns, SHARD: shards}).combine_chunks()
        table = Table(data, root, dict.fromkeys(members, root), complete=len(found) == len(names))
        table = replace(table, shards=SHARD, cached_bytes=[room for _, room in found.values()])
        stems = pc.replace_substring_regex(table.stored(NAME), "^.*?::", "", max_replacements=1)
        table = table.with_column(GROUP, stems)  # so that a split survives writing the samples into other tars
        for member in members:
            if member in optional:
                table = as_optional(table, member)
                continue
            absent = table.stored(member).is_null().to_numpy(zero_copy_only=False)

            def file(row: int, member: str = member, table: Table = table) -> str:
                return f"{paths.redact(root)}/{table.keys(np.array([row]))[0]}.{members[member][0]}"

            table = context.handle_missing(table, absent, f"{' or '.join(members[member])} member", self.missing, file)
        return table

    def _extensions(self, data: pa.Table) -> dict[str, list[str]]:
        """Return, for each of the table's columns, the extensions that fill it. `data` has a column for each."""
        present, optional = sorted(set(data.column_names) - {NAME}), as_list(self.optional)
        wanted = {name: [name] for name in self.members or present}
        images = [name for name in present if f".{name}" in Image.endings and name not in optional]
        images_per_sample = np.sum([np.asarray(data[name].is_valid()) for name in images], axis=0)
        if isinstance(self.members, Mapping) and self.members:
            wanted = {name: as_list(extensions) for name, extensions in self.members.items()}
        elif not self.members and len(images) > 1 and "image" not in present and images_per_sample.max() == 1:
            wanted = {"image": images} | {name: [name] for name in present if name not in images}
        wanted |= {name: [name] for name in optional if name not in wanted}
        found = {name: [x for x in extensions if x in present] for name, extensions in wanted.items()}
        for name, extensions in wanted.items():
            advice = suggest((*extensions, name)[0], present)[:-1]
            self.require(found[name], f"no member ends in {' or '.join(map(repr, extensions))}. {advice}")
        return found

    def _tars(self, context: TableContext) -> tuple[str, list[str]]:
        """Return a folder, and the names of the tars in it."""
        root, storage = paths.normalize(self.root), context.storage
        braces = _BRACES.search(root)
        if (braces or ".tar" in paths.basename(root).lower()) and storage.is_file(root):
            return paths.parent(root), [paths.basename(root)]
        if not braces or storage.is_folder(root):
            names = context.find(root, self.pattern)
            require_whole_sets(context, root, names, as_list(self.pattern))
            return root, names
        folder = root[: braces.start()].rpartition("/")[0]
        self.require(not folder.endswith(":/"), "braces are not supported in a host or a bucket. Mix one pipe for each")
        names = _expanded(root[len(folder) + 1 :])
        self.require(len(set(names)) == len(names), "the braces name a tar twice. To repeat samples, use mix")
        return folder or "/", sorted(names)


def _expanded(text: str) -> list[str]:
    """Expand braces as a shell does: {08..10} is 08, 09 and 10."""
    if not (braces := _BRACES.search(text)):
        return [text]
    first, last, listed = braces.groups()
    if listed:
        parts = listed.split(",")
    else:
        width = max(len(first), len(last)) if any(re.match(r"0\d", end) for end in (first, last)) else 0
        low, high = sorted([int(first), int(last)])
        parts = [str(number).zfill(width) for number in range(low, high + 1)]
    return [name for part in parts for name in _expanded(text[: braces.start()] + part + text[braces.end() :])]


def _samples(archive: str, members: Sequence[tar.Member], shown: str, skipped: list[SampleError]) -> pa.Table:
    """Group a tar's members into samples. Add an error to `skipped` if it has hidden members."""
    groups: dict[str, dict[str, str]] = {}
    dotted = []
    for name, start, size in members:
        folder, slash, base = name.removeprefix("./").rpartition("/")
        stem, _, extension = base.partition(".")
        hidden = [part for part in (*folder.split("/"), base) if part.startswith(".")]
        if hidden and "." in base[1:] and not any(map(is_clutter, hidden)):
            dotted.append(name)
        elif stem and extension and not hidden:
            group = groups.setdefault(f"{archive}::{folder}{slash}{stem}", {})
            if extension.lower() in group:
                cause = f"the member {name} is duplicated. Give each sample a different name."
                raise SampleError(cause, file=shown, kind="duplicate")
            group[extension.lower()] = member_path(archive, name, start, size)
    if dotted:
        cause = f"its members {format_list(dotted, 3)} have a name or a folder that starts with a dot. Write it again "
        cause += "without. To skip them, `exclude` the report of `latentpipes check`."
        skipped.append(SampleError(cause, file=shown, kind="passed_over"))
    groups = {name: x for name, x in groups.items() if not all(_NO_DATA.search(f"{name}.{end}") for end in x)}
    extensions = {extension for group in groups.values() for extension in group}
    columns = {
        extension: pa.array([group.get(extension) for group in groups.values()], TEXT) for extension in extensions
    }
    return pa.table({NAME: pa.array(list(groups), TEXT)} | columns)
