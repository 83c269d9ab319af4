"""Finds out what a folder, a file or a URL holds, and how to load it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...formats.text import check_encoding
from ...storage import paths
from .access import Access
from .kinds import Survey
from .layouts import LayoutMatch, find_fits
from .listing import list_all
from .suggest import Suggestion, rank_kinds, suggest


@dataclass
class Findings:
    """The result of an inspection."""

    survey: Survey
    fits: list[LayoutMatch]  # the recipes that run, best first
    misses: list[LayoutMatch]  # the recipes whose layout matches, but which fail
    suggestion: Suggestion | None  # made if no recipe runs, or if those that run ignore the latents


def inspect(
    path: str,
    storage_options: Mapping[str, Any] | None = None,
    allow_pickle: bool = False,
    max_files: int = 0,
    recipes: bool = True,
    encoding: str | None = None,
) -> Findings:
    """Survey the files at `path`, try the recipes on them, and suggest stages if none fits."""
    check_encoding(encoding)
    access = Access(paths.normalize(path), storage_options)
    survey = Survey(access, list_all(access, access.path, max_files), allow_pickle, encoding)
    fits, misses = find_fits(survey, access) if recipes else ([], [])
    has_latents = any(kind.form in ("tensors", "mds", "tar", "columns") for kind in rank_kinds(survey)[:1])
    if any(not (fit.pixels and has_latents) for fit in fits):
        return Findings(survey, fits, misses, None)
    suggestion = suggest(survey, access)
    if fits and suggestion and suggestion.trial.error:
        suggestion = None
    return Findings(survey, fits, misses, suggestion)
