import dataclasses
import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import latentpipes as lp
from latentpipes.storage.counters import IO_COUNTERS
from latentpipes.synth import synthesize

from .faults import append, edit, poisoned

pytestmark = pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")


def files(folder, *contents):
    folder.mkdir(exist_ok=True)
    for number, content in enumerate(contents):
        torch.save(content, folder / f"{number}.pt")
    return lp.list_files(folder, "*.pt")


def kinds(pipe, **options):
    return [(problem.kind, problem.key) for problem in lp.check(pipe, num_workers=0, **options).problems]


def test_a_report_of_version_1_stays_readable(tmp_path):
    (tmp_path / "v1.jsonl").write_text(
        '{"version": 1, "kind": "shape", "key": "1.pt", "source": 0, "file": "/a/1.pt", "stage": "collate", '
        '"message": "x is [3]"}\n'
        '{"version": 1, "kind": "orphan", "key": null, "source": 0, "file": "/b", "stage": "pair", "message": ""}\n'
        '{"version": 1, "kind": "shape", "key": "2.pt", "source": 1, "file": null, "stage": null, "message": ""}\n'
    )
    pipe = files(tmp_path / "data", *[{"x": torch.tensor(n)} for n in range(3)]).load_torch("path")
    assert [int(batch["x"]) for batch in lp.Loader(pipe.exclude(tmp_path / "v1.jsonl"))] == [0, 2]
    lp.check(pipe, num_workers=0).write(tmp_path / "clean.jsonl")
    assert len(pipe.exclude(tmp_path / "clean.jsonl")) == 3
    with pytest.raises(lp.RecipeError, match="check --report"):
        len(pipe.exclude(tmp_path / "nowhere.jsonl"))


def test_a_key_that_is_no_text_is_named_with_its_line(tmp_path):
    (tmp_path / "bad.jsonl").write_text('{"key": "a"}\n{"key": "\\ud800"}')
    with pytest.raises(lp.RecipeError, match=r"bad\.jsonl, line 2"):
        len(lp.from_table({"x": ["a"]}, key="x").exclude(tmp_path / "bad.jsonl"))


def test_a_second_report_keeps_the_first_and_a_duplicate_hides_no_other_fault(tmp_path):
    root, path = synthesize("wan_tensors", tmp_path / "data", 4), tmp_path / "bad.jsonl"
    append(root / "metadata.csv", "video_00001.mp4,again\r\n")
    lp.check("wan_tensors", data_dir=root, num_workers=0).write(path)
    (root / "train/video_00001.mp4.tensors.pth").unlink()
    with pytest.raises(lp.SampleError, match="missing"):
        lp.load_recipe("wan_tensors", data_dir=root, exclude=path)
    lp.check("wan_tensors", data_dir=root, exclude=path, num_workers=0).write(path)
    assert [json.loads(line)["kind"] for line in path.read_text().splitlines()] == ["duplicate", "missing"]
    assert len(lp.load_pipe("wan_tensors", data_dir=root, exclude=path)) == 3
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["bad.jsonl", "data"]


def test_an_index_that_disagrees_is_reported_and_can_be_excused(tmp_path):
    root = synthesize("latent_shards", tmp_path / "data", 8)
    (root / "dataset_index.json").write_text('{"num_shards": 4, "total_samples": 99}')
    report = lp.check("latent_shards", data_dir=root, num_workers=0)
    assert (report.counts, report.samples) == ({"index": 1}, 8)
    report.write(tmp_path / "bad.jsonl")
    assert len(lp.load_pipe("latent_shards", data_dir=root, exclude=tmp_path / "bad.jsonl")) == 8


@pytest.mark.parametrize("ending", ["pt", "safetensors", "npz", "json"])
def test_statistics_are_before_normalize_and_normalize_reads_them(dataset, tmp_path, ending):
    root = dataset("latent_shards")
    latents = torch.cat([load_file(path)["latents"] for path in sorted(root.glob("*.safetensors"))]).double()
    report = lp.check("latent_shards", data_dir=root, latent_norm=True, latent_multiplier=7, dtype="bfloat16")
    [stats] = report.stats
    assert np.allclose(stats.mean, latents.mean((0, 2, 3)), rtol=0, atol=1e-12)
    assert np.allclose(stats.std, latents.std((0, 2, 3), correction=0), rtol=0, atol=1e-12)
    report.write_stats(path := tmp_path / f"stats.{ending}")
    batch = lp.load_recipe("latent_shards", data_dir=root, latent_norm=True, stats_file=path, batch_size=10).peek()[0]
    assert batch.mean((0, 2, 3)).abs().max() < 1e-5 and (batch.std((0, 2, 3), correction=0) - 1).abs().max() < 1e-5


