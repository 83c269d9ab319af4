"""Drafts stages for data with one or more files for each sample."""

import glob
import re
from collections.abc import Iterator

from ...core.listing import find
from .draft import LOADABLE, Draft, field_names, folder_of, one_or_all
from .kinds import FileKind, KindPair
from .names import VARIANT

MAX_STRAYS = 12


def from_files(kind: FileKind) -> Iterator[Draft]:
    """Yield drafts that list `kind`, or its sidecars where a glob matches both, as *.png does *_mask.png."""
    leads = [kind, *(pair.second for pair in sidecar_pairs(kind))]
    for lead in leads:
        strays = strays_of(lead)
        if len(strays) > MAX_STRAYS or any(lead.folder + name in other for name in strays for other in leads):
            continue
        draft, pairs = Draft(), sidecar_pairs(lead)
        kinds = [lead, *(pair.second for pair in pairs)]
        names = field_names(kinds)
        if len(lead.files) == 1:  # its server may not support listing
            rows = {names[0]: [lead.files[0].removeprefix(lead.folder)]}
            draft.add("from_table", rows=rows, key=names[0], paths=names[0], root=folder_of(lead))
        else:
            patterns = [x[3:] if x.startswith("**/") and "/" not in x[3:] else x for x in lead.patterns]
            flat = {"recursive": False} if lead.avoids_folders else {}
            draft.add("list_files", root=folder_of(lead), pattern=one_or_all(patterns), to=names[0], **flat)
        if strays:
            draft.add("filter", where={names[0]: {"not_in": strays}})
        for name, pair in zip(names[1:], pairs, strict=True):
            _pair(draft, names[0], name, pair)
        for name, loaded in zip(names, kinds, strict=True):
            draft.load(name, loaded)
        yield draft


def sidecar_pairs(kind: FileKind) -> list[KindPair]:
    pairs = [x for pair in kind.survey.pairs for x in (pair, pair.swapped()) if x.first is kind]
    pairs = [pair for pair in pairs if pair.second.form in LOADABLE and pair.namings[1].tail != VARIANT]
    return [pair for pair in pairs if 2 * pair.count >= len(kind.files)]


def strays_of(kind: FileKind) -> list[str]:
    """Return the files of other kinds that the globs of `kind` match."""
    survey = kind.survey
    others = (x for x in survey.kinds if x is not kind and set(x.extensions) & set(kind.extensions))
    if len(kind.files) == 1 or not any(
        x.folder.startswith(kind.folder) or kind.folder.startswith(x.folder) for x in others
    ):
        return []
    found = find(survey.storage, survey.listing.path(kind.folder), kind.patterns, recursive=False)
    return [] if len(found) == len(kind.files) else [name for name in found if kind.folder + name not in kind]


def _pair(draft: Draft, lead: str, name: str, pair: KindPair) -> None:
    """Add the stages that find each sample's sidecar file, from the path in the column `lead`."""
    listed, sidecar = pair.namings
    root = folder_of(pair.second, sidecar.folder + pair.first.folder.removeprefix(listed.folder))
    given = None if root == folder_of(pair.first) else root
    has_tail = listed.tail or sidecar.tail
    if (listed.inner, listed.start) == (sidecar.inner, sidecar.start) and len(sidecar.suffixes) == 1 and not has_tail:
        if len(listed.suffixes) == 1:
            draft.add("pair", field=lead, root=given, strip=listed.suffixes[0], suffix=sidecar.suffixes[0], to=name)
            return
        if listed.suffixes == pair.first.listed_by.suffixes:
            draft.add("pair", field=lead, root=given, suffix=sidecar.suffixes[0], to=name)
            return
    suffixes = "|".join(map(re.escape, listed.suffixes))
    template = _literal(sidecar.inner + sidecar.start)
    if not pair.first.is_flat:
        draft.add("derive", to=f"{name}_folder", field=lead, pattern=f"^(.*/|){re.escape(listed.inner)}[^/]*$")
        template = f"{{{name}_folder}}{template}"
    stem = f"(?:^|/){re.escape(listed.start)}([^/]*){listed.tail}{f'(?:{suffixes})' if '|' in suffixes else suffixes}$"
    draft.add("derive", to=f"{name}_stem", field=lead, pattern=stem)
    if len(sidecar.suffixes) == 1 or sidecar.tail:
        if template:
            draft.add("derive", to=f"{name}_stem", template=f"{template}{{{name}_stem}}")
        suffix = sidecar.suffixes[0] if len(sidecar.suffixes) == 1 else ""
        rest = {"pattern": f"_*{glob.escape(suffix)}"} if sidecar.tail else {"suffix": suffix}
        draft.add("pair", field=f"{name}_stem", root=root, **rest, to=name)
        return
    columns = [f"{name}_name{place or ''}" for place in range(len(sidecar.suffixes))]
    for column, suffix in zip(columns, sidecar.suffixes, strict=True):
        draft.add("derive", to=column, template=f"{template}{{{name}_stem}}{_literal(suffix)}")
    draft.add("pair", field=one_or_all(columns), root=root, to=name)


def _literal(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
