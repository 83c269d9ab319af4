"""Drafts stages for data whose samples are the records of a manifest."""

import posixpath
from collections.abc import Iterator
from contextlib import suppress
from difflib import SequenceMatcher
from typing import NamedTuple

from ...errors import PipeError
from ...storage import paths
from .draft import LOADABLE, MAX_KEYS, Draft, field_names, folder_of, one_or_all, shown
from .heads import MAX_WHOLE
from .kinds import FileKind
from .names import extension_of

MAX_FOLDERS = 16  # beside a manifest, that are searched for its files


class Link(NamedTuple):
    """A rule by which a column names the files of a kind."""

    kind: FileKind
    column: str
    root: str
    strip: str | None = None
    suffix: str | None = None
    by_stem: bool = False


def from_manifest(manifest: FileKind) -> Draft:
    records = manifest.contents[0].records
    columns = {key: [x.get(key) for x in records] for key in manifest.keys if records}
    texts = {key: list(map(str, cells)) for key, cells in columns.items() if all(type(x) in (str, int) for x in cells)}
    kinds = [kind for kind in manifest.survey.kinds if kind.form in LOADABLE]
    links = [link for kind in kinds if (link := next(_links(kind, _likeliest_first(texts, kind)), None))]
    for column in [column for column in texts if column not in {link.column for link in links}]:
        links += _unlisted(manifest, column, texts[column])
    draft = Draft(kinds=[manifest])
    where = [f"{folder_of(manifest)}/{pattern}" for pattern in manifest.patterns]
    if len(manifest.files) <= 4:
        where = [shown(manifest.survey.listing.path(name)) for name in manifest.files]
    encoding = None if manifest.contents[0].format == "parquet" else manifest.survey.encoding
    draft.add("read_manifest", path=one_or_all(where), encoding=encoding)
    draft.fields += [key for key in manifest.keys if key not in {link.column for link in links}][: 2 * MAX_KEYS]
    names = field_names([link.kind for link in links], manifest.keys)
    used = [link.column for link in links]
    if manifest.contents[0].format != "lines":  # a path replaces the column that holds its whole name
        for place, link in enumerate(links):
            if not link.suffix and used.count(link.column) == 1:
                names[place] = link.column
    else:
        _join_lists(draft, manifest)
    for name, link in zip(names, links, strict=True):
        field = f"{name}_stem" if link.by_stem else link.column
        if link.by_stem:
            draft.add("derive", to=field, field=link.column, stem=True)
        draft.add("pair", field=field, root=shown(link.root), strip=link.strip, suffix=link.suffix, to=name)
    for name, link in zip(names, links, strict=True):
        draft.load(name, link.kind)
    return draft


def _join_lists(draft: Draft, manifest: FileKind) -> None:
    """Join the text files that have as many lines as the manifest, such as prompts.txt beside videos.txt."""
    survey = manifest.survey

    def lines(kind: FileKind) -> int:
        if len(kind.files) > 1 or kind.extensions != (".txt",) or kind.bytes > MAX_WHOLE:
            return 0
        return len(survey.storage.open(survey.listing.path(kind.files[0])).read().strip().splitlines())

    others = [x for x in survey.kinds if x.folder == manifest.folder and x.form == "value"]
    others = [x for x in others if lines(x) == lines(manifest) > 0]
    for name, kind in zip(field_names(others, manifest.keys), others, strict=True):
        draft.add("join", path=shown(survey.listing.path(kind.files[0])), names=[name], encoding=survey.encoding)
        draft.fields.append(name)


def _likeliest_first(texts: dict[str, list[str]], kind: FileKind) -> dict[str, list[str]]:
    """Sort the columns by their similarity to the kind's folder name, since several may hold the same names."""
    return dict(sorted(texts.items(), key=lambda item: -SequenceMatcher(None, item[0], kind.folder).ratio()))


def _links(kind: FileKind, texts: dict[str, list[str]]) -> Iterator[Link]:
    namings = [x for x in kind.namings if not x.inner and not x.start and len(x.suffixes) == 1]
    places = [(folder, "") for folder in dict.fromkeys([*(x.folder for x in kind.namings), ""])]
    places += [(x.folder, x.suffixes[0]) for x in namings]
    top = f"{kind.survey.listing.root.rstrip('/')}/"
    for mode in ("whole", "stripped", "stem"):
        for column, values in texts.items():
            extension = extension_of(values[0])
            if not extension and (mode != "whole" or len(set(values)) < len(values)):  # labels also look like 0.pt
                continue
            values = [value.replace("\\", "/") for value in values]
            if mode == "stripped":
                values = [value.removesuffix(extension) for value in values]
            elif mode == "stem":
                values = [posixpath.splitext(paths.basename(value))[0] for value in values]
            for folder, suffix in places:
                names = [posixpath.normpath(paths.join(folder, value + suffix).removeprefix(top)) for value in values]
                if 2 * sum(name in kind for name in names) > len(names):
                    strip = extension if mode == "stripped" else None
                    yield Link(kind, column, kind.survey.listing.path(folder), strip, suffix or None, mode == "stem")


def _unlisted(manifest: FileKind, column: str, values: list[str]) -> list[Link]:
    """Find a column's files outside the inspected path, as is needed when that path is the manifest itself."""
    survey = manifest.survey
    if not all(map(extension_of, values)):
        return []
    folder = paths.parent(survey.listing.path(manifest.files[0]))
    with suppress(PipeError):
        inner = [f"{folder}/{name}" for name in sorted(survey.storage.list_folder(folder)[1])[:MAX_FOLDERS]]
        for root in [folder, *inner, paths.parent(folder)]:
            files = sorted({paths.join(root, value) for value in values})
            if any(map(survey.storage.is_file, files[:2])):
                kind = FileKind(files, tuple(sorted(set(map(extension_of, files)))), survey)
                return [Link(kind, column, root)] if kind.form in LOADABLE else []
    return []
