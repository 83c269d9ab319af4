"""A run computes exactly what a change touches."""

import os
import random
import shutil
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch

import latentpipes as lp
from tests.helpers import assert_same
from tests.precomputing.tools import (
    Counting,
    assert_holds,
    captions,
    clips,
    double,
    doubled,
    embed,
    files_in,
    loaded,
    read,
    run,
    stored,
    strict,
    write_clip,
    write_clips,
)
from tests.recipes.tools import write_mds, write_shard
from tests.servers import http_server


def test_a_second_run_builds_no_encoder_and_writes_nothing(data, out):
    class Encoder:
        def __init__(self):
            assert not list(out.glob("shards/*"))

        def __call__(self, batch):
            return double(batch)

    first = strict(clips(data), Encoder, out, num_workers=2)
    assert (first.samples, first.todo, first.computed) == (10, {"new": 10}, 10)
    assert_holds(out, doubled(data))
    before, again = files_in(out), strict(clips(data), Encoder, out)
    assert (again.stored, again.todo, again.computed, files_in(out)) == (10, {}, 0, before)


def test_new_changed_and_removed_inputs(data, out):
    run(clips(data), double, out)
    write_clip(data, 10)
    write_clip(data, 3, value=77)
    for ending in ("npy", "txt"):
        (data / f"005.{ending}").unlink()
    before, dry = files_in(out), run(clips(data), "not:imported", out, dry_run=True)
    assert (dry.stored, dry.todo, dry.removed, dry.superseded) == (8, {"new": 1, "changed": 1}, 1, 2)
    assert files_in(out) == before
    run(clips(data), encoder := Counting(double), out)
    assert sorted(encoder.seen) == [10, 77] and before.keys() <= files_in(out).keys()
    assert_holds(out, doubled(data))


def test_a_dry_run_makes_no_folder(data, out):
    assert run(clips(data), double, out, dry_run=True).todo == {"new": 10} and not out.exists()


def test_a_caption_edit_reruns_only_the_text_encoder_and_equal_captions_are_encoded_once(tmp_path, data):
    def both(*captions_):
        rows = [{"clip": f"{number:03}.npy", "caption": text} for number, text in enumerate(captions_)]
        pipe = lp.from_table(rows, key="clip", paths="clip", root=data).load_numpy("clip")
        run(pipe.select("clip"), video := Counting(double), tmp_path / "video")
        run(pipe.select("caption").batch(8), text := Counting(embed), tmp_path / "text")
        return sorted(video.seen), text.seen

    assert both("a", "b c", "a", "a") == ([0, 1, 2, 3], ["a", "b c"])
    assert both("a", "b c", "d e f", "b c") == ([], ["d e f"])
    assert len(stored(tmp_path / "text")) == 3
    found = read([tmp_path / "video", tmp_path / "text"], columns="caption")
    assert [(x["caption"], len(x["text"])) for x in found.values()] == [("a", 1), ("b c", 2), ("d e f", 3), ("b c", 2)]
    assert read(tmp_path / "video", columns="caption")["002.npy"]["caption"] == "d e f"


@dataclass(frozen=True)
class Blend(lp.SampleStage):
    weight: float = 1.0

    def __call__(self, sample):
        return sample | {"clip": sample["clip"] + self.weight * len(sample["caption"])}


@pytest.mark.parametrize(
    ("ending", "reruns"),
    [
        (lambda pipe: pipe.select("clip"), False),
        (lambda pipe: pipe.drop(["caption", "shape"]), False),
        (lambda pipe: pipe.select("clip", words="caption").select("clip"), False),
        (lambda pipe: pipe.rename("caption", "words").map(str.upper, "words").select("clip"), False),
        (lambda pipe: pipe.map(torch.abs, "clip").collate().select("clip").to_device("cpu", "float16"), False),
        (lambda pipe: pipe.select(nest={"x": "clip"}, text="caption").select("nest"), False),
        (lambda pipe: pipe.select(nest={"x": "clip", "y": ["caption"]}), True),
        (lambda pipe: pipe.select(clip="caption"), True),
        (lambda pipe: pipe.then(Blend()).select("clip"), True),
        (lambda pipe: pipe.map(lambda sample: {"new": sample["caption"]}).select(("new",)), True),
        (lambda pipe: pipe.select("clip", "caption").collate().map(lambda batch: batch).select("clip"), True),
    ],
)
@pytest.mark.filterwarnings("ignore:The encoder")
def test_a_caption_counts_only_if_it_can_reach_the_encoder(ending, reruns, data, out):
    run(ending(loaded(data)), lambda _: {"x": torch.ones(1)}, out)
    (data / "004.txt").write_text("another caption")
    assert run(ending(loaded(data)), double, out, dry_run=True).todo == ({"changed": 1} if reruns else {})


