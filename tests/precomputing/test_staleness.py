"""A result is never served after its encoder, a function or a file has changed, or after damage."""

import functools
import os
import shutil
import subprocess
import sys
import time
from argparse import Namespace
from dataclasses import make_dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from omegaconf import OmegaConf
from PIL import Image

import latentpipes as lp
from tests.precomputing.tools import assert_holds, clips, double, doubled, files_in, read, strict, write_clip
from tests.recipes.tools import write_mds

pytestmark = pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")

ONES = lp.from_table({"id": range(3), "x": [1.0, 2.0, 3.0]}, key="id").select("x")


def same(batch):
    return {"z": batch["x"]}


def defined(source, **names):
    exec(source, space := {"__name__": "script", "torch": torch, **names})
    return space["f"]


class Scale:
    def __init__(self, by):
        self._by = by

    def __call__(self, x):
        return x * self._by

    def method(self, x):
        return x * self._by


def linear(weight):
    layer = torch.nn.Linear(1, 1, bias=False)
    layer.weight.data.fill_(weight)
    return lambda x: layer(torch.tensor([x])).item()


Record = make_dataclass("Record", ["by"])

FUNCTIONS = {
    "code": (lambda n: defined(f"def f(x): return x {'+-'[n - 2]} 1"), "its code"),
    "literal": (lambda n: defined(f"def f(x): return x * {n}.5"), "its constants"),
    "global": (lambda n: defined("def f(x): return x * SCALE", SCALE=n), "SCALE"),
    "helper": (lambda n: defined(f"def g(x): return x * {n}\ndef f(x): return g(x)"), r"\.g"),
    "default": (lambda n: defined(f"def f(x, by={n}): return x * by"), "defaults"),
    "decorated": (lambda n: defined(f"@torch.no_grad()\ndef f(x): return x * {n}"), "its code"),
    "cached": (lambda n: functools.cache(defined(f"def f(x): return x * {n}")), "its code"),
    "keyword": (lambda n: defined(f"def f(x): return torch.tensor(x).clamp({'min' if n == 2 else 'max'}=2)"), "code"),
    "large tensor": (lambda n: defined("def f(x): return x * T[0, 0]", T=torch.full((99, 99), n).bfloat16().T), r"\.T"),
    "closure": (lambda n: lambda x: x * n, r"\.n"),
    "option": (lambda n: defined("def f(x): return x * args.by", args=Namespace(by=n)), r"args\.by"),
    "large dict": (lambda n: defined("def f(x): return T[x]", T=dict.fromkeys(range(999), 1) | {3: n}), r"\.T"),
    "records": (lambda n: defined("def f(x): return x * T[0].by", T=[Record(n)] * 999), r"\.T"),
    "data frame": (lambda n: defined("def f(x): return x * T.by[0]", T=pd.DataFrame({"by": [n]})), r"\.T"),
    "index": (lambda n: defined("def f(x): return x * T.loc[2]", T=pd.Series([1, 2], [n, 5 - n])), r"\.T"),
    "config": (lambda n: defined("def f(x): return x * C.a.by[0]", C=OmegaConf.create({"a": {"by": [n]}})), r"a\.by"),
    "attribute": (Scale, "_by"),
    "method": (lambda n: Scale(n).method, "_by"),
    "weights": (linear, r"layer\.weight"),
    "library object": (lambda n: defined("def f(x): return m(torch.tensor(-x))", m=torch.nn.LeakyReLU(n)), "slope"),
}


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_a_changed_function_stops_the_run_and_is_named(kind, out):
    make, name = FUNCTIONS[kind]
    assert [strict(ONES.map(make(2), "x"), same, out).computed for _ in range(2)] == [3, 0]
    changed, before = ONES.map(make(3), "x"), files_in(out)
    with pytest.raises(lp.RecipeError, match=rf"map\(.*{name}.*`version`.*accept_changes"):
        strict(changed, same, out)
    assert strict(changed, same, out, dry_run=True).changes and files_in(out) == before
    assert strict(changed, same, out, accept_changes=True).computed == strict(changed, same, out).computed == 0
    assert strict(changed, same, out, version="2").computed == 3


def test_what_changes_no_result_does_not_stop_a_run(out):
    calls = []
    for number, (words, local) in enumerate([("'Copy x.'", "y"), ("'Return x.'  # as it is\n", "z")]):
        source = f"def f(x):\n  {words}\n  {local} = x\n  calls.append((rank, where, args.by))\n  return {local}"
        names = {"calls": calls, "rank": number, "where": f"cuda:{number}", "args": Namespace(by=1, output=number)}
        unused = defined(f"def f(x): return x + {number}")
        pipe = lp.from_table({"x": [1.0], "y": [1.0]}).map(defined(source, **names), "x").map(unused, "y").select("x")
        assert strict(pipe, same, out).computed == 1 - number


