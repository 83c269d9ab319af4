"""Implements `latentpipes inspect`."""

import shlex
import sys
from argparse import Namespace
from collections import Counter
from typing import Any

from rich.filesize import decimal

from ..config.dotted import with_dotted
from ..errors import RecipeError
from ..messages import format_count, format_list
from ..storage import paths
from ..tools.inspect import Findings, inspect
from ..tools.inspect.contents import items_of
from ..tools.inspect.draft import shown
from ..tools.inspect.kinds import SIZES, FileKind
from ..tools.inspect.layouts import LayoutMatch, unread_kinds
from ..tools.inspect.suggest import as_yaml
from ..tools.inspect.trial import Trial
from .source import as_word, split_words
from .text import escape_controls, print_json, print_lines, print_table

KINDS_SHOWN = 16
KEYS_SHOWN = 16
SHAPES_SHOWN = 3


def main(args: Namespace) -> int:
    other, overrides = split_words(args.words)
    options = with_dotted({}, overrides)
    if other is not None or options.keys() - {"storage_options"}:
        raise RecipeError("inspect takes one path, and after it only storage_options.KEY=VALUE.")
    found = inspect(
        args.path, options.get("storage_options"), args.allow_pickle, args.max_files, not args.no_recipe, args.encoding
    )
    facts = _facts(found, args.path)
    if options or (paths.is_url(args.path) and paths.redact(args.path) != args.path):
        facts["notes"].append("Add your storage_options, or the URL's password or signature: they are not printed.")
    if args.json:
        print_json(facts)
    elif args.yaml:
        for line in [*facts["notes"], *([] if facts["yaml"] else _failure(facts))]:
            print(escape_controls(line), file=sys.stderr)
        print_lines(*(facts["yaml"] or "").splitlines())
    else:
        _show(facts)
    return 0 if facts["yaml"] else 1


def _facts(found: Findings, path: str) -> dict[str, Any]:
    survey, suggestion = found.survey, found.suggestion
    fits = list(map(_fit, found.fits))
    best, trial, text, notes = dict[str, Any](), Trial(), None, list[str]()
    unread, split = list[FileKind](), None
    if suggestion:
        unread, split = [x for x in survey.kinds if x not in suggestion.kinds], suggestion.split
        trial, text = suggestion.trial, None if suggestion.trial.error else suggestion.yaml
    elif fits:
        best, trial, notes = fits[0], found.fits[0].trial, list(found.fits[0].notes)
        unread, split = unread_kinds(survey, found.fits[0]), best["params"].get("split")
        text = as_yaml({"recipe": best["recipe"], **best["params"]})
    if trial.dropped:
        notes.append(f"It leaves out {format_count(trial.dropped, 'sample')} without a sidecar file.")
    errors = [content.error for kind in survey.kinds for content in kind.sampled if content.error]
    if any("allow_pickle" in error for error in errors):
        notes.append("If you trust the pickled files, add --allow-pickle.")
    elif any("encoding=" in error for error in errors):
        notes.append("For text that is not Unicode, add --encoding NAME, such as cp1252.")
    elif errors and text:
        notes.append("Some files cannot be read. `latentpipes check` lists those that are samples, for exclude=FILE.")
    if text and len(trial.splits) > 1 and not split:
        notes.append(f"It takes {' and '.join(sorted(trial.splits))} together. Narrow it if they must stay apart.")
    unread = [kind for kind in unread if text and kind.is_data]
    if unread:
        advice = "See pair, join and mix, if it should." if suggestion else "They are outside its data_dir."
        notes.append(f"It does not read {format_list([kind.name for kind in unread], KINDS_SHOWN)}. {advice}")
    if text and suggestion and (skipped := suggestion.unread_keys):
        notes.append(f"It does not read the keys {format_list(skipped, KEYS_SHOWN)}.")
    if text and trial.cut_manifests:
        files = paths.redact(format_list(trial.cut_manifests, 3))
        notes.append(
            f"Only the first records of {files} were tried. `latentpipes run` reads all, and finds unused files."
        )
    for store, kind in list(survey.listing.stores.items())[:KINDS_SHOWN]:
        notes.append(
            f"{paths.redact(store)} is a store of {kind}, which no stage reads. Wrap it in a Dataset for "
            "lp.from_dataset, or write a source for it: see docs/extending.md."
        )
    if survey.listing.unlisted:
        folders = format_count(survey.listing.unlisted, "folder")
        notes.append(f"The listing stopped with {folders} remaining. See --max-files.")
    return {
        "path": paths.redact(path),
        "files": len(survey.listing.files),
        "unlisted_folders": survey.listing.unlisted,
        "kinds": list(map(_kind, survey.kinds)),
        "pairs": [
            {"kinds": [x.first.name, x.second.name], "count": x.count, "of": [len(x.first.files), len(x.second.files)]}
            for x in survey.pairs
        ],
        "recipe": best.get("recipe"),
        "command": best.get("command"),
        "fits": fits,
        "near_misses": [{"recipe": x.recipe, "error": str(x.trial.error)} for x in found.misses],
        "yaml": text,
        "samples": trial.count,
        "batch": [{"key": key, "shape": x.shape, "dtype": x.dtype} for key, x in items_of(trial.batch or {}).items()],
        "error": str(trial.error) if trial.error else None,
        "unread": [kind.name for kind in unread],
        "notes": notes,
    }


