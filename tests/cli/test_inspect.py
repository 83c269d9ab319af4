import io
import os
import random
import shlex
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

import latentpipes as lp
from latentpipes.storage import local
from latentpipes.storage.counters import IO_COUNTERS
from latentpipes.tensors.tree import leaves
from latentpipes.tools.inspect import access, heads, trial
from tests.cli.layouts import COUNT, LAYOUTS, NUMBERS, full, put
from tests.formats.beeps import ffmpeg, needs_ffmpeg
from tests.recipes.tools import every_recipe, root_of, snapshot, write_mds
from tests.servers import http_server


@pytest.fixture
def inspect(cli):
    return lambda *words: cli("inspect", *words, "--json").json


@pytest.fixture
def copy(dataset, tmp_path):
    """copy(recipe) is the folder with all of a copy of its sample data."""
    return lambda name, to="data": shutil.copytree(root_of(name, dataset(name)), tmp_path / to)


def samples_of(cli, command):
    ran = cli(*shlex.split(command)[1:], "--max-batches", 0, "--json")
    assert ran.status == 0, ran.err
    return ran.json["runs"][0]["samples"]


def epoch_of(text):
    Path("mine.yaml").write_text(text)
    return list(lp.load_recipe("mine.yaml", split=None))


def numbers_in(batch):
    """For each sample, the numbers that its values show. See `layouts`."""
    columns = []
    for name, value in batch.items():
        if not name.endswith("_mask"):
            columns.append([{number(x) for _, x in leaves(own)} - {None} for own in value])
    return [set().union(*sample) for sample in zip(*columns, strict=True)]


def number(value):
    if isinstance(value, torch.Tensor):
        return round(float(value.flatten()[0]) / (20 if value.dtype == torch.uint8 and value.ndim == 4 else 1))
    if isinstance(value, list):
        return number(value[0]) if value else None
    return int(value.split()[-1] if isinstance(value, str) else value)


@every_recipe
def test_it_names_the_recipe_of_all_sample_data(cli, inspect, dataset, name):
    root = root_of(name, dataset(name))
    before = snapshot(root)
    facts = inspect(dataset(name))
    assert (facts["recipe"], facts["near_misses"]) == (name, [])
    assert not any(kind["errors"] for kind in facts["kinds"])
    assert samples_of(cli, facts["command"]) == facts["samples"] == len(lp.load_pipe(name, data_dir=dataset(name)))
    assert all(samples_of(cli, fit["command"]) for fit in facts["fits"][1:])
    assert snapshot(root) == before


@every_recipe
def test_it_finds_the_data_from_above_and_among_other_files(inspect, copy, dataset, name):
    root = copy(name, "project/my data [1]/v2")
    put(root / "README.md", "# Mine")
    put(root / ".git/config", "")
    put(Path("project/notes.txt"), "to do")
    put(Path("project/config.json"), {"rate": 1})
    put(Path("project/runs/model.safetensors"), {"weight": full(1, 3, 3)})
    put(Path("project/runs/sample_100.png"), full(1, 8, 8))
    facts = inspect("project")
    assert (facts["recipe"], facts["samples"]) == (name, len(lp.load_pipe(name, data_dir=dataset(name))))


@every_recipe
def test_it_finds_the_recipe_from_each_folder_inside(inspect, dataset, name):
    root = root_of(name, dataset(name))
    for folder, _, files in os.walk(root):
        assert inspect(folder)["recipe"] == name, (folder, files)


@every_recipe
def test_it_names_the_recipe_of_a_url(inspect, dataset, name):
    with http_server(root_of(name, dataset(name)).parent) as server:
        facts = inspect(f"{server.url}/{root_of(name, dataset(name)).name}/")
        assert facts["recipe"] == name and epoch_of(facts["yaml"])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_its_yaml_gives_every_sample_with_its_sidecar_files(cli, tmp_path, layout):
    (root := tmp_path / "data").mkdir()
    fields = LAYOUTS[layout](root)
    ran = cli("inspect", "data", "--yaml", *["--no-recipe"] * layout.startswith("tars"))
    batches = epoch_of(ran.out)
    assert ran.status == 0 and set(batches[0]) == fields
    found = [sample for batch in batches for sample in numbers_in(batch)]
    assert sorted(map(sorted, found)) == [[n] for n in NUMBERS]
    assert len(batches) < COUNT / 2


