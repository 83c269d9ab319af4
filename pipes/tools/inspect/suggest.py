"""Suggests YAML for data without a recipe. Each draft is run, to choose its collation and to verify it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ...config import yaml_file
from ...errors import RecipeError
from .access import Access
from .contents import Item, items_of
from .draft import Draft, DraftStage
from .from_files import from_files
from .from_manifest import from_manifest
from .from_shards import from_columns, from_mds, from_tars, from_tensor_rows, rows_in
from .kinds import FileKind, Survey
from .trial import BATCH_SIZE, Trial, run_trial

MAX_DRAFTS = 6
_SHARDS = {"mds": from_mds, "tar": from_tars, "columns": from_columns}
_PREFERRED = "mds", "tar", "columns", "tensors", "video", "audio", "image", "manifest", "value"
_SHARD_SAMPLES = 1000  # a guess


@dataclass
class Suggestion:
    """A YAML file and the result of running it."""

    yaml: str
    trial: Trial
    kinds: list[FileKind]  # the kinds that it reads
    split: str | None
    unread_keys: list[str]  # the columns and members that it leaves out


def suggest(survey: Survey, access: Access) -> Suggestion | None:
    """Return the first draft that gives a batch, or else the first that fails."""
    failed = None
    for draft in islice(_drafts(survey), MAX_DRAFTS):
        if (found := _finished(draft, access)).trial.error is None:
            found.trial.error = _undecoded(survey, draft)
            return found
        failed = failed or found
    return failed


def _undecoded(survey: Survey, draft: Draft) -> RecipeError | None:
    """Return an error if `draft` lacks captions or a manifest only because their encoding is unknown."""
    paired = [kind for pair in survey.pairs if {*pair[:2]} & {*draft.kinds} for kind in pair[:2]]
    for kind in survey.kinds:
        is_needed = kind in paired or kind.files[0].lower().endswith((".csv", ".tsv", ".jsonl"))
        for content in kind.sampled if is_needed and kind not in draft.kinds else ():
            if "encoding=" in (content.error or ""):
                return RecipeError(content.error)
    return None


def rank_kinds(survey: Survey) -> list[FileKind]:
    """Sort the kinds by how likely they are the data. Latents come first, unless they are far fewer than others."""
    kinds = [kind for kind in survey.kinds if kind.form in _PREFERRED]
    most = max(map(_samples, kinds), default=0)

    def order(kind: FileKind) -> tuple[object, ...]:
        rank = max((len(item.shape or ()) for item in kind.contents[0].items.values()), default=0)
        is_copy = bool(re.search(r"(^|/)cache-[0-9a-f]+[^/]*\.arrow$", kind.files[0]))  # what Dataset.map leaves
        is_held_out = kind.split in ("val", "test")
        return is_copy, is_held_out, 4 * _samples(kind) < most, _PREFERRED.index(kind.form), -rank, -kind.bytes

    return sorted(kinds, key=order)


def _drafts(survey: Survey) -> Iterator[Draft]:
    kinds = rank_kinds(survey)
    manifests = [from_manifest(kind) for kind in kinds if kind.form == "manifest"]
    for kind in kinds:
        if kind.form in _SHARDS:
            yield _SHARDS[kind.form](kind)
        elif rows_in(kind):
            yield from_tensor_rows(kind)
        else:
            yield from sorted((x for x in manifests if kind in x.kinds), key=lambda x: (-len(x.kinds), -len(x.fields)))
            if kind.form != "manifest":
                yield from from_files(kind)


def _samples(kind: FileKind) -> int:
    return len(kind.files) * (_SHARD_SAMPLES if kind.form in _SHARDS else rows_in(kind) or 1)


def _finished(draft: Draft, access: Access) -> Suggestion:
    options: dict[str, Any] = {}
    select = [DraftStage("select", draft.fields)] * bool(draft.fields)

    def attempt(steps: Sequence[DraftStage], samples: bool = False) -> Suggestion:
        text = as_yaml(options | {"batch_size": BATCH_SIZE}, steps)
        config = yaml_file.resolve(yaml_file.parse(text, "the draft"), {})
        trial = run_trial(access.with_secrets(config), access, samples)
        if trial.lacks_sidecars and "missing" not in options:
            options["missing"] = "drop"
            return attempt(steps, samples)
        return Suggestion(text, trial, draft.kinds, options.get("split"), _unread_keys(draft))

    as_lists = [*draft.table, *draft.loads, *select, DraftStage("collate", "list")]
    plain = attempt(as_lists, samples=True)
    if plain.trial.error is not None:
        return plain
    if len(plain.trial.splits) > 1:
        options["split"] = "train"
        if attempt(as_lists).trial.error:
            del options["split"]
    probe, batching = _batching(draft, plain.trial.samples)
    better = attempt([*draft.table, *probe, *draft.loads, *select, *batching])
    return attempt(as_lists) if better.trial.error else better


def _unread_keys(draft: Draft) -> list[str]:
    """Return the members of tars and the columns of MDS shards that `draft` does not select."""
    contents = [kind.contents[0] for kind in draft.kinds if kind.form in ("tar", "mds")]
    stored = dict.fromkeys(key.partition(":")[0] for content in contents for key in content.items)
    return [key for key in stored if key not in draft.fields]


def _batching(draft: Draft, samples: Sequence[Mapping[str, Any]]) -> tuple[list[DraftStage], list[DraftStage]]:
    """Return the probe and batch stages: bucket latents, pad what varies in one dimension, and list the rest."""
    modes: dict[str, str] = {}
    shapes: dict[str, list[tuple[int, ...]]] = {}
    for name in dict.fromkeys(name for sample in samples for name in sample):
        values = [sample.get(name) for sample in samples]
        items = [items_of({name: value}) for value in values]
        outlines = {frozenset((key, _outline(item)) for key, item in leaves.items()) for leaves in items}
        is_record = isinstance(values[0], Mapping) and all(item.shape is None for item in items[0].values())
        is_ragged = isinstance(values[0], list | tuple) and any(leaves != items[0] for leaves in items)
        if len(outlines) > 1 or is_record or is_ragged:
            modes[name] = "list"
        else:
            every = {key: [leaves[key].shape or () for leaves in items] for key in items[0]}
            shapes |= {key: seen for key, seen in every.items() if len(set(seen)) > 1}
    probe, steps, dims = [], [], dict[str, int]()
    latents = [key for key in shapes if key in draft.probes and sum(size > 1 for size in shapes[key][0]) >= 3]
    if latents:
        lead = shapes[latents[0]]
        probe = [DraftStage("probe", draft.probes[latents[0]], "reads each header once, and caches the shapes")]
        steps = [DraftStage("batch", {"by": "shape"})]
        shapes = {key: seen for key, seen in shapes.items() if not _follows(seen, lead)}
    for key, seen in shapes.items():
        varying = [dim for dim, sizes in enumerate(zip(*seen, strict=True)) if len(set(sizes)) > 1]
        can_pad = key in samples[0] and not (f"{key}_mask" in shapes or key.endswith("_mask")) and len(seen[0]) <= 3
        modes[key] = "pad" if len(varying) == 1 and can_pad else "list"
        dims |= {key: varying[0]} if modes[key] == "pad" and varying[0] else {}
    if modes:
        steps.append(DraftStage("collate", {"mode": modes, "pad_dim": dims} if dims else {"mode": modes}))
    return probe, steps


def _outline(item: Item) -> object:
    return ("number" if item.dtype in ("int", "float") else item.dtype), len(item.shape or ())


def _follows(shapes: Sequence[tuple[int, ...]], lead: Sequence[tuple[int, ...]]) -> bool:
    """Return whether each dimension is fixed or equals one of `lead`, so that the bucket determines it."""
    sizes = set(zip(*lead, strict=True))
    return all(len(set(dim)) == 1 or dim in sizes for dim in zip(*shapes, strict=True))


def as_yaml(options: Mapping[str, Any], steps: Sequence[DraftStage] = ()) -> str:
    """Return a YAML file with one line for each stage and option. Whatever comes from the data is dumped as data."""
    lines = [f"  - {x.stage}: {yaml_file.dump(x.arguments)}{x.comment and '  # ' + x.comment}" for x in steps]
    lines += [f"{key}: {yaml_file.dump(value)}" for key, value in options.items()]
    return "\n".join([*["stages:"] * bool(steps), *lines, ""])
