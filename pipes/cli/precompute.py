"""Implements `latentpipes precompute`."""

import inspect
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from ..core.arguments import call
from ..core.trust import distrusting
from ..errors import RecipeError
from ..messages import format_count, format_list
from ..tools.precompute import PrecomputeReport, precompute
from .source import single_spec
from .text import print_json, print_lines

_REQUIRED = "encoder", "output", "version"
_FLAGS = "dry_run", "prune", "accept_changes", "accept_removals", "num_workers", "seed", "rank", "world_size"


def main(args: Namespace) -> int:
    spec = single_spec(args)
    section = spec.config.get("precompute")
    if not isinstance(section, Mapping) or not all(name in section for name in _REQUIRED):
        raise RecipeError(
            f"{spec.name}: it needs a section `precompute:` with encoder (a module:name), output and version. "
            "Here you can write them as precompute.output=DIR."
        )
    pipe, options = spec.parts()
    given: dict[str, Any] = {name: x for name, x in options.items() if name in inspect.signature(precompute).parameters}
    given |= {str(name): value for name, value in section.items()}
    flags = {name: getattr(args, name) for name in _FLAGS}
    given |= {name: value for name, value in flags.items() if value is not None}
    with distrusting(spec.untrusted):
        report = call(precompute, "precompute", [pipe], given)
    if args.json:
        print_json(asdict(report))
    else:
        _show(report, bool(given.get("dry_run")), bool(given.get("prune")))
    return 0


def _show(report: PrecomputeReport, dry_run: bool, prune: bool) -> None:
    why = ", ".join(f"{count:,} {reason}" for reason, count in report.todo.items())
    work = f"{format_count(sum(report.todo.values()), 'result')} to compute ({why})" if why else "nothing to compute"
    gone = f" {format_count(report.removed, 'sample')} removed." if report.removed else ""
    print_lines(f"{format_count(report.samples, 'sample')}: {report.stored:,} stored, {work}.{gone}")
    if report.changes:
        print_lines(f"Changed under this version: {format_list(report.changes, 8)}.")
    if report.constants:
        print_lines(f"Constants to compute: {format_list(report.constants)}.")
    who = f"Rank {report.rank} of {report.world_size}" if report.world_size > 1 else "This run"
    bad = f", and skipped {format_count(len(report.problems), 'bad sample')}" if report.problems else ""
    if dry_run:
        print_lines(f"{who} would compute {report.share:,}{bad.replace('skipped', 'skip')}. Nothing was written.")
    elif report.computed or bad:
        print_lines(f"{who} computed {report.computed:,}{bad}.")
    if prune and not dry_run:
        print_lines(f"Pruned {format_count(report.pruned, 'superseded result')}.")
    elif report.superseded:
        print_lines(
            f"--prune {'would remove' if prune else 'removes'} {format_count(report.superseded, 'superseded result')}."
        )