def test_statistics_are_of_sampled_latents_whatever_the_workers(tmp_path):
    mean, std = torch.tensor([1000.0, -2.0]), torch.tensor([0.5, 3.0])
    moments = torch.cat([mean, 2 * std.log()]).view(1, 4, 1, 1).expand(1, 4, 300, 300)
    halves = moments.contiguous(memory_format=torch.channels_last).chunk(2, 1)
    pipe = files(tmp_path, *[dict(zip(["mean", "logvar"], halves, strict=True))] * 3).load_torch("path")
    pipe = pipe.sample_latent().normalize("latents", 5, 9).map(torch.tanh, "latents")
    state, before = torch.get_rng_state(), IO_COUNTERS.read
    [stats] = lp.check(pipe, num_workers=0).stats
    assert 1 <= (IO_COUNTERS.read - before) / (3 * moments.numel() * 4) < 1.1  # every byte once
    assert np.allclose(stats.mean, mean, atol=0.03) and np.allclose(stats.std, std, rtol=0.01)
    assert lp.check(pipe, num_workers=2).stats == [stats]
    assert torch.equal(torch.get_rng_state(), state)
    before = IO_COUNTERS.read
    assert lp.check(pipe, quick=True, num_workers=0).stats == []
    assert IO_COUNTERS.read - before < moments.numel()


def test_chance_hides_nothing(tmp_path):
    good = {"a": torch.ones(50, 2), "b": torch.ones(50, 2)}
    last_row = torch.cat([torch.ones(49, 2), torch.full((1, 2), torch.inf)])
    pipe = files(tmp_path, good, good, good | {"b": last_row}, good | {"b": torch.ones(50, 3)})
    expected = [("not_finite", "2.pt"), ("shape", "3.pt")]
    assert kinds(pipe.load_torch("path").choose(["a", "b"], "x", [1e6, 1]).dropout("x", 1.0)) == expected
    assert kinds(pipe.load_torch("path", slice={"dim": 0, "length": 1, "start": "random"})) == expected
    assert kinds(pipe.load_torch("path", slice={"dim": 0, "length": 1})) == expected[1:]


def test_overflow_is_found_once_and_large_values_are_no_fault(tmp_path):
    values = [torch.full((4, 9, 9), 6e4), poisoned(torch.ones(4, 9, 9), 7e4), poisoned(torch.ones(4, 9, 9))]
    pipe = files(tmp_path, *values).load_torch("path", to="x")
    both = [("not_finite", "1.pt"), ("not_finite", "2.pt")]
    assert kinds(pipe.cast("float16")) == kinds(pipe.to_device("cpu", "float16")) == both
    assert kinds(pipe.normalize("x", std=2e-34)) == both
    assert kinds(pipe.map(lambda sample: {"y": sample["x"].half()})) == both
    assert kinds(pipe.check_finite()) == both[1:]


@pytest.mark.parametrize(
    ("mode", "odd"), [("stack", "12"), ("cat", "12"), ({"x": "cat"}, "2"), ("pad", "1"), ("list", "")]
)
def test_shapes_may_differ_where_collating_allows(tmp_path, mode, odd):
    shapes = (3, 4), (5, 4), (3, 6), (3, 4), (3, 4)
    pipe = files(tmp_path, *map(torch.ones, shapes)).load_torch("path", to="x").select("x")
    assert kinds(pipe.collate(mode, pad_dim=1 if mode == "pad" else None)) == [
        ("shape", f"{number}.pt") for number in odd
    ]


