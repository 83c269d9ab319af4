"""Which recipes fit. A sign in the names says where to try one, and only a trial that gives a batch names it."""

import os
import re
import typing
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from ...config.registry import built_in_recipes
from ...core.arguments import as_list, hints
from ...core.listing import find
from ...errors import PipeError, RecipeError
from ...location import Location
from ...storage import paths
from .access import Access
from .kinds import NAMES, FileKind, Survey
from .listing import spread
from .trial import Trial, run_trial

MAX_FOLDERS = 8  # that are tried for one sign
MAX_ABOVE = 3


@dataclass(frozen=True)
class LayoutPattern:
    recipe: str
    path: str  # a regular expression for the end of a file's path, from `data_dir` on; a named group is a param
    keys: Sequence[str] = ()  # that the file must have
    params: Callable[[FileKind], dict[str, Any]] | None = None  # to try, if it fails without
    above: Sequence[str] = ()  # `data_dir` may also be a higher folder, if that has one of these globs
    then: str = ""  # `data_dir` is this folder, where the match starts
    takes_file: bool = False  # `data_dir` may be a single file
    weak: bool = False  # much other data has it too, so a failure is not worth a word
    pixels: bool = False  # the recipe passes over any latents that lie there


def _optional_members(kind: FileKind) -> dict[str, Any]:
    return {"optional": kind.contents[0].optional} if kind.contents and kind.contents[0].optional else {}


_CLIP = r"[^/]*\.(?i:mp4|mov|mkv|webm|avi|m4v|gif)"
_IMAGE = r"[^/]*\.(?i:png|jpe?g|webp|bmp|avif|tiff?|hei[cf]|jfif)"
_MANIFESTS = "*.csv", "*.tsv", "*.json*", "*.parquet", "data/train/*", "*/*_processed.json"

SIGNS = [  # where several recipes fit, the first is the best
    LayoutPattern("precomputed", r"precomputed\.v1|(shards/\d{20}|samples/\d{8})-[0-9a-f]+\.\w+"),
    LayoutPattern("mochi_latents", r"[^/]*\.latent\.pt", above=["../captions"]),
    LayoutPattern("mochi_latents", r"captions/.*\.embed\.pt", then="videos", weak=True),
    LayoutPattern("cogvideox_cache", r"cache/video_latent/(?P<model>[^/]+)/(?P<resolution>[^/]+)/[^/]*\.safetensors"),
    LayoutPattern("cogvideox_cache", r"(cache/prompt_embeddings|first_frames)/[^/]*|videos\.txt", weak=True),
    LayoutPattern(
        "i2v_flow", r"video_latent/(?P<max_num_frames>\d+)x(?P<height>\d+)x(?P<width>\d+)/[^/]*\.safetensors"
    ),
    LayoutPattern("i2v_flow", r"(flow_direct_f_latent|prompt_embeddings(_revised)?|first_frames)/[^/]*", weak=True),
    LayoutPattern("wan_tensors", r"train/.*\.tensors\.pth"),
    LayoutPattern("diffsynth_cache", r"\d+/\d+\.pth", keys=["0.input_latents"]),
    LayoutPattern("ltx_precomputed", r"\.precomputed/(latents|conditions)/.*\.pt"),
    LayoutPattern("ltx_precomputed", r"latents/.*\.pt", keys=["latents", "num_frames", "height", "width"]),
    LayoutPattern("musubi_cache", r"[^/]*_\d{4,}x\d{4,}_[^_/]+\.safetensors"),
    LayoutPattern("kohya_cache", r"[^/]*_\d{4,}x\d{4,}_(?P<model>[a-z0-9]+)\.npz"),
    LayoutPattern("kohya_cache", r"[^/]*\.npz", keys=["latents", "crop_ltrb"]),
    LayoutPattern("repa_moments", r"(vae-sd/)?(\d+/)?img-mean-std-\d+\.npy"),
    LayoutPattern("repa_moments", r"vae-sd/.*\.npy"),
    LayoutPattern("repa_moments", r"images/\d{5}/img\d{8}\.\w+", then="vae-sd", weak=True),
    LayoutPattern("latent_shards", r"[^/]*latents[^/]*\.safetensors", keys=["latents", "labels"]),
    LayoutPattern("fastvideo_parquet", r"[^/]*\.parquet", keys=["vae_latent", "text_embedding"], takes_file=True),
    LayoutPattern("mds_latents", r"[^/]*\.mds(\.\w+)?", keys=["latents", "latents_cond"]),
    LayoutPattern("webdataset_latents", r"[^/]*\.tar", params=_optional_members, takes_file=True),
    LayoutPattern(
        "video_caption", r"(data/train/)?[^/]*\.(csv|tsv|jsonl?|parquet)", keys=["video"], weak=True, pixels=True
    ),
    LayoutPattern("video_caption", _CLIP, above=_MANIFESTS, weak=True, pixels=True),
    LayoutPattern(
        "image_caption", r"metadata\.(jsonl|csv|parquet)", keys=["file_name", "text"], weak=True, pixels=True
    ),
    LayoutPattern("image_caption", _IMAGE, above=["metadata.*"], weak=True, pixels=True),
]