def test_the_clock_and_the_order_of_a_diffusers_config_are_no_change(out):
    for number, names in enumerate([["a", "b"], ["b", "a"]]):  # diffusers makes that list from a set
        config = {"scaling_factor": 2, "_use_default_values": names}
        source = "def f(x): return x * config['scaling_factor'] if started and pid else 0"
        function = defined(source, config=config, started=time.time() - number, pid=number + 1)
        assert strict(ONES.map(function, "x"), same, out).computed == (0 if number else 3)


@pytest.mark.parametrize("size", [1, 2])
def test_a_file_that_a_function_reads_once_counts_for_the_later_samples(size, tmp_path, out):
    for scale in (2, 30):
        (tmp_path / "scale").write_text(str(scale))
        once = functools.cache(lambda: int((tmp_path / "scale").read_text()))
        strict(ONES.map(defined("def f(x): return x * once()", once=once), "x").batch(size), same, out)
        assert [int(x["z"]) for x in read(out).values()] == [scale, 2 * scale, 3 * scale]


class Model(torch.nn.Module):
    def __init__(self, path, shift=0):
        super().__init__()
        self.weight, self.shift = torch.nn.Parameter(torch.load(path, weights_only=True)), shift

    def forward(self, batch):
        return {"z": batch["x"] * self.weight + self.shift}


def test_a_class_is_known_by_its_arguments_and_by_its_weights_once_it_is_built(out, tmp_path):
    torch.save(torch.tensor(2.0), path := tmp_path / "weights.pt")
    strict(ONES.take(2), Model, out, encoder_args={"path": path, "shift": 1})
    assert [float(x["z"]) for x in read(out).values()] == [3, 5]
    with pytest.raises(lp.RecipeError, match=r"encoder_args\['shift'\]"):
        strict(ONES, Model, out, encoder_args={"path": path, "shift": 2})
    torch.save(torch.tensor(3.0), path)
    with pytest.raises(lp.RecipeError, match=r"encoder\.weight"):
        strict(ONES, Model, out, encoder_args={"path": path, "shift": 1})
    with pytest.raises(lp.RecipeError, match="no argument 'shfit'"):
        strict(ONES, Model, out, version="2", encoder_args={"path": path, "shfit": 1})


def test_an_encoder_that_stored_nothing_can_be_corrected(out):
    with pytest.raises(KeyError):
        strict(ONES, lambda batch: {"z": batch["y"]}, out)
    assert strict(ONES, lambda batch, by: {"z": batch["x"] * by}, out, encoder_args={"by": 2}).computed == 3


def test_a_signature_is_the_same_in_every_process(tmp_path):
    (tmp_path / "script.py").write_text("""
import torch, latentpipes as lp
WORDS, model = {"a", "b", "c", "d"}, torch.nn.Sequential(torch.nn.Identity(), torch.nn.Tanh())
def encode(batch):
    return {"z": model(batch["x"]) * len([x for x in WORDS if x in {"a", "e", "f"}])}
print(lp.precompute(lp.from_table({"x": [1.0]}), encode, "out", version="1", num_workers=0).computed)
""")
    for seed, computed in (("1", "1"), ("2", "0")):
        options = {"cwd": tmp_path, "env": os.environ | {"PYTHONHASHSEED": seed}, "text": True, "timeout": 300}
        assert subprocess.check_output([sys.executable, "script.py"], **options).strip() == computed


class Plain(torch.utils.data.Dataset):
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        item = self.items[index]
        return {"x": float(Path(item).read_text()) if isinstance(item, str) else item}


def test_a_changed_dataset_is_noticed(out):
    strict(lp.from_dataset(Plain([1, 2])), same, out)
    for items in ([0, 1, 2], [1, 5]):
        with pytest.raises(lp.RecipeError, match=r"get_item.*items"):
            strict(lp.from_dataset(Plain(items)), same, out)
    assert strict(lp.from_dataset(Plain([1, 2, 3])), same, out, accept_changes=True).computed == 1


def test_two_datasets_of_one_class_do_not_share_results(out):
    pipe = lp.mix([lp.from_dataset(Plain([1, 2])), lp.from_dataset(Plain([3, 4]))])
    assert [strict(pipe, same, out).computed for _ in range(2)] == [4, 0]
    assert [int(x["z"]) for x in read(out).values()] == [1, 2, 3, 4]


