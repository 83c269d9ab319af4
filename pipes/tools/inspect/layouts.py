"""Finds the recipes that fit a folder. File names say where to try a recipe, and it fits if it yields a batch."""

import os
import re
import typing
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from ...config.registry import LayoutPattern, RecipeSpec, all_recipes
from ...core.arguments import as_list, hints
from ...core.listing import find
from ...errors import PipeError, RecipeError
from ...formats.data_files import UnusedFilesError
from ...location import Location
from ...storage import paths
from .access import Access
from .kinds import NAMES, FileKind, Survey
from .listing import spread
from .trial import Trial, run_trial

MAX_FOLDERS = 8  # tried for one pattern
MAX_PARENTS = 3

DataDir = str | list[str]


@dataclass
class LayoutMatch:
    """The result of trying a recipe on a folder."""

    recipe: str
    pixels: bool  # as in LayoutPattern
    params: dict[str, Any]
    trial: Trial
    notes: list[str] = field(default_factory=list)


def unread_kinds(survey: Survey, fit: LayoutMatch) -> list[FileKind]:
    """Return the kinds with files that are outside the folders which the recipe reads and accounts for."""
    folders = [*as_list(fit.params["data_dir"]), *fit.trial.folders]

    def is_outside(name: str) -> bool:
        return not any(_within(survey.listing.path(name), folder) for folder in folders)

    return [kind for kind in survey.kinds if any(map(is_outside, spread(kind.files, NAMES)))]


def find_fits(survey: Survey, access: Access) -> tuple[list[LayoutMatch], list[LayoutMatch]]:
    """Return the recipes that run, best first, and those that fail although a clear pattern matches."""
    fits, misses = [], []
    for recipe in sorted(all_recipes().values(), key=lambda recipe: -recipe.priority):
        working, failing = _try_layouts(recipe, survey, access)
        fits += working
        misses += [] if working else failing[:1]
    return fits, [miss for miss in misses if not (fits and miss.pixels)]  # a cache may lie among its images


def _try_layouts(recipe: RecipeSpec, survey: Survey, access: Access) -> tuple[list[LayoutMatch], list[LayoutMatch]]:
    """Try the recipe's patterns until one gives a fit. Return the fits and the failures worth reporting."""
    fits, misses = list[LayoutMatch](), list[LayoutMatch]()
    covered, tried = list[str](), list[DataDir]()
    incomplete: list[str] = []  # the recipe skips data in these folders, so one of their parts is no fit either
    for layout in recipe.layouts:
        if fits or not (found := _matching_folders(layout, survey, access)):
            continue
        for data_dir in islice(_candidates(recipe, layout, sorted(found), access), MAX_FOLDERS):
            folders = as_list(data_dir)
            if data_dir in tried or any(_nested(x, y) for x in covered for y in folders):
                continue
            if any(_within(x, y) for x in folders for y in incomplete):
                continue
            tried.append(data_dir)
            named = next((params for folder, params in found.items() if _nested(folder, folders[0])), {})
            access.reached = False
            fit = _try(recipe, layout, data_dir, named, access, survey)
            if fit.trial.error is None and (access.reached or not layout.parent_globs):  # else it read a sibling folder
                fits.append(fit)
                covered += folders
            elif isinstance(fit.trial.error, UnusedFilesError):
                misses.append(fit)
                incomplete += folders
            elif fit.trial.error is not None and not layout.weak:
                misses.append(fit)
    return fits, misses


def _matching_folders(layout: LayoutPattern, survey: Survey, access: Access) -> dict[str, dict[str, Any]]:
    """Return the folders where the pattern's matches start, each with the params from its first match."""
    found: dict[str, dict[str, Any]] = {}
    pattern = re.compile(rf"/(?:{layout.path})\Z")
    for kind in survey.kinds:
        matches = [x for name in spread(kind.files, NAMES) if (x := pattern.search(survey.listing.path(name)))]
        if matches and (not kind.contents or any(set(layout.keys) <= set(x.items) for x in kind.contents)):
            optional = kind.contents[0].optional if kind.contents else []
            params = {layout.optional_param: optional} if layout.optional_param and optional else {}
            for match in matches:
                folder = match.string[: match.start()] + (layout.subfolder and f"/{layout.subfolder}")
                is_file = layout.takes_file and match.string == access.path
                found.setdefault(access.path if is_file else folder or "/", match.groupdict() | params)
    return found


def _candidates(recipe: RecipeSpec, layout: LayoutPattern, folders: list[str], access: Access) -> Iterator[DataDir]:
    """Yield the common parent of `folders`, its parents, and then its subfolders, for datasets side by side."""
    parent = _common(folders)
    yield parent
    types = typing.get_args(hints(recipe.function).get("data_dir"))
    if len(folders) > 1 and any(typing.get_origin(hint) is Sequence for hint in types):
        yield folders
    for _ in range(MAX_PARENTS):
        parent = os.fspath(Location(parent).parent)
        if any(_has(parent, pattern, access) for pattern in layout.parent_globs):
            yield parent
    groups = [folders]
    for group in groups:
        start, below = len(_common(group)) + 1, dict[str, list[str]]()
        for folder in group:
            below.setdefault(folder[start:].partition("/")[0], []).append(folder)
        if len(below) > 1:
            yield from map(_common, below.values())
            groups += below.values()


def _has(folder: str, pattern: str, access: Access) -> bool:
    with suppress(PipeError):
        if pattern.startswith("../"):
            return access.is_folder(os.fspath(Location(folder).parent / pattern[3:]))
        return bool(find(access, folder, [pattern], recursive=False))
    return False


def _common(folders: Sequence[str]) -> str:
    top = folders[0]
    while not all(_within(folder, top) for folder in folders):
        top = paths.parent(top)
    return top


def _within(folder: str, top: str) -> bool:
    return f"{folder}/".startswith(f"{top.rstrip('/')}/")


def _nested(one: str, other: str) -> bool:
    return _within(one, other) or _within(other, one)


def _try(
    recipe: RecipeSpec, layout: LayoutPattern, data_dir: DataDir, named: dict[str, Any], access: Access, survey: Survey
) -> LayoutMatch:
    """Run the recipe with as few params as it needs. If no attempt works, return the first failure."""

    def attempt(extra: dict[str, Any]) -> LayoutMatch:
        params = {"data_dir": data_dir, **extra}
        given = {"allow_pickle": survey.allow_pickle, "encoding": survey.encoding}
        params |= {key: x for key, x in given.items() if x and key in hints(recipe.function)}
        return LayoutMatch(recipe.name, layout.pixels, params, run_trial({"recipe": recipe.name, **params}, access))

    first = fit = attempt({})
    if fit.trial.error and named:
        fit = attempt(named)
    if fit.trial.lacks_sidecars:
        fit = attempt(named | {"missing": "drop"})
    if fit.trial.error:
        return fit if isinstance(fit.trial.error, UnusedFilesError) else first
    if len(fit.trial.splits) > 1 and not (train := attempt(fit.params | {"split": "train"})).trial.error:
        fit = train
    if isinstance(first.trial.error, RecipeError):
        fit.notes.append(f"Without those params: {first.trial.error}")
    if fit.trial.is_uneven:
        fit.notes.append("Its samples differ in shape, so it takes only batch_size=1. Also try --no-recipe.")
    return fit