@pytest.mark.parametrize(
    ("ending", "reruns"),
    [
        (lambda pipe: pipe.select("n"), False),
        (lambda pipe: pipe.select("n", "latents").select("n"), False),
        (lambda pipe: pipe.select("latents"), True),
        (lambda pipe: pipe.select("n", "lat*").drop("n"), True),
        (lambda pipe: pipe.select(n=["lat*"]).select("n"), True),
        (lambda pipe: pipe.drop(["n", "file"]), True),
        (lambda pipe: pipe.rename("latents", "z").select("z"), True),
        (lambda pipe: pipe.shape_of("latents", "size", {"rows": 0}).select("size"), True),
    ],
)
@pytest.mark.filterwarnings("ignore:The encoder")
def test_fields_that_only_a_file_names_are_followed(ending, reruns, tmp_path, out):
    torch.save({"latents": torch.ones(2)}, file := tmp_path / "a.pt")
    pipe = ending(lp.from_table({"file": [str(file)], "n": [1]}).load_torch("file"))
    run(pipe, lambda _: {"x": torch.ones(1)}, out)
    torch.save({"latents": torch.ones(3), "n": 5}, file)
    assert run(pipe, double, out, dry_run=True).share == reruns
    if not reruns:
        with pytest.raises(lp.RecipeError, match="field 'n'"):
            run(pipe, double, out, version="2")


def test_an_encoder_that_is_given_more_than_it_reads_is_told(data, out):
    with pytest.warns(lp.PipeWarning, match="double does not read caption, shape.*select"):
        run(loaded(data), double, out)


def scale(clip, by):
    return clip * by


def test_version_and_arguments_count_but_batches_and_places_do_not(data, out, tmp_path):
    def todo(by=2, weight=1.0, root=data, size=3, **options):
        pipe = loaded(root).map(partial(scale, by=torch.tensor([by])), "clip").then(Blend(weight)).select("clip")
        return run(pipe.batch(size, by="shape"), double, out, **options).todo

    assert todo() == {"new": 10}
    assert todo(size=2, root=shutil.copytree(data, tmp_path / "moved"), seed=3, shard_size=1) == {}
    assert todo(by=3, dry_run=True) == todo(weight=2.0, dry_run=True) == {"other stages": 10}
    assert todo(version="2") == {"other version": 10}
    assert todo() == {}  # the results of the first version are still there


def test_noise_depends_on_the_key_and_seed_alone(data, tmp_path):
    def noisy(clip, rng):
        return clip + rng.normal(clip.shape)

    pipe = loaded(data).variants(1).map(noisy, "clip").select("clip")
    run(pipe.take(7), double, tmp_path / "a")
    for rank in range(3):
        run(pipe.shuffle().batch(4, by="shape"), double, tmp_path / "b", rank=rank, world_size=3)
    expected = [{"mean": batch["clip"][0] * 2} for batch in lp.Loader(pipe, noise_by="key")]
    assert_same(list(read(tmp_path / "a").values()), expected[:7])
    assert_same(list(read(tmp_path / "b").values()), expected)
    assert run(pipe, double, tmp_path / "b", seed=1, dry_run=True).share == 10
    with pytest.raises(lp.RecipeError, match="before collate"):
        run(pipe.collate().map(noisy, "clip"), double, tmp_path / "c")


def test_sources_of_a_mix_stay_apart_and_every_sample_is_done_once(data, out, tmp_path):
    other = write_clips(tmp_path / "other", 2)
    write_clip(other, 1, value=50)
    os.utime(other / "001.npy", ns=(0, (data / "001.npy").stat().st_mtime_ns))  # the same name, size and time
    run(lp.mix([clips(data), clips(other)], choose=[2, 9]), encoder := Counting(double), out)
    assert sorted(encoder.seen) == sorted([*range(10), 0, 50])
    assert_holds(out, {f"{n}/{key}": x for n, root in enumerate([data, other]) for key, x in doubled(root).items()})


