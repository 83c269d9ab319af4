"""Keys, groups and content digests, as splits, `exclude` and resuming use them."""

import io
import json
import random
import tarfile
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import save_file

import latentpipes as lp

pytestmark = pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")


def column(pipe, name="__key__"):
    return pipe.table[name].to_pylist()


def write_csv(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("file,caption\n" + "".join(f"{file},{caption}\n" for file, caption in records))
    return path


def write_tar(path, names):
    with tarfile.open(path, "w") as archive:
        for name in names:
            info = tarfile.TarInfo(f"{name}.txt")
            info.size = 1
            archive.addfile(info, io.BytesIO(b"x"))


def touch(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(folder / name, np.ones(1))
    return lp.list_files(folder, "*.npy")


def test_keys_come_from_paths_then_content_then_occurrence(tmp_path):
    records = [("a.mp4", "x"), ("b.mp4", "x"), ("b.mp4", "y"), ("b.mp4", "y"), (f"{tmp_path}/c.mp4", "z")]
    keys = column(lp.read_manifest(write_csv(tmp_path / "m.csv", records), paths="file"))
    assert (keys[0], keys[4]) == ("a.mp4", "c.mp4")
    assert keys[1].startswith("b.mp4#") and keys[1] != keys[2] and keys[3] == f"{keys[2]}#2"
    assert column(lp.read_manifest(write_csv(tmp_path / "m.csv", records[2:0:-1]), paths="file")) == keys[2:0:-1]


def test_a_column_of_file_names_identifies_records_without_being_declared():
    def val(caption):
        rows = [{"caption": f"{caption} {n}", "video": f"{n // 2}.mp4"} for n in range(60)]
        return column(lp.from_table(rows).split("val", 0.3), "video")

    assert val("a kite") == val("corrected") and len(val("a kite")) == 2 * len(set(val("a kite"))) > 0


def test_a_key_from_content_ignores_the_order_of_columns_and_fields_of_other_records():
    (key,) = column(lp.from_table([{"a": 1, "b": "x"}]))
    assert column(lp.from_table([{"c": 3, "b": "y", "a": 1.5}, {"b": "x", "a": 1}]))[1] == key
    assert len(set(column(lp.from_table([{"a": 1, "b": 2}, {"a": 2, "b": 1}])))) == 2


@pytest.mark.parametrize("key", [None, "url"])
@pytest.mark.parametrize(
    "signature", ["X-Amz-Date={0}&X-Amz-Signature={0}", "se={0}&sp=r&sig={0}", "Expires={0}&Signature={0}"]
)
def test_signing_urls_again_changes_no_key_and_the_run_resumes(key, signature):
    def pipe(secret, ids=range(6)):
        rows = [{"url": f"https://example.org/get?id={n}&{signature.format(secret)}", "n": n} for n in ids]
        return lp.from_table(rows, key=key, paths="url").select("n").batch(2)

    assert column(pipe("dummy")) == [f"https://example.org/get?id={n}" for n in range(6)]
    next(iter(first := lp.Loader(pipe("dummy"))))
    (second := lp.Loader(pipe("other"))).load_state_dict(first.state_dict())
    assert [batch["n"].tolist() for batch in second] == [[2, 3], [4, 5]]
    with pytest.raises(lp.StateError):
        lp.Loader(pipe("dummy", range(5, -1, -1))).load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    "options", [{}, {"paths": "file"}, {"paths": "file", "key": "file"}, {"paths": "file", "key": "caption"}]
)
def test_no_sample_changes_sides_as_manifests_grow_shrink_and_multiply(options, tmp_path):
    rng, sides = random.Random(0), {}
    for folders in ("a", "ab", "bc", "abc", "c"):
        numbers = rng.sample(range(120), 90)
        files = [write_csv(tmp_path / x / "m.csv", [(f"{x}{n}.pt", f"{x}{n}") for n in numbers]) for x in folders]
        for side in ("train", "val"):
            for caption in column(lp.read_manifest(files, **options).split(side, 0.25), "caption"):
                assert sides.setdefault(caption, side) == side
    assert 0.17 < list(sides.values()).count("val") / len(sides) < 0.33


def test_a_group_stays_on_one_side_also_through_mix_and_precompute(tmp_path):
    rows = [{"id": f"{n}-{part}", "video": f"{n}.mp4", "x": n} for n in range(40) for part in range(3)]
    by_path = lp.from_table(rows, key="id", paths="video")
    derived = lp.from_table(rows).derive("__group__", field="video")
    lp.precompute(lp.mix([by_path.select("x")]), lambda batch: batch, tmp_path, version="1", num_workers=0)
    val = column(by_path.split("val", 0.3), "x")
    assert 0 < len(val) == 3 * len(set(val)) < len(rows)
    for pipe in (derived, lp.mix([by_path]), lp.precomputed_rows(tmp_path)):
        assert column(pipe.split("val", 0.3), "x") == val


def test_tar_samples_keep_their_side_when_they_are_written_into_other_tars(tmp_path):
    found = []
    for count in (2, 3):
        (folder := tmp_path / str(count)).mkdir()
        for shard in range(count):
            write_tar(folder / f"{shard}.tar", range(shard, 60, count))
        found.append({key.partition("::")[2] for key in column(lp.tar_rows(folder).split("val", 0.3))})
    assert found[0] == found[1] != set()


def test_groups_that_all_fall_on_one_side_are_an_error():
    pipe = lp.from_table({"file": ["all.h5"] * 200, "n": range(200)}, paths="file")
    with pytest.raises(lp.RecipeError, match="`by`"):
        len(pipe.split("train", 0.1))
    assert 150 < len(pipe.split("train", 0.1, by="n")) < 200


@pytest.fixture(params=["column", "folders", "files", "manifests", "tars", "shards", "precomputed"])
def named(request, tmp_path):
    """A pipe with 30 samples named train, 3 named val and 2 named test."""
    counts = {"train": 30, "Validation": 3, "test": 2}
    samples = [(name, n) for name, count in counts.items() for n in range(count)]
    if request.param == "column":
        return lp.from_table([{"split": name, "n": n} for name, n in samples])
    if request.param in ("folders", "files"):
        return touch(
            tmp_path, [f"{name}{'2017/a' if request.param == 'folders' else '_'}{n}.npy" for name, n in samples]
        )
    for name, count in counts.items():
        write_csv(tmp_path / f"clips_{name}.csv", [(f"{name[:2]}{n}.pt", n) for n in range(count)])
        write_tar(tmp_path / f"data-{name}-000.tar", [f"{name[:2]}{n}" for n in range(count)])
        save_file({"x": torch.zeros(count)}, tmp_path / f"{name}.safetensors")
    manifests = lp.read_manifest(tmp_path / "*.csv", key="file")
    if request.param == "precomputed":
        lp.precompute(
            manifests.select("caption").cast({"caption": "float32"}),
            lambda batch: batch,
            tmp_path / "out",
            version="1",
            num_workers=0,
        )
        return lp.precomputed_rows(tmp_path / "out")
    return {"manifests": manifests, "tars": lp.tar_rows(tmp_path), "shards": lp.safetensors_rows(tmp_path)}[
        request.param
    ]


def test_without_a_fraction_a_side_is_the_datasets_own_split(named):
    assert [len(named.split(side)) for side in ("train", "val", "validation", "test")] == [30, 3, 3, 2]


def test_a_fraction_never_takes_held_out_samples_unasked(named):
    with pytest.raises(lp.RecipeError, match="of='train'"):
        len(named.split("train", 0.3))
    sides = [key for side in ("train", "val") for key in column(named.split(side, 0.3, of="train"))]
    assert sorted(sides) == sorted(column(named.split("train")))
    assert sum(len(named.split(side, 0.3, of="all")) for side in ("train", "val")) == 35


@pytest.mark.parametrize(
    "names",
    [
        ["a.npy", "test tube.npy", "contest/1.npy"],
        ["bus/1.npy", "train/1.npy", "tram/1.npy"],
        ["train/1.npy", "train/2.npy"],
    ],
)
def test_data_without_held_out_names_needs_a_fraction_and_loses_nothing(names, tmp_path):
    pipe = touch(tmp_path, names)
    with pytest.raises(lp.RecipeError, match="val_fraction"):
        len(pipe.split("train"))
    assert len(pipe.split("train", 0.5)) + len(pipe.split("val", 0.5)) == len(names)


def test_samples_without_a_name_are_train_only_if_nothing_else_is(tmp_path):
    assert column(touch(tmp_path, ["a.npy", "test/b.npy"]).split("train")) == ["a.npy"]
    with pytest.raises(lp.RecipeError, match=r"a\.npy"):
        len(touch(tmp_path, ["train/c.npy"]).split("train"))


def test_the_val_side_is_the_same_in_every_pass_and_the_train_side_is_not():
    def passes(side, **options):
        pipe = lp.from_table({"n": range(40)}).split(side, 0.5).map(lambda n, rng: n + rng.uniform(), "n")
        next(iter(loader := lp.Loader(pipe.shuffle(), **options)))
        return [[batch["n"].item() for batch in loader] for _ in range(3)]

    first, second, third = passes("val")
    assert first == second == third
    for _, second, third in (passes("train"), passes("val", fixed_epoch=None)):
        assert second != third


@pytest.mark.parametrize("on_change", ["continue", "next_epoch"])
def test_a_changed_split_raises_where_changed_data_does_not(on_change, tmp_path):
    def loader(*sources):
        pipes = [lp.from_table({"n": range(size)}, key="n").split("train", share) for size, share in sources]
        return lp.Loader(lp.mix(pipes).batch(2), ledger=tmp_path, on_change=on_change)

    next(iter(first := loader((50, 0.3))))
    with pytest.raises(lp.StateError, match="split"):
        loader((50, 0.1)).load_state_dict(first.state_dict())
    for resumed in (loader((60, 0.3)), loader((50, 0.3), (9, 0.1))):
        resumed.load_state_dict(first.state_dict())
        assert resumed.global_step == 1


@pytest.mark.parametrize("spelling", ["{root}/{name}", "data/{name}", "./data/{name}", "{name}", "data\\{name}"])
def test_exclude_takes_paths_as_tools_write_them(spelling, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [f"{folder}/{n}.npy" for folder in "ab" for n in range(2)]
    files = touch(tmp_path / "data", names)
    (tmp_path / "link").symlink_to(tmp_path / "data")
    (held := tmp_path / "held.txt").write_text(spelling.format(root=tmp_path / "data", name=names[0]) + "\n")
    manifest = write_csv(tmp_path / "data/m.csv", [(name, f"c{n}") for n, name in enumerate(names)])
    for pipe in (files, lp.list_files("link", "*.npy"), lp.read_manifest(manifest, paths="file")):
        assert column(pipe.exclude(held)) == names[1:]
    assert column(lp.read_manifest(manifest, key="caption", paths="file").exclude(held)) == ["c1", "c2", "c3"]


def test_a_listed_path_excuses_a_sample_without_its_sidecar_file(tmp_path):
    files = touch(tmp_path / "data", ["a.npy", "b.npy"])
    (tmp_path / "data/a.txt").write_text("a kite")
    (tmp_path / "held.txt").write_text(f"{tmp_path}/data/b.npy\n")
    assert column(files.pair("path", suffix=".txt", to="text").exclude(tmp_path / "held.txt")) == ["a.npy"]


@pytest.mark.parametrize(
    "entry",
    ["0", "/elsewhere/0.npy", "0.png", "{other}/x.npy", '{{"key": "x.npy", "kind": "shape", "file": "{other}/x.npy"}}'],
)
def test_a_list_that_names_nothing_is_an_error(entry, tmp_path):
    touch(tmp_path / "other", ["x.npy"])
    (tmp_path / "held.txt").write_text(entry.format(other=tmp_path / "other"))
    with pytest.raises(lp.RecipeError, match=r"held\.txt.*0\.npy"):
        len(touch(tmp_path / "data", ["0.npy", "1.npy"]).exclude(tmp_path / "held.txt"))


def test_a_list_may_name_only_samples_that_are_deleted_filtered_or_in_another_source(tmp_path):
    files, held = touch(tmp_path / "data", ["0.npy", "1.npy"]), tmp_path / "held.txt"
    for entry in (
        "",
        "2.npy",
        f"{tmp_path}/data/2.npy",
        json.dumps({"key": "2.npy", "kind": "shape", "file": f"{tmp_path}/data/2.npy"}),
    ):
        held.write_text(entry)
        assert len(files.exclude(held)) == 2
    held.write_text("1.npy")
    assert len(files.take(1).exclude(held)) == len(files.filter({"path": "0.npy"}).exclude(held)) == 1
    assert len(lp.mix([touch(tmp_path / "other", ["x.npy"]), files]).exclude(held)) == 2


def write_shard(folder, kind, number, ids):
    if kind == "safetensors":
        save_file({"id": torch.tensor(ids)}, folder / f"{number}.safetensors")
    elif kind == "numpy":
        np.save(folder / f"{number}.npy", np.array(ids))
    else:
        pq.write_table(pa.table({"id": ids}), folder / f"{number}.parquet")


def shard_loader(folder, kind, **options):
    pipe = getattr(lp, f"{kind}_rows")(folder, **({"to": "id"} if kind == "numpy" else {}))
    pipe = pipe if kind == "parquet" else pipe.load_numpy("id") if kind == "numpy" else pipe.load_safetensors("shard")
    return lp.Loader(pipe.select("id").shuffle().batch(10), **options)


@pytest.mark.parametrize("kind", ["safetensors", "numpy", "parquet"])
def test_a_rewritten_shard_raises_or_with_a_ledger_counts_as_new_and_a_copy_resumes(kind, tmp_path):
    def write(folder, last):
        (tmp_path / folder).mkdir(exist_ok=True)
        for number, ids in enumerate([list(range(50)), list(last)]):
            write_shard(tmp_path / folder, kind, number, ids)
        return tmp_path / folder

    def ids(batches):
        return [n for batch in batches for n in batch["id"].tolist()]

    options = {"ledger": tmp_path / "ledger", "on_change": "continue"}
    seen = ids(islice(first := shard_loader(write("data", range(50, 100)), kind, **options), 4))
    (copied := shard_loader(write("copy", range(50, 100)), kind)).load_state_dict(first.state_dict())
    assert sorted(seen + ids(copied)) == list(range(100))
    data = write("data", range(99, 49, -1))
    with pytest.raises(lp.StateError, match="written again"):
        shard_loader(data, kind).load_state_dict(first.state_dict())
    (resumed := shard_loader(data, kind, **options)).load_state_dict(first.state_dict())
    assert sorted(ids(resumed)) == [n for n in range(100) if n >= 50 or n not in seen]


@pytest.mark.parametrize("options", [{}, {"hashes": ["sha1"]}])
def test_mds_rows_in_another_order_do_not_resume(options, tmp_path):
    streaming = pytest.importorskip("streaming")
    loaders = []
    for name, numbers in (("a", range(20)), ("b", range(20)), ("c", range(19, -1, -1))):
        with streaming.MDSWriter(out=str(tmp_path / name), columns={"id": "int"}, **options) as writer:
            for number in numbers:
                writer.write({"id": number})
        loaders.append(lp.Loader(lp.mds_rows(tmp_path / name).load_mds()))
    loaders[1].load_state_dict(loaders[0].state_dict())
    with pytest.raises(lp.StateError, match="written again"):
        loaders[2].load_state_dict(loaders[0].state_dict())


def test_table_functions_that_draw_give_every_rank_the_same_table():
    def table():
        pipe = lp.from_table({"n": range(50)}).filter(lambda row: random.random() < 0.5)
        return pipe.derive("a", fn=lambda row: random.random()).derive("b", fn=lambda row: random.random()).table

    assert table() == table() and table()["a"] != table()["b"] and 10 < len(table()) < 40
