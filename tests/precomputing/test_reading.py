"""The recipe, launchers' variables, URLs and the command."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import latentpipes as lp
from latentpipes.cli import main
from latentpipes.storage.local import LocalFile
from tests.distributed.processes import ROOT, free_port
from tests.helpers import assert_same
from tests.precomputing.tools import (
    Counting,
    assert_holds,
    captions,
    clips,
    double,
    doubled,
    embed,
    read,
    run,
    stored,
    write_clip,
)
from tests.servers import s3_server


@pytest.fixture
def both(data, tmp_path):
    run(clips(data), double, tmp_path / "video", shard_size=3000)
    run(captions(data), embed, tmp_path / "text", shard_size=3000)
    return [tmp_path / "video", tmp_path / "text"]


def test_start_opens_no_shard_and_batches_are_bucketed_and_padded(both, monkeypatch):
    opened, init = [], LocalFile.__init__
    monkeypatch.setattr(
        LocalFile, "__init__", lambda self, path, status: opened.append(path) or init(self, path, status)
    )
    pipe = lp.recipes.precomputed(both).select("*", "__key__").batch(by="mean_shape", sizes={(2, 2): 5, (2, 3): 4})
    loader = lp.Loader(pipe)
    assert pipe.buckets == {(2, 2): 5, (2, 3): 5} and {Path(path).suffix for path in opened} == {".parquet"}
    batches = sorted(loader, key=lambda batch: batch["__key__"])
    assert [batch["mean"][:, 0, 0].tolist() for batch in batches] == [[0, 4, 8, 12, 16], [2, 6, 10, 14], [18]]
    assert set(batches[0]) == {"mean", "text", "text_mask", "__key__"}
    assert batches[0]["text_mask"].sum(1).tolist() == [1, 3, 1, 3, 1]
    assert batches[0]["text"][:2, :, 0].tolist() == [[4, 0, 0], [14, 14, 14]]
    assert len(lp.Loader(lp.recipes.precomputed(both).batch(10))) == 2
    assert len(lp.Loader(lp.recipes.precomputed(both, pad=[]).batch(10))) == 4
    (only,) = lp.recipes.precomputed(both, keys="text").filter({"caption": "003.txt"})
    assert_same(only, {"text": torch.full((4, 3), 19.0)})


def test_columns_that_are_added_later_reach_the_sample(both):
    pipe = lp.recipes.precomputed(both, keys="mean").derive("tokens", field="mean_shape", fn=math.prod)
    assert_same(pipe[1], {"mean": torch.full((2, 3), 2.0), "tokens": 6})


def test_every_dtype_and_shape_comes_back_bit_for_bit(out):
    kinds = torch.bool, torch.uint8, torch.float8_e4m3fn, torch.bfloat16, torch.int32, torch.float64

    def result(number):
        values = torch.arange(6.0).view(2, 3) + number
        found = {str(dtype): values.to(dtype).T for dtype in kinds}
        return found | {"scalar": values.sum(), "empty": values[:, : number % 2], "a/b.c": values.expand(number, 2, 3)}

    def encode(batch):
        results = [result(number) for number in batch["n"].tolist()]
        return {name: [own[name] for own in results] for name in results[0]} | {"numpy": np.array(batch["n"].tolist())}

    run(lp.from_table({"n": list(range(5))}, key="n").batch(2), encode, out)
    assert_holds(out, {str(n): result(n) | {"numpy": torch.tensor(n)} for n in range(5)})


def test_an_unfinished_run_is_said_at_start_and_gives_no_old_results(data, out):
    for path in data.iterdir():
        os.utime(path, (0, 0))  # so that the ranks' shares are always the same
    run(clips(data), double, out)
    done = run(clips(data), lambda batch: {"mean": -batch["clip"] - 1}, out, version="2", rank=0, world_size=2).computed
    with pytest.raises(lp.SampleError, match=f"{10 - done} of 10 samples have no result in .*out, whose precompute is"):
        lp.load_recipe("precomputed", data_dir=out)
    with pytest.warns(lp.PipeWarning, match=f"Dropped {10 - done} of 10 samples that have no result"):
        loader = lp.load_recipe("precomputed", data_dir=out, missing="drop")
    assert [batch["mean"].max() < 0 for batch in loader] == [True] * done and loader.stats.missing == 10 - done


def test_outputs_that_disagree_are_said_at_start(data, both):
    write_clip(data, 10)
    run(clips(data), double, both[0])
    for folders in (both, both[::-1]):
        with pytest.raises(lp.SampleError, match=r"010\.npy has no entry in .*text, which was made from other samples"):
            read(folders)
        with pytest.warns(lp.PipeWarning, match="Dropped 1 of 11"):
            assert len(read(folders, missing="drop")) == 10


def test_mistakes_are_named(both, tmp_path):
    for root, options, message in [
        (both, {"keys": "maen"}, "no result 'maen'. Did you mean 'mean'"),
        (both, {"pad": "txet"}, "no result 'txet'"),
        (both, {"columns": "captoin"}, "no column 'captoin'"),
        (both[:1] * 2, {}, "several folders have the result mean"),
        (tmp_path, {}, "Give these as a list: .*text, .*video"),
    ]:
        with pytest.raises(lp.RecipeError, match=message):
            read(root, **options)


def test_a_lost_shard_is_made_again_and_a_damaged_index_is_named(data, both):
    first, second, *_ = sorted(both[0].glob("shards/*.safetensors"))
    first.unlink()
    assert run(clips(data), double, both[0]).todo == {"unfinished": 3}
    assert_same(read(both[0]), doubled(data))
    second.with_suffix(".parquet").write_bytes(b"PAR1 and no more")
    with pytest.raises(lp.SampleError, match=rf"{second.stem}\.parquet: it is damaged.*delete it"):
        read(both[0])


@pytest.mark.parametrize("tasks", [1, 2])
def test_a_slurm_array_shares_the_work(tasks, data, out, monkeypatch):
    encoder, ranks = Counting(double), []
    for name, value in {"COUNT": 3, "MIN": 1, "MAX": 5, "STEP": 2}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
    for job, task in np.ndindex(3, tasks):
        for name, value in {"ARRAY_TASK_ID": 1 + 2 * job, "PROCID": task, "STEP_NUM_TASKS": tasks}.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))
        report = run(clips(data), encoder, out)
        ranks.append((report.rank, report.world_size))
    assert ranks == [(rank, 3 * tasks) for rank in range(3 * tasks)] and sorted(encoder.seen) == list(range(10))
    monkeypatch.setenv("SLURM_ARRAY_TASK_MAX", "9")
    with pytest.raises(lp.RecipeError, match=r"Slurm array.*world_size"):
        run(clips(data), double, out)
    assert run(clips(data), double, out, world_size=1).world_size == 1


@pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")
@pytest.mark.parametrize("kind", ["s3", "memory"])
def test_the_output_may_be_a_url(kind, data, tmp_path):
    with s3_server() as server:
        url, options = server.upload(data) if kind == "s3" else (f"memory://{tmp_path.name}/data", None)
        with lp.Storage(options):
            for rank in range(2):
                run(clips(data), double, f"{url}-out", rank=rank, world_size=2, shard_size=3000)
        assert_same(read(f"{url}-out", storage_options=options), doubled(data))
        write_clip(data, 3, value=77)
        write_clip(data, 4, value=3e38)
        report = run(clips(data), double, f"{url}-out", prune=True, storage_options=options)
        assert (report.todo, report.computed, report.pruned) == ({"changed": 2}, 1, 2)
        expected = {key: x for key, x in doubled(data).items() if key != "004.npy"}
        assert_same(read(f"{url}-out", storage_options=options), expected)
        with lp.Storage(options):
            assert len(clips(data).exclude(f"{url}-out/bad.jsonl")) == 9
            if kind == "s3":
                with pytest.raises(lp.RecipeError, match="holds other"):
                    run(clips(data), double, url)
                assert run(clips(url), double, f"{url}-far").computed == 10
        if kind == "s3":
            server.put(f"{url}/000.npy", (data / "002.npy").read_bytes())
            with lp.Storage(options):
                assert run(clips(url), double, f"{url}-far").todo == {"changed": 1}


@pytest.fixture
def config(data, out, tmp_path):
    (path := tmp_path / "video.yaml").write_text(f"""
        stages:
          - list_files: {{root: {data}, pattern: "*.npy", to: clip}}
          - probe: clip
          - load_numpy: clip
          - select: clip
          - batch: {{by: shape}}
        batch_size: 3
        num_workers: 0
        precompute: {{encoder: "tests.precomputing.tools:double", output: {out}, version: 1, shard_size: 4kB}}
    """)
    return str(path)


def test_the_command(config, data, out, capsys):
    def said(*words):
        assert main(["precompute", config, *words]) == 0
        return capsys.readouterr().out

    assert "10 results to compute (10 new).\nThis run would compute 10." in said("--dry-run") and not out.exists()
    assert "This run computed 10." in said()
    assert "10 stored, nothing to compute" in said()
    report = json.loads(said("precompute.version=two", "--rank=1", "--world-size=2", "--dry-run", "--json"))
    assert (report["todo"], report["superseded"], report["rank"]) == ({"other version": 10}, 10, 1)
    assert "Pruned 10 superseded results." in said("precompute.version=two", "--prune")
    assert "Pruned 10" in said("--prune-only") and not stored(out)
    assert "computed 10" in said("--accept-changes", "--accept-removals")
    assert_holds(out, doubled(data))
    assert main(["check", config, "--num-workers=0"]) == 0
    for words, message in [
        ([config, "precompute.shard_sise=1"], "Did you mean 'shard_size'"),
        (["precomputed", f"data_dir={out}"], "needs a section"),
    ]:
        assert main(["precompute", *words]) == 2 and message in capsys.readouterr().err


def test_torchrun(config, data, out):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*launcher, f"--master-port={free_port()}", "-m", "latentpipes", "precompute", config]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=300)
    assert done.returncode == 0 and " of 2 computed" in done.stdout, done.stderr
    assert len(stored(out)) == 10
    assert_holds(out, doubled(data))