def test_what_it_prints(cli, tmp_path):
    LAYOUTS["moments_and_text_in_two_trees"](tmp_path / "data")
    (tmp_path / "data/t5/part1/001.safetensors").unlink()
    (tmp_path / "data/odd\x1b[2J.npy").write_bytes(b"")
    ran = cli("inspect", "data")
    lines = [" ".join(line.split()) for line in ran.out.splitlines()]
    size = sum(path.stat().st_size for path in tmp_path.glob("data/vae/*/*"))
    assert lines[0] == "data: 24 files" and "\x1b" not in ran.out
    assert f"vae/**/*.safetensors safetensors 12 {size / 1000:.1f} kB" in lines
    assert "mean float32 [4, 3, 4, 6], [4, 3, 5, 6]" in lines
    assert "t5/**/*.safetensors pair by name: 11 pairs; 1 of vae/**/*.safetensors alone." in ran.out
    assert any(line.startswith("Cannot read") and "empty" in line for line in lines)
    assert "missing: drop" in lines and "It leaves out 1 sample without a sidecar file." in lines


def test_it_keeps_the_splits_of_a_dataset_apart(inspect, tmp_path):
    LAYOUTS["roles_below_splits"](tmp_path / "data")
    both, train = inspect("data"), inspect("data/train")
    assert "split: train" in both["yaml"] and both["samples"] == train["samples"] < COUNT
    assert not both["notes"] and not train["notes"]


@pytest.mark.parametrize("stems", [("tr", "te"), ("", "")])
def test_a_small_test_split_is_neither_a_sidecar_nor_trained_on(cli, tmp_path, stems):
    for n in range(300):
        put(tmp_path / f"data/train/{stems[0]}{n}.pt", {"z": full(0, 2)})
    for n in range(300 if stems[0] else 1):
        put(tmp_path / f"data/test/{stems[1]}{n}.pt", {"z": full(1, 2)})
    Path("mine.yaml").write_text(cli("inspect", "data", "--yaml").out)
    assert [value for batch in lp.load_recipe("mine.yaml") for value in batch["z"][:, 0].tolist()] == [0] * 300


def test_a_recipe_that_skips_data_does_not_fit(inspect, copy, tmp_path):
    root = copy("musubi_cache")
    shutil.copytree(copy("musubi_cache", "copy"), root / "old")
    facts = inspect(root)
    assert not facts["fits"] and "ignore=['old']" in facts["near_misses"][0]["error"]
    copy("wan_tensors", "project/data")
    for n in NUMBERS:
        put(tmp_path / f"project/more/{n}.npy", full(n, 2))
    facts = inspect("project")
    assert (facts["recipe"], facts["unread"]) == ("wan_tensors", ["more/*.npy"])


def test_it_names_what_its_stages_leave_unread(inspect, tmp_path):
    (tmp_path / "data").mkdir()
    LAYOUTS["tars_of_images"](tmp_path / "data")
    (tmp_path / "data/more.h5").write_bytes(b"unknown")
    facts = inspect("data", "--no-recipe")
    assert facts["unread"] == ["more.h5"] and any("keys cls" in note for note in facts["notes"])


def test_list_files_takes_the_patterns_that_it_prints(inspect, tmp_path):
    for n in NUMBERS:
        put(tmp_path / f"data/set [1]/{n}.{'png' if n % 2 else 'jpg'}", full(n, 8, 8))
        put(tmp_path / f"data/{n}.npy", full(n, 4, 2, 2))
        put(tmp_path / f"data/text/{n}.npy", full(n, 3))
    kinds = inspect("data")["kinds"]
    assert [len(lp.list_files("data", kind["name"].split(", "))) for kind in kinds] == [COUNT] * 3


