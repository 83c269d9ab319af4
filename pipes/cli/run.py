"""`latentpipes run`"""

import math
import time
from argparse import Namespace
from contextlib import closing
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from ..execute.executor import cores
from ..loader import Loader
from ..progress import progress
from ..tensors.dtypes import name_of
from ..tensors.tree import leaves, tensors
from . import COULD_NOT_RUN, complain
from .source import Named, all_named
from .text import say, say_json, table

ENOUGH = 0.01  # a share of waiting that is not worth changing anything for
MARGIN = 1.25  # of workers over those that just keep up


@dataclass
class Outcome:
    name: str
    status: int = 0
    error: str | None = None
    batch: list[dict[str, Any]] = field(default_factory=list)
    steps: int = 0
    samples: int = 0
    failures: int = 0
    bytes: int = 0  # of the batches' tensors
    setup_seconds: float = 0.0
    seconds: float = 0.0
    samples_per_second: float = 0.0
    mb_per_second: float = 0.0
    profile: list[dict[str, Any]] = field(default_factory=list)
    bottleneck: str | None = None
    waiting_share: float | None = None  # with --step-time: of a trainer's time, after its first batch
    advice: str | None = None


def main(args: Namespace) -> int:
    outcomes: list[Outcome] = []
    for named in all_named(args):
        if not args.json:
            say(*[""] * bool(outcomes), f"== {named.name}")
        outcomes.append(_run(named, args))
        if not args.json:
            _show(outcomes[-1])
    if args.json:
        say_json({"runs": [asdict(outcome) for outcome in outcomes]})
    return max(outcome.status for outcome in outcomes)


def _run(named: Named, args: Namespace) -> Outcome:
    """A flow that fails does not stop the others."""
    outcome, start = Outcome(named.name), time.perf_counter()
    try:
        pipe, options = named.parts()
        options["profile"] = args.profile or bool(args.step_time) or options.get("profile", False)
        loader = Loader(pipe, **options)
        steps = args.max_batches or len(loader)
    except Exception as error:
        outcome.status, outcome.error, outcome.failures = COULD_NOT_RUN, complain(error), 1
        return outcome
    outcome.setup_seconds, start = time.perf_counter() - start, time.perf_counter()
    with closing(loader):
        try:
            _iterate(loader, min(steps, len(loader)), outcome, args.step_time)
        except Exception as error:
            outcome.status, outcome.error = 1, complain(error)
        outcome.seconds = time.perf_counter() - start
    stats = loader.stats
    outcome.steps, outcome.samples, outcome.failures = stats.steps, stats.samples, stats.errors or outcome.status
    outcome.samples_per_second = outcome.samples / outcome.seconds
    outcome.mb_per_second = outcome.bytes / 1e6 / outcome.seconds
    costs = sorted(stats.stages.items(), key=lambda item: -item[1].seconds)
    outcome.profile = [{"stage": stage, "seconds": cost.seconds, "bytes": cost.bytes} for stage, cost in costs]
    outcome.bottleneck = costs[0][0] if costs else None
    if outcome.waiting_share is not None:
        outcome.advice = _advice(outcome, args.step_time, loader.num_workers)
    return outcome


def _advice(outcome: Outcome, step_time: float, workers: int) -> str:
    if (outcome.waiting_share or 0) < ENOUGH:
        return "The loader keeps up."
    work = sum(cost["seconds"] for cost in outcome.profile) / outcome.steps
    needed = math.ceil(MARGIN * work / step_time)
    text = f"A batch takes {work:.3g} s to make, most of it in {outcome.bottleneck}."
    if needed <= workers:
        return f"{text} The workers are enough on average, but uneven: raise prefetch_factor."
    if needed <= cores():
        return f"{text} Set num_workers={needed}."
    return (
        f"{text} That needs {needed} workers, and there are {cores()} cores. They help if that stage waits for "
        "storage, as would cache_dir for a URL; if it computes, precompute its result."
    )


def _iterate(loader: Loader, steps: int, outcome: Outcome, step_time: float | None) -> None:
    with progress("Loading", steps) as advance:
        for step, batch in zip(range(steps), loader, strict=False):
            if not step:
                outcome.batch = [_describe(key, value) for key, value in leaves(batch)]
                start, waited = time.perf_counter(), loader.stats.wait_seconds
            elif step_time:
                outcome.waiting_share = (loader.stats.wait_seconds - waited) / (time.perf_counter() - start)
            distinct = {id(x): x for _, x in tensors(batch) if isinstance(x, torch.Tensor)}
            outcome.bytes += sum(tensor.nbytes for tensor in distinct.values())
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


def _show(outcome: Outcome) -> None:
    if outcome.batch:
        rows = [(x["key"] or "(the batch)", x["shape"], x["dtype"], x["device"] or "") for x in outcome.batch]
        table(["key", "shape", "dtype", "device"], rows)
        say("")
    say(
        f"steps {outcome.steps:,}, samples {outcome.samples:,}, failures {outcome.failures:,}",
        f"elapsed {outcome.seconds:.2f} s after {outcome.setup_seconds:.2f} s of set-up: "
        f"{outcome.samples_per_second:,.1f} samples/s, {outcome.mb_per_second:,.1f} MB/s",
    )
    if outcome.waiting_share is not None:
        say(f"A trainer would spend {outcome.waiting_share:.1%} of its time waiting. {outcome.advice}")
    if outcome.profile:
        total = sum(cost["seconds"] for cost in outcome.profile) or 1
        costs = [
            (x["stage"], f"{x['seconds']:.3f}", f"{x['seconds'] / total:.0%}", f"{x['bytes'] / 1e6:,.2f}")
            for x in outcome.profile
        ]
        say("")
        table(["stage", "seconds", "share", "MB read"], costs, numbers=3)
        say(f"The bottleneck is {outcome.bottleneck}, with {costs[0][2]} of the time summed over workers.")