def test_a_mix_is_checked_whole_and_compared_within_buckets(tmp_path):
    first = files(tmp_path / "a", *[torch.ones(9)] * 3)
    second = files(tmp_path / "b", torch.ones(10).half(), poisoned(torch.ones(10).half()))
    pipe = lp.mix([first, second], repeat=[5, 0]).load_torch("path", to="x").cast("float32")
    report = lp.check(pipe.batch(by="stream"), num_workers=0)
    assert (report.samples, [(x.kind, x.key, x.source) for x in report.problems]) == (5, [("not_finite", "1.pt", 1)])
    assert lp.check(pipe, num_workers=0).counts == {"not_finite": 1, "shape": 2}
    report.write(tmp_path / "bad.jsonl")
    assert lp.check(pipe.batch(by="stream").exclude(tmp_path / "bad.jsonl"), num_workers=0).samples == 4


def test_a_field_that_some_lack_is_theirs_and_one_that_all_lack_is_the_pipes(tmp_path):
    pipe = files(tmp_path, {"x": torch.ones(1)}, {"y": torch.ones(1)}).load_torch("path")
    assert kinds(pipe.select("x")) == [("missing_key", "1.pt")]
    with pytest.raises(lp.RecipeError, match="no field 'z'"):
        kinds(pipe.select("z"))
    with pytest.raises(lp.RecipeError, match="no floating-point field 'z'"):
        kinds(pipe.take(1), latents="z")
    assert lp.check(pipe.take(1), latents="x").stats[0].mean == [1]


@dataclasses.dataclass(frozen=True)
class Refuse(lp.SampleStage):
    error: type

    def __call__(self, sample):
        if sample["id"] == 2:
            raise self.error("no good")
        return sample


@pytest.mark.parametrize("workers", [0, 2])
def test_only_a_sample_error_is_a_problem(workers):
    pipe = lp.from_dataset(range(4), to="id")
    [problem] = lp.check(pipe.then(Refuse(lp.SampleError)), num_workers=workers).problems
    assert (problem.key, problem.stage, problem.message) == ("dataset#2", "refuse", "no good")
    for error in (lp.StorageError, ZeroDivisionError):
        with pytest.raises(error, match="no good"):
            lp.check(pipe.then(Refuse(error)), num_workers=workers)


def test_remote_data(tmp_path):
    import fsspec

    root = synthesize("repa_moments", tmp_path / "data", 600)  # enough for several samples a task
    edit(root / "vae-sd/00000/img-mean-std-00000007.npy", poisoned)
    fsspec.filesystem("memory").put(str(root), "/checked", recursive=True)
    remote = lp.check("repa_moments", data_dir="memory://checked", num_workers=0)
    assert remote.counts == {"not_finite": 1}
    assert remote.stats == lp.check("repa_moments", data_dir=root, num_workers=0).stats


def images(folder, *widths):
    for number, width in enumerate(widths):
        Image.new("RGB", (width, 64), "red").save(folder / f"{number}.png")
    return lp.list_files(folder, "*.png")


def test_statistics_are_of_pixels_only_on_request(dataset, tmp_path):
    def measured(source, **options):
        return [stats.field for stats in lp.check(source, num_workers=0, **options).stats]

    for recipe in ("image_caption", "video_caption", "audio_caption"):
        assert measured(recipe, data_dir=dataset(recipe, 4)) == []
    pipe = images(tmp_path, 64, 64).load_image("path", to="x", to_range=(-1, 1))
    assert measured(pipe) == measured(pipe.normalize("x", 0.5, 0.5)) == measured(pipe.resize("x", 8)) == []
    assert measured(pipe.map(lambda sample: {"image": sample["x"] / 2})) == []
    assert measured(files(tmp_path / "stored", {"pixel_values": torch.ones(3, 8, 8)}).load_torch("path")) == []
    assert measured(pipe.map(lambda sample: sample | {"z": torch.ones(4, 8, 8)})) == ["z"]
    assert measured(pipe, latents="x") == ["x"]


def test_a_check_offers_the_arguments_that_the_loader_offers(tmp_path):
    pipe = images(tmp_path, 64, 64, 80).load_image("path").batch(3)
    with pytest.raises(lp.SampleError, match="size="):
        lp.Loader(pipe).peek()
    assert "size=" in lp.check(pipe, num_workers=0).problems[0].message
    with pytest.raises(lp.SampleError, match="prompt="):
        lp.load_recipe("image_caption", data_dir=tmp_path)
    assert "prompt=" in lp.check("image_caption", data_dir=tmp_path, num_workers=0).problems[0].message