def _kind(kind: FileKind) -> dict[str, Any]:
    keys = []
    for key in dict.fromkeys(key for content in kind.contents for key in content.items):
        items = [content.items[key] for content in kind.contents if key in content.items]
        shapes = [shape for shape, _ in Counter(item.shape for item in items).most_common() if shape is not None]
        keys.append({"key": key, "shapes": shapes, "dtypes": sorted({x.dtype for x in items}), "in": len(items)})
    return {
        "name": kind.name,
        "patterns": kind.full_patterns,
        "format": kind.contents[0].format if kind.contents else None,
        "files": len(kind.files),
        "bytes": kind.bytes,
        "bytes_estimated": len(kind.files) > SIZES,
        "read": len(kind.contents),
        "keys": keys,
        "errors": [content.error for content in kind.sampled if content.error],
    }


def _fit(fit: LayoutMatch) -> dict[str, Any]:
    folders = fit.params["data_dir"]
    params = fit.params | {"data_dir": shown(folders) if isinstance(folders, str) else list(map(shown, folders))}
    words = [as_word(key, value) for key, value in params.items()]
    name = fit.recipe
    return {"recipe": name, "params": params, "command": shlex.join(["latentpipes", "run", name, *words])}


def _show(facts: dict[str, Any]) -> None:
    kinds = facts["kinds"][:KINDS_SHOWN]
    bound = "at least " if facts["unlisted_folders"] else ""
    print_lines(f"{facts['path']}: {bound}{format_count(facts['files'], 'file')}", "")
    if kinds:
        rows = [
            (x["name"], x["format"] or "", f"{x['files']:,}", "about " * x["bytes_estimated"] + decimal(x["bytes"]))
            for x in kinds
        ]
        rest = facts["files"] - sum(kind["files"] for kind in kinds)
        print_table(
            ["kind", "format", "files", "size"], rows + [("others", "", f"{rest:,}", "")] * bool(rest), numbers=2
        )
        print_lines("")
    if rows := [row for kind in kinds for row in _key_rows(kind)]:
        print_table(["kind", "key", "dtype", "shape"], rows)
        print_lines("")
    lines = [f"Cannot read {kind['errors'][0]}" for kind in kinds if kind["errors"]]
    first_pairs: dict[str, Any] = {}  # each kind is shown as the second of only one pair
    for pair in facts["pairs"]:
        first_pairs.setdefault(pair["kinds"][1], pair)
    for pair in first_pairs.values():
        alone = [(name, total - pair["count"]) for name, total in zip(pair["kinds"], pair["of"], strict=True)]
        rest = "".join(f"; {count:,} of {name} alone" for name, count in alone if count > 0)
        lines.append(f"{' and '.join(pair['kinds'])} pair by name: {format_count(pair['count'], 'pair')}{rest}.")
    if lines:
        print_lines(*lines, "")
    samples = f", with {format_count(facts['samples'], 'sample')}" if facts["samples"] else ""
    if facts["recipe"]:
        print_lines(f"The recipe {facts['recipe']} fits{samples}:", f"  {facts['command']}")
    elif facts["yaml"]:
        print_lines(
            *_near_misses(facts), f"These stages gave a batch{samples}. With --yaml, only they are printed.", ""
        )
        print_lines(*facts["yaml"].splitlines())
    else:
        print_lines(*_failure(facts))
    if others := [f"  {fit['command']}" for fit in facts["fits"] if fit["command"] != facts["command"]]:
        print_lines("", "This also runs:", *others)
    if facts["notes"]:
        print_lines("", *facts["notes"])


def _key_rows(kind: dict[str, Any]) -> list[tuple[str, str, str, str]]:
    rows: list[tuple[str, str, str, str]] = []
    for key in kind["keys"][:KEYS_SHOWN]:
        shapes = format_list([list(shape) for shape in key["shapes"]], SHAPES_SHOWN)
        partly = f" (in {key['in']} of {kind['read']} read)" if key["in"] < kind["read"] else ""
        rows.append(("" if rows else kind["name"], key["key"] + partly, " or ".join(key["dtypes"]), shapes))
    if len(kind["keys"]) > KEYS_SHOWN:
        rows.append(("", f"and {len(kind['keys']) - KEYS_SHOWN:,} more", "", ""))
    return rows


def _near_misses(facts: dict[str, Any]) -> list[str]:
    texts = [f"It looks like data for {x['recipe']}, which fails: {x['error']}" for x in facts["near_misses"]]
    return [line for text in texts for line in text.splitlines()[:4]]


def _failure(facts: dict[str, Any]) -> list[str]:
    cause = f"the likeliest stages fail: {facts['error']}" if facts["error"] else "no file can be read as data."
    return [*_near_misses(facts), *f"No recipe fits, and {cause}".splitlines()[:4]]
