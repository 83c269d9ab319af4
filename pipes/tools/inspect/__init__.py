"""What is in a folder, a file or a URL, and how to load it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...formats.text import check_encoding
from ...storage import paths
from .access import Access
from .kinds import Survey
from .layouts import LayoutMatch, find_fits
from .listing import list_all
from .suggest import Suggestion, by_weight, suggest


@dataclass
class Findings:
    survey: Survey
    fits: list[LayoutMatch]  # the recipes that run, best first
    misses: list[LayoutMatch]  # those whose layout it seems to have, and that fail
    suggestion: Suggestion | None  # without a recipe, or if those that run would pass over the latents


def inspect(
    path: str,
    storage_options: Mapping[str, Any] | None = None,
    allow_pickle: bool = False,
    max_files: int = 0,
    recipes: bool = True,
    encoding: str | None = None,
) -> Findings:
    check_encoding(encoding)
    access = Access(paths.normalize(path), storage_options)
    survey = Survey(access, list_all(access, access.path, max_files), allow_pickle, encoding)
    fits, misses = find_fits(survey, access) if recipes else ([], [])
    has_latents = any(kind.form in ("tensors", "mds", "tar", "columns") for kind in by_weight(survey)[:1])
    if any(not (fit.pixels and has_latents) for fit in fits):
        return Findings(survey, fits, misses, None)
    suggestion = suggest(survey, access)
    return Findings(survey, fits, misses, None if fits and suggestion and suggestion.trial.error else suggestion)