@pytest.mark.parametrize(("marker", "kind"), [("data.mdb", "LMDB"), (".zgroup", "Zarr"), ("zarr.json", "Zarr")])
def test_it_names_a_store_that_it_cannot_read(cli, tmp_path, marker, kind):
    (tmp_path / "data/store").mkdir(parents=True)
    (tmp_path / "data/store" / marker).write_text("{}")
    ran = cli("inspect", "data")
    assert ran.status == 1 and f"data/store is a store of {kind}" in ran.out and "docs/extending.md" in ran.out


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.json", "a.txt"])
@pytest.mark.parametrize("has_records", [False, True])
def test_it_reads_only_the_start_of_a_large_manifest(inspect, tmp_path, name, has_records):
    put(tmp_path / "data/0.npy", full(0, 4, 2, 2))
    starts = {"a.csv": "file,n\n", "a.json": "["}
    line = {"a.csv": "0.npy,1\n", "a.txt": "0.npy\n"}.get(
        name, '{"file": "0.npy"}' + (",\n" if name == "a.json" else "\n")
    )
    with open(tmp_path / "data" / name, "w") as file:
        file.write((starts.get(name, "") + line * 50_000) * has_records)
        file.truncate(1 << 30)
    before = IO_COUNTERS.read
    facts = inspect("data")
    assert facts["yaml"] and IO_COUNTERS.read - before < 20 << 20
    assert any("first records" in note for note in facts["notes"]) == has_records


