"""Implements `latentpipes demo`."""

import hashlib
import subprocess
import sys
import tempfile
from argparse import Namespace
from itertools import zip_longest
from pathlib import Path

import torch

from ..errors import PipeError
from ..synth import synthesize
from ..tensors.scratch import bytes_of
from . import demo_trainer
from .text import print_json, print_lines, print_table

SAMPLES, KILL_AFTER = 20, 3  # an epoch has five steps


def main(args: Namespace) -> int:
    log = (lambda line: None) if args.json else print_lines
    with tempfile.TemporaryDirectory(prefix="latentpipes-demo-") as folder:
        work = Path(folder)
        data_dir = synthesize("mochi_latents", work / "data", SAMPLES)
        log(f"1. Wrote {SAMPLES} samples in Mochi's layout to a temporary folder.")
        loader = demo_trainer.make_loader(data_dir, workers=0)
        expected = [_digest(batch) for _ in range(demo_trainer.EPOCHS) for batch in loader]
        log(f"2. Ran {demo_trainer.EPOCHS} epochs of {len(loader)} steps without interruption, with no workers.")
        killed = _train(data_dir, work, workers=2, kill_after=KILL_AFTER)
        log(f"3. Ran them again in a child process with 2 workers, and sent it SIGKILL after step {KILL_AFTER - 1}.")
        _train(data_dir, work, workers=1)
        log("4. Resumed from its checkpoint in a new process with 1 worker.")
        got = [_digest(torch.load(path, weights_only=True)) for path in sorted(work.glob("batch_*"))]
    steps = [
        (*divmod(number, len(loader)), "killed" if number < KILL_AFTER else "resumed", wanted, seen)
        for number, (wanted, seen) in enumerate(zip_longest(expected, got, fillvalue="none"))
    ]
    if args.json:
        batches = [dict(zip(("epoch", "step", "process", "expected", "got"), step, strict=True)) for step in steps]
        print_json({"identical": got == expected, "killed_with": -killed, "batches": batches})
    else:
        rows = [(*step[:3], step[3][:12], step[4][:12], "yes" if step[3] == step[4] else "NO") for step in steps]
        print_lines("")
        print_table(["epoch", "step", "process", "uninterrupted", "interrupted", "equal"], rows)
        same = f"All {len(got)} batches are identical bit for bit, noise and caption dropout included."
        print_lines("", same if got == expected else "The batches DIFFER. That is a bug in latentpipes.")
    return 0 if got == expected else 1


def _train(data_dir: Path, work: Path, workers: int, kill_after: int | None = None) -> int:
    """Run the trainer in a child process, and return its exit status."""
    command = [sys.executable, "-m", demo_trainer.__name__, str(data_dir), str(work), str(workers)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as child:
        assert child.stdin is not None and child.stdout is not None
        try:
            for steps, _ in enumerate(filter("step\n".__eq__, child.stdout), 1):
                if steps == kill_after:
                    child.kill()
                    return child.wait()
                child.stdin.write("\n")
            if child.wait() or kill_after is not None:
                raise PipeError(f"the demo's trainer ended early, with status {child.returncode}.")
        finally:
            child.kill()
    return 0


def _digest(batch: dict[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(batch.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(bytes_of(tensor.contiguous()))
    return digest.hexdigest()
