import json
import os
import signal
import socket
import subprocess
import sys
from dataclasses import asdict

import pytest

import latentpipes as lp
from latentpipes.cli import demo
from latentpipes.synth import synthesize
from tests.checking import faults


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "latentpipes", "check", "--help"]
    ran = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--write-stats" in ran.stdout and "argparse" in ran.stderr
    assert "torch" not in ran.stderr and "numpy" not in ran.stderr


def test_demo(cli):
    ran = cli("demo", "--json")
    assert (ran.status, ran.json["identical"], ran.json["killed_with"]) == (0, True, signal.SIGKILL)
    assert len({batch["got"] for batch in ran.json["batches"]}) == 10


def test_demo_fails_if_a_batch_differs(cli, monkeypatch):
    def with_other_noise(data_dir, work, workers, kill_after=None):
        for step, batch in enumerate(lp.load_recipe("mochi_latents", data_dir=data_dir, batch_size=2, seed=1)):
            demo.torch.save(batch, work / f"batch_{step:03}.pt")
        return -9

    monkeypatch.setattr(demo, "_train", with_other_noise)
    ran = cli("demo")
    assert ran.status == 1 and "DIFFER" in ran.out


def test_ranks_share_a_check_and_write_one_report(tmp_path):
    root = synthesize("mochi_latents", tmp_path / "data", 16)
    faults.mochi_latents(root)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = f"torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    words = ["check", "mochi_latents", f"data_dir={root}", "--report", tmp_path / "shared.jsonl", "--json"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    command = [sys.executable, "-m", *launch, "-m", "latentpipes", *words]
    ran = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=180)
    assert ran.returncode == 1, ran.stderr
    facts = json.loads(ran.stdout[ran.stdout.index("{") :])
    alone = lp.check("mochi_latents", data_dir=root, num_workers=0)
    alone.write(tmp_path / "alone.jsonl")
    assert (tmp_path / "shared.jsonl").read_text() == (tmp_path / "alone.jsonl").read_text()
    assert (facts["samples"], facts["shapes"]) == (alone.samples, [asdict(count) for count in alone.shapes])
    assert facts["stats"][0]["std"] == pytest.approx(alone.stats[0].std, rel=1e-12)