@dataclass
class LayoutMatch:
    sign: LayoutPattern
    params: dict[str, Any]
    trial: Trial
    notes: list[str] = field(default_factory=list)


def find_fits(survey: Survey, access: Access) -> tuple[list[LayoutMatch], list[LayoutMatch]]:
    """Those that run, best first, and those that have a clear sign and fail."""
    fits: list[LayoutMatch] = []
    misses: dict[str, LayoutMatch] = {}
    done: dict[str, list[str]] = {name: [] for name in built_in_recipes()}
    tried: set[str] = set()
    for sign in SIGNS:
        if sign.recipe not in done or done[sign.recipe] or not (found := _folders(sign, survey, access)):
            continue
        for data_dir in islice(_candidates(sign, sorted(found), access), MAX_FOLDERS):
            folders, key = as_list(data_dir), f"{sign.recipe} {data_dir}"
            if key in tried or any(_nested(x, y) for x in done[sign.recipe] for y in folders):
                continue
            tried.add(key)
            named = next((own for folder, own in found.items() if _nested(folder, folders[0])), {})
            access.reached = False
            fit = _try(sign, data_dir, named, access, survey)
            if fit.trial.error is None and (access.reached or not sign.above):  # else it is a neighbour's
                fits.append(fit)
                done[sign.recipe] += folders
            elif fit.trial.error is not None and not sign.weak:
                misses.setdefault(sign.recipe, fit)
    return fits, [miss for name, miss in misses.items() if not done[name]]


def _folders(sign: LayoutPattern, survey: Survey, access: Access) -> dict[str, dict[str, Any]]:
    """Where the sign's matches start, each with the params that the first of them names."""
    found: dict[str, dict[str, Any]] = {}
    pattern = re.compile(rf"/(?:{sign.path})\Z")
    for kind in survey.kinds:
        matches = [x for name in spread(kind.files, NAMES) if (x := pattern.search(survey.listing.path(name)))]
        if matches and (not kind.contents or any(set(sign.keys) <= set(x.items) for x in kind.contents)):
            params = sign.params(kind) if sign.params else {}
            for match in matches:
                folder = match.string[: match.start()] + (sign.then and f"/{sign.then}")
                is_file = sign.takes_file and match.string == access.path
                found.setdefault(access.path if is_file else folder or "/", match.groupdict() | params)
    return found


def _candidates(sign: LayoutPattern, folders: list[str], access: Access) -> Iterator[str | list[str]]:
    """The folder that holds all, those above it, and then those below, for several datasets side by side."""
    top = above = _common(folders)
    yield top
    types = typing.get_args(hints(built_in_recipes()[sign.recipe])["data_dir"])
    if len(folders) > 1 and any(typing.get_origin(own) is Sequence for own in types):
        yield folders
    for _ in range(MAX_ABOVE):
        above = os.fspath(Location(above).parent)
        if any(_has(above, pattern, access) for pattern in sign.above):
            yield above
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
    sign: LayoutPattern, data_dir: str | list[str], named: dict[str, Any], access: Access, survey: Survey
) -> LayoutMatch:
    """With as few params as will do. If none do, the first failure."""

    def attempt(extra: dict[str, Any]) -> LayoutMatch:
        params = {"data_dir": data_dir, **extra}
        given = {"allow_pickle": survey.allow_pickle, "encoding": survey.encoding}
        params |= {key: x for key, x in given.items() if x and key in hints(built_in_recipes()[sign.recipe])}
        return LayoutMatch(sign, params, run_trial({"recipe": sign.recipe, **params}, access))

    first = fit = attempt({})
    if fit.trial.error and named:
        fit = attempt(named)
    if fit.trial.lacks_partners:
        fit = attempt(named | {"missing": "drop"})
    if fit.trial.error:
        return first
    if len(fit.trial.splits) > 1 and not (train := attempt(fit.params | {"split": "train"})).trial.error:
        fit = train
    if isinstance(first.trial.error, RecipeError):
        fit.notes.append(f"Without those params: {first.trial.error}")
    if fit.trial.is_uneven:
        fit.notes.append("Its samples differ in shape, so it takes only batch_size=1. Also try --no-recipe.")
    return fit