@pytest.mark.parametrize("kind", ["safetensors", "named rows", "mds", "tar", "undeclared paths", "http"])
def test_every_kind_of_file_is_watched(kind, tmp_path, out, dataset):
    root = tmp_path / "data"
    root.mkdir()
    with http_server(root) as server:
        if kind in ("safetensors", "named rows"):
            write_shard(file := root / "a.safetensors", range(3))
            write_shard(root / "b.safetensors", range(3, 5))
            rows = {"file": [*"aaabb"], "n": [0, 1, 2, 0, 1]}
            table = lp.from_table(rows | {"file": [f"{x}.safetensors" for x in rows["file"]]}, paths="file", root=root)
            make = {
                "safetensors": lambda: lp.safetensors_rows(root).load_safetensors("shard", ["latents"]),
                "named rows": lambda: table.load_safetensors("file", ["latents"], row="n"),
            }[kind]
        elif kind == "mds":
            file = next(write_mds(root, 3, compression="zstd").glob("*.zstd"))
            make = lambda: lp.mds_rows(root).load_mds()  # noqa: E731
        elif kind == "tar":
            file = shutil.copy(next(dataset("webdataset_latents", 3).glob("*.tar")), root)
            make = lambda: lp.tar_rows(root).load_file("npy").select(latents="npy")  # noqa: E731
        else:
            np.save(file := root / "a.npy", np.ones(2))
            rows = {"latents": [str(file) if kind != "http" else f"{server.url}/a.npy"]}
            make = lambda: lp.from_table(rows).load_numpy("latents")  # noqa: E731
        run(make().select("latents"), lambda batch: {"x": batch["latents"]}, out)
        assert_same([x["x"] for x in read(out).values()], [x["latents"] for x in make()])
        assert run(make().select("latents"), double, out, dry_run=True).todo == {}
        os.utime(file, (1e9, 1e9))
        touched = 3 if "safetensors" in str(file) else len(make())
        assert run(make().select("latents"), double, out, dry_run=True).todo == {"changed": touched}


def test_prune_removes_what_is_superseded_and_nothing_else(data, out):
    run(clips(data), double, out, version="0")
    run(clips(data), double, out, shard_size=4000)
    write_clip(data, 3, value=77)
    (data / "004.npy").unlink()
    own = [out / "notes.txt", out / "shards/mine.safetensors", out / "samples/mine.parquet.bak", out / "bad/x.json"]
    left = [out / "shards/.latentpipes-00.partial", out / f"shards/{1:020}-{0:012}.safetensors"]
    for path in (*own, *left):
        path.parent.mkdir(exist_ok=True)
        path.write_text("kept")
    report = run(clips(data), encoder := Counting(double), out, prune=True)
    assert (report.pruned, encoder.seen) == (12, [77])
    assert sorted(key for _, key, _ in stored(out)) == list(doubled(data))
    assert all(path.exists() for path in own) and not any(path.exists() for path in left)
    assert len(list(out.glob("samples/*.parquet"))) == 1
    assert_holds(out, doubled(data))
    before = files_in(out)
    assert run(clips(data), Counting(double), out, prune=True).pruned == 0 and files_in(out) == before
    with pytest.raises(lp.RecipeError, match="one process"):
        run(clips(data), double, out, prune=True, rank=0, world_size=2)


def test_any_history_of_changes_ranks_and_prunes(data, tmp_path):
    chance, known = random.Random(0), set()
    for step in range(12):
        for number in chance.sample(range(14), 3):
            if chance.random() < 0.3:
                (data / f"{number:03}.npy").unlink(missing_ok=True)
            else:
                write_clip(data, number, value=100 * (step + 1) + number, caption="a " * chance.randint(1, 5))
        size, encoder = chance.randint(1, 4), Counting(double)
        for rank in chance.sample(range(size), size):
            run(
                clips(data),
                encoder,
                tmp_path / "video",
                rank=rank,
                world_size=size,
                shard_size=3000,
                accept_removals=True,
            )
        run(captions(data), embed, tmp_path / "text", prune=step % 3 == 2, accept_removals=True)
        now = {int(x["mean"][0, 0]) // 2 for x in doubled(data).values()}
        assert sorted(encoder.seen) == sorted(now - known)
        known = now
        if step % 4 == 3:
            run(clips(data), double, tmp_path / "video", prune=True)
        assert_holds(tmp_path / "video", doubled(data))
        texts = {key: (data / key).with_suffix(".txt").read_text().strip() for key in doubled(data)}
        assert_holds(tmp_path / "text", {key: {"text": embed({"caption": [x]})["text"][0]} for key, x in texts.items()})


def test_a_folder_that_holds_other_things_is_refused(data, out):
    before = files_in(data)
    with pytest.raises(lp.RecipeError, match=r"holds other.*000.npy"):
        run(clips(data), double, data)
    with pytest.raises(lp.RecipeError, match="is a file"):
        run(clips(data), double, data / "000.txt")
    assert files_in(data) == before
    out.mkdir()
    (out / "precomputed.v3").touch()
    for use in (partial(run, clips(data), double), read):
        with pytest.raises(lp.RecipeError, match="newer latentpipes"):
            use(out)