@pytest.mark.parametrize(("kind", "workers"), [("parquet", 0), ("parquet", 1), ("dataset", 0), ("function", 0)])
def test_a_further_file_is_recorded_with_the_one_sample_that_opened_it(kind, workers, tmp_path, out):
    (root := tmp_path / "data").mkdir()

    def write(number, value):
        Image.new("RGB", (1, 1), (value,) * 3).save(root / f"{number}.png")
        (root / f"{number}.txt").write_text(str(value))
        for ending in ("png", "txt"):
            os.utime(root / f"{number}.{ending}", (value, value))

    def encode(batch):
        return {"z": batch["x"].reshape(len(batch["x"]), -1)[:, 0]}

    def update(**options):
        pipe = {
            "parquet": lambda: lp.parquet_rows(root).load_columns(columns={"x": "image"}),
            "dataset": lambda: lp.from_dataset(Plain([str(root / f"{n}.txt") for n in range(5)])),
            "function": lambda: lp.from_table({"x": range(5)}).map(lambda n: int((root / f"{n}.txt").read_text()), "x"),
        }[kind]()
        return strict(pipe.select("x").batch(3), encode, out, num_workers=workers, **options)

    image = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    pq.write_table(pa.table({"image": pa.array([{"path": f"{n}.png"} for n in range(5)], image)}), root / "a.parquet")
    for number in range(5):
        write(number, number)
    assert [update().computed for _ in range(2)] == [5, 0]
    write(1, 50), write(4, 60)
    assert update(prune="only").todo == {"changed": 2}
    with pytest.raises(lp.SampleError, match="2 of 5 samples have no result"):
        read(out)
    assert update(prune=True).pruned == 2 and update().todo == {}
    assert [int(x["z"]) for x in read(out).values()] == [0, 50, 2, 3, 60]
    if kind == "parquet":
        root = Path(shutil.move(root, tmp_path / "moved"))
        assert update().todo == {}
    for ending in ("png", "txt"):
        (root / f"0.{ending}").unlink()
    assert update(dry_run=True).todo == {"changed": 1}


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_shard_of_the_fingerprint_is_no_further_file(compression, tmp_path, out):
    strict(
        lp.mds_rows(write_mds(tmp_path / "data", 3, compression=compression)).load_mds().select(x="latents"), same, out
    )
    assert "__files__" not in pq.read_schema(next(out.glob("shards/*.parquet"))).names


def test_an_input_that_is_edited_during_a_run_and_then_restored_is_encoded_again(data, out, tmp_path):
    def encode(batch):
        if not out.joinpath("bad.jsonl").exists():
            write_clip(data, 8, value=99)
        return double(batch)

    pipe = lp.list_files(data, "*.npy", to="clip").load_numpy("clip").select("clip")
    shutil.copy2(data / "008.npy", tmp_path / "backup")
    strict(pipe, encode, out)
    shutil.copy2(tmp_path / "backup", data / "008.npy")
    assert strict(pipe, encode, out).todo == {"changed": 1}
    assert_holds(out, doubled(data))


@pytest.mark.parametrize("keeps", [0, 0.5])
@pytest.mark.parametrize(
    ("pattern", "computed"),
    [
        ("samples/*", 0),
        ("shards/*.safetensors", 3),
        ("shards/*.parquet", 3),
        ("bad/*", 0),
        ("bad.jsonl", 0),
        ("signatures/*", 0),
    ],
)
def test_a_damaged_file_is_made_again(pattern, computed, keeps, data, out):
    write_clip(data, 9, value=np.nan)
    strict(clips(data), double, out, shard_size=1)
    damaged = min(out.glob(pattern))
    damaged.write_bytes((whole := damaged.read_bytes())[: int(len(whole) * keeps)])
    assert strict(clips(data), double, out).computed == computed
    assert len(list(lp.Loader(lp.recipes.precomputed(out).exclude(out / "bad.jsonl")))) == 9
    assert "NaN" in (out / "bad.jsonl").read_text()
    with pytest.raises(lp.RecipeError, match="have changed"):
        strict(clips(data), same, out)


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="it lists the open files")
def test_prune_lets_go_of_the_shards_that_it_deletes(data, out):
    strict(clips(data), double, out, shard_size=1)
    strict(clips(data).take(5), double, out, prune=True, accept_removals=True)
    targets = [os.readlink(link) for link in Path("/proc/self/fd").iterdir() if link.exists()]
    assert not [target for target in targets if target.startswith(str(out / "shards")) and "deleted" in target]
