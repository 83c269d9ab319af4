"""Drafts for data with a file or several for each sample."""

import glob
import re
from collections.abc import Iterator

from ...core.listing import find
from .draft import LOADABLE, Draft, field_names, folder_of, one_or_all
from .kinds import FileKind, KindPair
from .names import VARIANT

MAX_STRAYS = 12


def from_files(kind: FileKind) -> Iterator[Draft]:
    """Led by `kind`, or by a partner, if no glob tells `kind` from that: *.png also matches *_mask.png."""
    leads = [kind, *(pair.second for pair in partners(kind))]
    for lead in leads:
        strays = strays_of(lead)
        if len(strays) > MAX_STRAYS or any(lead.folder + name in other for name in strays for other in leads):
            continue
        draft, pairs = Draft(), partners(lead)
        kinds = [lead, *(pair.second for pair in pairs)]
        names = field_names(kinds)
        if len(lead.files) == 1:  # its server may give no listing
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
        for name, own in zip(names, kinds, strict=True):
            draft.load(name, own)
        yield draft


def partners(kind: FileKind) -> list[KindPair]:
    pairs = [own for pair in kind.survey.pairs for own in (pair, pair.turned()) if own.first is kind]
    pairs = [pair for pair in pairs if pair.second.form in LOADABLE and pair.namings[1].tail != VARIANT]
    return [pair for pair in pairs if 2 * pair.count >= len(kind.files)]


def strays_of(kind: FileKind) -> list[str]:
    """The other files that its globs match."""
    survey = kind.survey
    others = (x for x in survey.kinds if x is not kind and set(x.extensions) & set(kind.extensions))
    if len(kind.files) == 1 or not any(
        x.folder.startswith(kind.folder) or kind.folder.startswith(x.folder) for x in others
    ):
        return []
    found = find(survey.storage, survey.listing.path(kind.folder), kind.patterns, recursive=False)
    return [] if len(found) == len(kind.files) else [name for name in found if kind.folder + name not in kind]


def _pair(draft: Draft, lead: str, name: str, pair: KindPair) -> None:
    ours, theirs = pair.namings
    root = folder_of(pair.second, theirs.folder + pair.first.folder.removeprefix(ours.folder))
    given = None if root == folder_of(pair.first) else root
    has_tail = ours.tail or theirs.tail
    if (ours.inner, ours.start) == (theirs.inner, theirs.start) and len(theirs.endings) == 1 and not has_tail:
        if len(ours.endings) == 1:
            draft.add("pair", field=lead, root=given, strip=ours.endings[0], suffix=theirs.endings[0], to=name)
            return
        if ours.endings == pair.first.listed_by.endings:
            draft.add("pair", field=lead, root=given, suffix=theirs.endings[0], to=name)
            return
    endings = "|".join(map(re.escape, ours.endings))
    template = _literal(theirs.inner + theirs.start)
    if not pair.first.is_flat:
        draft.add("derive", to=f"{name}_folder", field=lead, pattern=f"^(.*/|){re.escape(ours.inner)}[^/]*$")
        template = f"{{{name}_folder}}{template}"
    stem = f"(?:^|/){re.escape(ours.start)}([^/]*){ours.tail}{f'(?:{endings})' if '|' in endings else endings}$"
    draft.add("derive", to=f"{name}_stem", field=lead, pattern=stem)
    if len(theirs.endings) == 1 or theirs.tail:
        if template:
            draft.add("derive", to=f"{name}_stem", template=f"{template}{{{name}_stem}}")
        ending = theirs.endings[0] if len(theirs.endings) == 1 else ""
        rest = {"pattern": f"_*{glob.escape(ending)}"} if theirs.tail else {"suffix": ending}
        draft.add("pair", field=f"{name}_stem", root=root, **rest, to=name)
        return
    columns = [f"{name}_name{place or ''}" for place in range(len(theirs.endings))]
    for column, ending in zip(columns, theirs.endings, strict=True):
        draft.add("derive", to=column, template=f"{template}{{{name}_stem}}{_literal(ending)}")
    draft.add("pair", field=one_or_all(columns), root=root, to=name)


def _literal(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
