"""Under torchrun: a packed run is killed, changes its data, weights and ranks, is killed again, and finishes."""

import json
import os
import signal
import sys
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.run
from safetensors.torch import save_file

import latentpipes as lp
from tests.distributed.processes import free_port

SHAPES = {"images": [(2, 4, 4), (2, 4, 8)], "clips": [(2, 3, 4, 4), (2, 5, 4, 4)]}


def write(folder, kind, numbers):
    (folder / kind).mkdir(exist_ok=True)
    for number in numbers:
        tensors = {"z": torch.full(SHAPES[kind][number % 2], number / 100), "id": torch.tensor(number)}
        save_file(tensors, folder / kind / f"{number}.safetensors")


def train(repeats, kill_at):
    """The checkpoint holds all that its model was trained on. The kill comes a step after one."""
    dist.init_process_group("gloo")
    sources = [lp.list_files(kind).probe("path", "z").load_safetensors("path") for kind in SHAPES]
    pipe = lp.mix(sources, repeat=repeats).select("z", "id", "__padding__").shuffle()
    loader = lp.Loader(pipe.pack(32, "shape", fields={"z": (1, 2, 2)}), ledger="ledger", on_change="continue")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    optimizer, state = torch.optim.SGD(model.parameters(), 0.1), {"model": model, "data": loader, "seen": "[]"}
    loaded = dict(state)  # torch 2.4 replaces each object in it by its state
    if Path("checkpoint").exists():
        dcp.load(loaded, checkpoint_id="checkpoint")
    seen = json.loads(loaded["seen"])
    for batch in loader:
        optimizer.zero_grad()
        (model(batch["z"]) - batch["z"]).square().mean().backward()
        optimizer.step()
        dist.all_gather_object(shares := [None] * dist.get_world_size(), batch["id"][~batch["__padding__"]].tolist())
        seen += [number for share in shares for number in share]
        if loader.global_step == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        if loader.global_step % 2 == 0 or loader.epoch:
            dcp.save(state | {"seen": json.dumps(seen)}, checkpoint_id="checkpoint")
            if not dist.get_rank():
                Path("seen.json").write_text(json.dumps(seen))
    dist.destroy_process_group()


def torchrun(ranks, arguments):
    """It forks the ranks, which saves each of them the imports."""
    options = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    torch.distributed.run.main([*options, "--start-method=fork", "--run-path", __file__, json.dumps(arguments)])


def test_each_sample_is_seen_as_often_as_promised(launch, tmp_path):
    def run(ranks, repeats, kill_at=None):
        process = launch.start(torchrun, ranks=ranks, arguments=[repeats, kill_at])
        assert bool(process.wait()) == ("SIGKILL" in process.output) == bool(kill_at), process.output
        return Counter(json.loads((tmp_path / "seen.json").read_text())), process.output

    write(tmp_path, "images", range(30))
    write(tmp_path, "clips", range(100, 130))
    first, _ = run(2, [1, 1], kill_at=5)
    lost = [*list(first)[:3], *[number for number in range(100, 130) if number not in first][:3]]
    for number in lost:
        (tmp_path / ("images" if number < 100 else "clips") / f"{number}.safetensors").unlink()
    write(tmp_path, "clips", range(130, 140))
    second, said = run(3, [2, 1], kill_at=9)
    assert "10 samples added and 6 removed" in said
    last, said = run(1, [2, 1])
    assert "has changed" not in said and first < second < last
    promised = dict.fromkeys(range(30), 2) | dict.fromkeys(range(100, 140), 1) | {n: first[n] for n in lost}
    assert last == Counter(promised)


if __name__ == "__main__":
    train(*json.loads(sys.argv[1]))
