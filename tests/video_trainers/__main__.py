"""python -m tests.video_trainers {ltx,automodel,fastvideo} [LOCATION]: test an integration in the real trainer.

Run it in the trainer's environment. LOCATION is the trainer's checkout, if it is not installed. For each
scenario, a tiny model trains on two CPU ranks: once without a break, and once killed and resumed.
"""

import argparse
import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

from tests.helpers import assert_same

from .settings import ACCUMULATE, RANKS, SAMPLES, STEPS

ENVIRONMENT = {
    "ACCELERATE_USE_CPU": "true",
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "OMP_NUM_THREADS": "1",
    "WANDB_MODE": "disabled",
}


def train_one_rank(trainer, scenario, folder, output, log, kill_after):
    count = 0

    def record(batch):
        """Log a batch that the training step is about to read."""
        nonlocal count
        if count == kill_after:
            torch.distributed.barrier()  # so that every rank has logged as many
            os.killpg(0, signal.SIGKILL)
        count += 1
        with open(log, "ab") as file:
            pickle.dump(batch, file)

    trainer.train(trainer.SCENARIOS[scenario], folder, output, record)


def run(name, scenario, folder, output, label, kill_after=-1, error=None):
    """Return the batches that each rank trained on, or check that each raises `error`."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    logs, ranks = [folder / f"{label}{rank}" for rank in range(RANKS)], []
    world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(RANKS)}
    try:
        for rank, log in enumerate(logs):
            command = [sys.executable, "-m", __package__, name, "--rank", scenario, folder, output, log, kill_after]
            environment = os.environ | world | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            with log.with_suffix(".txt").open("w") as text:
                options = {"env": environment, "stdout": text, "stderr": text, "start_new_session": True}
                ranks.append(subprocess.Popen(list(map(str, command)), **options))
        for process, log in zip(ranks, logs, strict=True):
            code, text = process.wait(600), log.with_suffix(".txt").read_text()
            assert code == (1 if error else -signal.SIGKILL if kill_after >= 0 else 0), text[-6000:]
            assert (error or "") in text, text[-6000:]
    finally:
        for process in ranks:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return [list(logged(log)) for log in logs if log.exists()]


def logged(log):
    with log.open("rb") as file:
        while file.peek(1):
            yield pickle.load(file)


def check_samples(trainer, scenario, folder, ranks):
    """Compare each sample with what the trainer's own loader gives, and check that the first epoch has them all."""
    expected = {trainer.identify(batch, 0): batch for batch in trainer.own_batches(scenario, folder)}
    seen = set()
    for number, batches in enumerate(zip(*ranks, strict=True)):
        for batch in batches:
            for row in range(trainer.size(batch)):
                seen.add(key := trainer.identify(batch, row))
                compare(batch, expected[key], row)
        if number + 1 == scenario.epoch_steps * ACCUMULATE:
            assert seen == expected.keys(), f"the first epoch has {len(seen)} of {len(expected)} samples"
    first = [trainer.identify(batches[0], 0) for batches in ranks]
    assert len(set(first)) == (1 if scenario.ranks_share_batches else RANKS), "the ranks' batches are split wrongly"


def compare(batch, own, row, where="batch"):
    """Check that one row of `batch` has everything in `own`, a batch of one sample."""
    if isinstance(own, dict):
        assert own.keys() <= batch.keys(), f"{where} lacks {own.keys() - batch.keys()}"
        for key in own:
            compare(batch[key], own[key], row, f"{where}[{key!r}]")
    else:
        assert_same(batch if isinstance(own, str) else batch[row : row + 1], own, where)


def check(name, trainer, label, folder):
    scenario = trainer.SCENARIOS[label]
    trainer.prepare(scenario, folder)
    whole = run(name, label, folder, folder / "whole", "whole")
    assert [len(batches) for batches in whole] == [STEPS * ACCUMULATE] * RANKS
    check_samples(trainer, scenario, folder, whole)
    saved = scenario.save_every * ACCUMULATE
    killed = run(name, label, folder, folder / "broken", "killed", saved + ACCUMULATE + 1)
    assert_same(killed, [batches[: saved + ACCUMULATE + 1] for batches in whole])
    if scenario.from_yaml:  # the state was really saved, so a change of the data is noticed
        config = (folder / "data.yaml").read_text()
        (folder / "data.yaml").write_text(f"{config}limit: {SAMPLES - 1}\n")
        assert not run(name, label, folder, folder / "broken", "changed", error="StateMismatch")
        (folder / "data.yaml").write_text(config)
    if scenario.lost_file is not None:
        (folder / "broken" / scenario.lost_file).unlink()
    assert_same(run(name, label, folder, folder / "broken", "resumed"), [batches[saved:] for batches in whole])
    epoch, step = divmod(scenario.save_every, scenario.epoch_steps)
    print(f"{name}, {label}: resumed with the same batches from epoch {epoch}, step {step}", flush=True)


def main():
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("trainer", choices=["ltx", "automodel", "fastvideo"])
    parser.add_argument("location", nargs="?", type=Path)
    parser.add_argument("--only", help="the name of one scenario")
    parser.add_argument("--rank", nargs=5, help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ.update(ENVIRONMENT)
    if options.location is not None:
        sys.path[:0] = found = [str(x.resolve()) for x in (options.location, *options.location.glob("packages/*/src"))]
        os.environ["PYTHONPATH"] = os.pathsep.join([*found, os.environ.get("PYTHONPATH", ".")])
    trainer = importlib.import_module(f".{options.trainer}", __package__)
    if options.rank:
        scenario, *paths, kill_after = options.rank
        train_one_rank(trainer, scenario, *map(Path, paths), int(kill_after))
        return
    for label in [options.only] if options.only else trainer.SCENARIOS:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["LATENTPIPES_CACHE_DIR"] = f"{folder}/cache"
            check(options.trainer, trainer, label, Path(folder))


if __name__ == "__main__":
    main()