@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize("words", [[], ["--no-recipe"]])
def test_it_reads_the_first_samples_of_a_large_tar(inspect, tmp_path, monkeypatch, is_sorted, words):
    monkeypatch.setattr(heads, "MAX_WHOLE", 300_000)
    np.save(array := io.BytesIO(), np.zeros((4, 2, 2), np.float32))
    members = [(f"{n}.{x}", data) for n in range(1000) for x, data in (("npy", array.getvalue()), ("txt", b"a"))]
    with tarfile.open("a.tar", "w") as archive:
        for name, data in members if is_sorted else random.Random(0).sample(members, len(members)):
            (info := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(info, io.BytesIO(data))
    before = IO_COUNTERS.read
    facts = inspect("a.tar", *words)
    assert IO_COUNTERS.read - before < 400_000 and facts["samples"] is None
    assert any("first records" in note for note in facts["notes"])
    assert "missing" not in facts["yaml"] and "optional" not in facts["yaml"]
    assert sum(len(batch["txt"]) for batch in epoch_of(facts["yaml"])) == 1000


LARGE_FILES = {
    "tensor.pt": lambda z, path: torch.save(torch.from_numpy(z), path, _use_new_zipfile_serialization=False),
    "legacy.pt": lambda z, path: torch.save({"z": z}, path, _use_new_zipfile_serialization=False),
    "zip.pt": lambda z, path: torch.save({"z": z}, path),
    "compressed.npz": lambda z, path: np.savez_compressed(path, z=z),
}


@pytest.mark.parametrize("name", LARGE_FILES)
def test_it_does_not_read_all_of_a_large_file_of_tensors(cli, monkeypatch, name):
    monkeypatch.setattr(access, "MAX_OPENED_BYTES", 1 << 19)
    LARGE_FILES[name](np.random.default_rng(0).random(1 << 20), name)
    before = IO_COUNTERS.read
    ran = cli("inspect", name, "--allow-pickle")
    assert IO_COUNTERS.read - before < 2 << 20 and "too large for inspect" in ran.out


@needs_ffmpeg
def test_a_webm_without_a_picture_is_a_sound(inspect, tmp_path):
    (tmp_path / "data").mkdir()
    ffmpeg("-f", "lavfi", "-i", "sine=d=2", "data/0.webm", "data/1.webm")
    assert "decode_audio" in inspect("data", "--no-recipe")["yaml"]


@pytest.mark.parametrize("stray", ["empty_prompt.pt", "text/empty_prompt.pt"])
def test_a_file_like_the_samples_above_them_hides_none_and_is_named(inspect, tmp_path, stray):
    for n in NUMBERS:
        put(tmp_path / f"data/vae/t5/part{n % 2}/{n:02}.npy", full(n, 4, 3, 3))
        put(tmp_path / f"data/text/t5/part{n % 2}/{n:02}.pt", {"text": full(n, 5, 8)})
    put(tmp_path / "data" / stray, {"text": full(99, 5, 8)})
    facts = inspect("data")
    batches = epoch_of(facts["yaml"])
    assert len(batches[0]) == 2
    assert sorted(sorted(sample) for batch in batches for sample in numbers_in(batch)) == [[n] for n in NUMBERS]
    assert f"It does not read {stray}." in facts["notes"][0]


def test_a_recipe_that_would_not_run_is_not_named(cli, inspect, copy):
    root = copy("mochi_latents")
    (root / "captions").rename(root / "t5")
    facts = inspect(root)
    assert facts["recipe"] is None and "caption file" in facts["near_misses"][0]["error"]
    assert {"mean", "y_feat"} <= set(epoch_of(facts["yaml"])[0])
    assert "It looks like data for mochi_latents, which fails" in cli("inspect", root).out


def test_a_recipe_that_merely_runs_is_not_named(inspect, tmp_path):
    for n in NUMBERS:
        put(tmp_path / f"data/{n}.npy", full(n, 8, 4, 4))
    assert len(lp.recipes.repa_moments("data", ignore=["dataset.json"])[0]["latents"]) == 4
    assert inspect("data")["recipe"] is None


def test_the_recipe_of_a_neighbour_is_not_named(inspect, copy):
    root = copy("video_caption")
    put(root / "others/a.mp4", full(1, 2, 16, 16, 3))
    assert inspect(root / "others")["recipe"] is None


def test_it_adds_the_params_that_are_needed(cli, inspect, copy, tmp_path):
    flow = copy("i2v_flow", "flow")
    (flow / "video_latent/49x480x720").rename(flow / "video_latent/9x64x96")
    cog = copy("cogvideox_cache", "cog")
    shutil.copytree(cog / "cache/video_latent/cogvideox-i2v", cog / "cache/video_latent/other")
    mochi = copy("mochi_latents", "mochi")
    next(mochi.rglob("*.embed.pt")).unlink()
    (tars := tmp_path / "tars").mkdir()
    LAYOUTS["tars_of_images"](tars)
    for root, word, count in (
        (flow, "height=64", 10),
        (cog, "model=", 10),
        (mochi, "missing=drop", 9),
        (tars, "optional", 12),
    ):
        facts = inspect(root)
        assert word in facts["command"] and samples_of(cli, facts["command"]) == facts["samples"] == count
    assert "only batch_size=1" in facts["notes"][0]


def test_several_datasets_side_by_side(cli, inspect, copy, tmp_path):
    copy("wan_tensors", "all/a")
    copy("wan_tensors", "all/b")
    copy("latent_shards", "all/c")
    pytest.importorskip("streaming")
    folders = [str(write_mds(tmp_path / f"all/d/{frames}", 3, frames=frames)) for frames in (1, 2)]
    assert [(fit["recipe"], fit["params"]["data_dir"]) for fit in inspect("all")["fits"]] == [
        ("wan_tensors", f"{tmp_path}/all/a"),
        ("wan_tensors", f"{tmp_path}/all/b"),
        ("latent_shards", f"{tmp_path}/all/c"),
        ("mds_latents", folders),
    ]
    assert samples_of(cli, inspect("all/d")["command"]) == 6


@pytest.mark.parametrize(
    ("layout", "name", "count"),
    [
        ("a_manifest_of_paths", "train.jsonl", COUNT),
        ("one_array_and_its_labels", "latents.npy", COUNT),
        ("parquet_with_bytes_and_shapes", "all.parquet", COUNT),
        ("shards_of_tensors", "1.pt", 4),
        ("roles_in_front", "latent_3.pt", 1),
        ("clips_with_captions", "clips/3.mp4", 1),
    ],
)
def test_a_single_file_here_and_on_a_server_without_listings(inspect, tmp_path, layout, name, count):
    (tmp_path / "data").mkdir()
    LAYOUTS[layout](tmp_path / "data")
    with http_server(tmp_path, index=404) as server:
        for path in (f"data/{name}", f"{server.url}/data/{name}"):
            facts = inspect(path)
            found = [sample for batch in epoch_of(facts["yaml"]) for sample in numbers_in(batch)]
            assert facts["files"] == 1 and list(map(len, found)) == [1] * count
            assert any(item["shape"] for item in facts["batch"])


def test_a_signature_is_used_and_never_printed(cli, tmp_path):
    LAYOUTS["moments_and_text_in_two_trees"](tmp_path / "data")
    with http_server(tmp_path, allow=lambda query, _: query == "sig=secret") as server:
        ran = cli("inspect", f"{server.url}/data?sig=secret")
    assert ran.status == 0 and "secret" not in ran.out + ran.err and "not printed" in ran.out


def test_it_asks_no_server_that_a_manifest_names(inspect, dataset, tmp_path):
    with http_server(dataset("video_caption")) as server:
        put(tmp_path / "data/a.csv", [{"video": f"{server.url}/video/clip_00001.mp4", "caption": "a"}])
        facts = inspect("data")
        assert not server.requests
    assert facts["recipe"] is None and set(epoch_of(facts["yaml"])[0]) == {"video", "caption"}


def test_pickles_are_opened_only_when_allowed(cli, tmp_path):
    for n in NUMBERS:
        put(tmp_path / f"data/{n}.pt", {"z": full(n, 4, 2, 2), "from": Path("a")})
    ran = cli("inspect", "data")
    assert ran.status == 1 and "--allow-pickle" in ran.out
    assert epoch_of(cli("inspect", "data", "--allow-pickle", "--yaml").out)[0]["z"].shape == (4, 4, 2, 2)


@pytest.mark.parametrize(("words", "recipe"), [([], "musubi_cache"), (["--no-recipe"], None)])
def test_it_opens_few_of_many_files(inspect, tmp_path, monkeypatch, words, recipe):
    put(tmp_path / "latent.safetensors", {"latents_1x2x2_float32": full(1, 4, 1, 2, 2)})
    put(tmp_path / "text.safetensors", {"varlen_t5_float32": full(1, 3, 8)})
    (tmp_path / "data").mkdir()
    for n in range(1500):
        os.link("latent.safetensors", f"data/{n}_0064x0064_wan.safetensors")
        os.link("text.safetensors", f"data/{n}_wan_te.safetensors")
    opened, real = set(), local.status_of
    monkeypatch.setattr(local, "status_of", lambda path: opened.add(path) or real(path))
    monkeypatch.setattr(trial, "LARGE", 100)
    facts = inspect("data", *words)
    assert (facts["recipe"], facts["files"]) == (recipe, 3000) and facts["yaml"]
    assert len(opened) < 600
    assert [kind["bytes"] for kind in facts["kinds"]] == [
        1500 * os.path.getsize(f"{name}.safetensors") for name in ("latent", "text")
    ]


def test_it_indexes_few_of_many_tars(inspect, dataset, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    for n in range(40):
        shutil.copy(dataset("webdataset_latents") / "00000.tar", f"data/{n}.tar")
    monkeypatch.setattr(access, "MAX_OPENED_BYTES", os.path.getsize("data/0.tar"))
    scanned, real = set(), lp.formats.tar.read_members
    monkeypatch.setattr(lp.formats.tar, "read_members", lambda own, file: scanned.add(file.path) or real(own, file))
    facts = inspect("data")
    assert (facts["recipe"], facts["samples"]) == ("webdataset_latents", None) and len(scanned) <= 3


def test_the_listing_can_stop_early_and_ends_at_a_loop(inspect, tmp_path):
    for n in range(200):
        put(tmp_path / f"data/{n}/a.txt", "a")
    os.symlink(tmp_path / "data", "data/0/loop")
    assert inspect("data")["files"] == 200
    facts = inspect("data", "--max-files", 10)
    assert 10 <= facts["files"] < 200 and facts["unlisted_folders"] and "--max-files" in facts["notes"][-1]


def test_where_there_is_nothing_to_load(cli, tmp_path):
    (tmp_path / "empty").mkdir()
    ran = cli("inspect", "empty")
    assert ran.status == 1 and "no file can be read as data" in ran.out
    assert cli("inspect", "empty", "--yaml")[:2] == (1, "")
    ran = cli("inspect", "absent", "--json")
    assert ran.status == 2 and "no such file or folder" in ran.json["error"]
    assert cli("inspect", "empty", "batch_size=2").status == 2


@pytest.mark.parametrize("command", ["run", "check", "preview"])
def test_other_commands_point_to_it(cli, tmp_path, command):
    put(tmp_path / "my data/a.npy", full(1, 2))
    for word in ("my data", "./my data/", "data_dir=my data", "my data/a.npy"):
        ran = cli(command, word)
        assert ran.status == 2 and f"`latentpipes inspect '{word.removeprefix('data_dir=')}'`" in ran.err
    (tmp_path / "mochi_latents").mkdir()
    assert "data_dir" in cli(command, "mochi_latents").err
