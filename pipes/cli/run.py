"""Implements `latentpipes run`."""

import math
import time
from argparse import Namespace
from contextlib import closing
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from ..execute.executor import cores
from ..loader import Loader
from ..plan import compile
from ..plan.shares import SourceShare, source_shares
from ..progress import progress
from ..tensors.dtypes import name_of
from ..tensors.tree import leaves, tensors
from . import COULD_NOT_RUN, report_error
from .source import PipeSpec, all_specs
from .text import print_json, print_lines, print_table

NEGLIGIBLE_WAIT = 0.01  # a trainer that waits for less than this fraction of its time gets no advice
MARGIN = 1.25  # the recommended workers, relative to the number that just keeps up


@dataclass
class RunResult:
    name: str
    status: int = 0
    error: str | None = None
    batch: list[dict[str, Any]] = field(default_factory=list)
    sources: list[SourceShare] = field(default_factory=list)  # of a mix, over a whole epoch
    steps: int = 0
    samples: int = 0
    failures: int = 0
    bytes: int = 0  # the total size of the batches' tensors
    setup_seconds: float = 0.0
    seconds: float = 0.0
    samples_per_second: float = 0.0
    mb_per_second: float = 0.0
    profile: list[dict[str, Any]] = field(default_factory=list)
    bottleneck: str | None = None
    waiting_share: float | None = None  # with --step-time: the fraction of time spent waiting, after the first batch
    advice: str | None = None


def main(args: Namespace) -> int:
    results: list[RunResult] = []
    for spec in all_specs(args):
        if not args.json:
            if results:
                print_lines("")
            print_lines(f"== {spec.name}")
        results.append(_run(spec, args))
        if not args.json:
            _show(results[-1])
    if args.json:
        print_json({"runs": [asdict(result) for result in results]})
    return max(result.status for result in results)


def _run(spec: PipeSpec, args: Namespace) -> RunResult:
    """Run one pipe. Errors are recorded in the result, so that a failing flow does not stop the others."""
    result, start = RunResult(spec.name), time.perf_counter()
    try:
        pipe, options = spec.parts()
        options["profile"] = args.profile or bool(args.step_time) or options.get("profile", False)
        loader = Loader(pipe, **options)
        steps = args.max_batches or len(loader)
    except Exception as error:
        result.status, result.error, result.failures = COULD_NOT_RUN, report_error(error), 1
        return result
    result.setup_seconds, start = time.perf_counter() - start, time.perf_counter()
    with closing(loader):
        try:
            _iterate(loader, min(steps, len(loader)), result, args.step_time)
        except Exception as error:
            result.status, result.error = 1, report_error(error)
        result.seconds = time.perf_counter() - start
    if (plan := compile(pipe)).chain.inner:
        result.sources = source_shares(plan)
    stats = loader.stats
    result.steps, result.samples, result.failures = stats.steps, stats.samples, stats.errors or result.status
    result.samples_per_second = result.samples / result.seconds
    result.mb_per_second = result.bytes / 1e6 / result.seconds
    costs = sorted(stats.stages.items(), key=lambda item: -item[1].seconds)
    result.profile = [{"stage": stage, "seconds": cost.seconds, "bytes": cost.bytes} for stage, cost in costs]
    result.bottleneck = costs[0][0] if costs else None
    if result.waiting_share is not None:
        result.advice = _advice(result, args.step_time, loader.num_workers)
    return result


def _advice(result: RunResult, step_time: float, workers: int) -> str:
    if (result.waiting_share or 0) < NEGLIGIBLE_WAIT:
        return "The loader keeps up."
    work = sum(cost["seconds"] for cost in result.profile) / result.steps
    needed = math.ceil(MARGIN * work / step_time)
    text = f"A batch takes {work:.3g} s to make, most of it in {result.bottleneck}."
    if needed <= workers:
        return f"{text} The workers are enough on average, but uneven: raise prefetch_factor."
    if needed <= cores():
        return f"{text} Set num_workers={needed}."
    return (
        f"{text} That needs {needed} workers, and there are {cores()} cores. They help if that stage waits for "
        "storage, as would cache_dir for a URL; if it computes, precompute its result."
    )


def _iterate(loader: Loader, steps: int, result: RunResult, step_time: float | None) -> None:
    with progress("Loading", steps) as advance:
        for step, batch in zip(range(steps), loader, strict=False):
            if not step:
                result.batch = [_describe(key, value) for key, value in leaves(batch)]
                start, waited = time.perf_counter(), loader.stats.wait_seconds
            elif step_time:
                result.waiting_share = (loader.stats.wait_seconds - waited) / (time.perf_counter() - start)
            distinct = {id(x): x for _, x in tensors(batch) if isinstance(x, torch.Tensor)}
            result.bytes += sum(tensor.nbytes for tensor in distinct.values())
            advance(1)
            if step_time and step + 1 < steps:
                time.sleep(step_time)


def _describe(key: str, value: Any) -> dict[str, Any]:
    if isinstance(value, torch.Tensor):
        return {"key": key, "shape": list(value.shape), "dtype": name_of(value.dtype), "device": str(value.device)}
    if isinstance(value, list):
        kinds = " or ".join(sorted({type(item).__name__ for item in value})) or "nothing"
        return {"key": key, "shape": [len(value)], "dtype": f"list of {kinds}", "device": None}
    return {"key": key, "shape": [], "dtype": type(value).__name__, "device": None}


def _show(result: RunResult) -> None:
    if result.batch:
        rows = [(x["key"] or "(the batch)", x["shape"], x["dtype"], x["device"] or "") for x in result.batch]
        print_table(["key", "shape", "dtype", "device"], rows)
        print_lines("")
    if result.sources:
        shares = [(x.source, f"{x.samples:,}", f"{x.sample_share:.1%}", f"{x.step_share:.1%}") for x in result.sources]
        print_table(["source", "samples an epoch", "of samples", "of steps"], shares, numbers=3)
        print_lines("")
    print_lines(
        f"steps {result.steps:,}, samples {result.samples:,}, failures {result.failures:,}",
        f"elapsed {result.seconds:.2f} s after {result.setup_seconds:.2f} s of set-up: "
        f"{result.samples_per_second:,.1f} samples/s, {result.mb_per_second:,.1f} MB/s",
    )
    if result.waiting_share is not None:
        print_lines(f"A trainer would spend {result.waiting_share:.1%} of its time waiting. {result.advice}")
    if result.profile:
        total = sum(cost["seconds"] for cost in result.profile) or 1
        costs = [
            (x["stage"], f"{x['seconds']:.3f}", f"{x['seconds'] / total:.0%}", f"{x['bytes'] / 1e6:,.2f}")
            for x in result.profile
        ]
        print_lines("")
        print_table(["stage", "seconds", "share", "MB read"], costs, numbers=3)
        print_lines(f"The bottleneck is {result.bottleneck}, with {costs[0][2]} of the time summed over workers.")
