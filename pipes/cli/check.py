"""Implements `latentpipes check`."""

import os
import shlex
import time
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

import torch.distributed as dist

from ..errors import PipeWarning, RecipeError
from ..messages import format_count
from ..output import writable
from ..tools.check import Report, check
from ..tools.check.report import stats_extension
from .source import single_spec
from .text import print_json, print_lines, print_table

SHOWN = 20  # problems of each kind, and shapes of each field
CHANNELS_SHOWN = 64


def main(args: Namespace) -> int:
    if args.write_stats is not None:
        stats_extension(args.write_stats)
        if args.quick:
            raise RecipeError("--write-stats needs the values, which --quick does not read. Give one of the two.")
    start = time.perf_counter()
    with _process_group() as rank:
        if rank:
            warnings.simplefilter("ignore", PipeWarning)
        for path in (args.report, args.write_stats):
            if path is not None and not rank:
                writable(path)
        pipe, options = single_spec(args).parts()
        workers = options.get("num_workers") or args.num_workers  # ignore a trainer's 0, which would be slow
        report = check(pipe, quick=args.quick, latents=args.latents, num_workers=workers, seed=options.get("seed", 0))
    if rank:
        return 0  # with any other status, torchrun would stop rank 0
    seconds = time.perf_counter() - start
    if args.report is not None:
        report.write(args.report)
    if not args.json:
        _show(report, args, seconds)
    if args.write_stats is not None:
        report.write_stats(args.write_stats)
    if args.json:
        facts = {"ok": report.ok, "quick": args.quick, "seconds": seconds, "counts": report.counts}
        print_json(facts | asdict(report) | {"report": args.report, "stats_file": args.write_stats})
    elif args.write_stats is not None:
        print_lines(f"Wrote the statistics to {args.write_stats}.")
    return 0 if report.ok else 1


@contextmanager
def _process_group() -> Iterator[int]:
    """Yield this process's rank, inside a process group if a launcher such as torchrun started it."""
    if int(os.environ.get("WORLD_SIZE", 1)) < 2 or not {"RANK", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        yield 0
        return
    dist.init_process_group("gloo")
    try:
        yield dist.get_rank()
    finally:
        dist.destroy_process_group()


def _show(report: Report, args: Namespace, seconds: float) -> None:
    for kind, count in report.counts.items():
        print_lines(f"{kind}: {count:,}")
        for problem in [problem for problem in report.problems if problem.kind == kind][:SHOWN]:
            key = f" [{problem.key}]" if problem.key and not (problem.file or "").endswith(problem.key) else ""
            print_lines(f"  {problem.file}{key}: {problem.message}")
        if count > SHOWN:
            print_lines(f"  and {count - SHOWN:,} more")
        print_lines("")
    if report.shapes:
        _show_shapes(report)
    for stats in report.stats:
        print_lines(f"Statistics of {stats.field}, over {format_count(stats.samples, 'good sample')}:")
        channels = enumerate(zip(stats.mean, stats.std, strict=True))
        rows = [(channel, f"{mean:.5g}", f"{std:.5g}") for channel, (mean, std) in channels]
        print_table(["channel", "mean", "std"], rows[:CHANNELS_SHOWN], numbers=3)
        if len(rows) > CHANNELS_SHOWN:
            print_lines(f"and {len(rows) - CHANNELS_SHOWN:,} more")
        print_lines("")
    found = "no problems" if report.ok else format_count(len(report.problems), "problem")
    subject = ("the headers of " if args.quick else "") + format_count(report.samples, "sample")
    beyond = f" beyond the {len(report.excluded):,} that exclude names" if report.excluded else ""
    print_lines(f"Checked {subject} in {seconds:.1f} s: {found}{beyond}.")
    if not report.ok and args.report is None:
        print_lines("To train without them, add --report FILE here, and give the recipe exclude=FILE.")
    elif not report.ok:
        print_lines(
            f"Wrote {args.report}. To train without them, give the recipe {shlex.quote(f'exclude={args.report}')}."
        )


def _show_shapes(report: Report) -> None:
    rows: list[tuple[str, str, str, str]] = []
    for name in dict.fromkeys(count.field for count in report.shapes):
        counts = [count for count in report.shapes if count.field == name]
        for count in counts[:SHOWN]:
            sizes = ", ".join(str(size) if isinstance(size, int) else f"{size[0]}..{size[1]}" for size in count.shape)
            rows.append((name, f"[{sizes}]", count.dtype, f"{count.samples:,}"))
        if rest := counts[SHOWN:]:
            rows.append((name, f"{len(rest):,} more", "", f"{sum(count.samples for count in rest):,}"))
    print_table(["field", "shape", "dtype", "samples"], rows, numbers=1)
    print_lines("")
