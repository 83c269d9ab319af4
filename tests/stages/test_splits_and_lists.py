"""Splits and `exclude` on data that is signed, moved, regrouped or named in less obvious ways."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import latentpipes as lp

from .test_identity import column, touch, write_csv, write_tar

pytestmark = pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")


def write_lines(path, lines):
    path.write_text("".join(f"{x if isinstance(x, str) else json.dumps(x)}\n" for x in lines))
    return path


def test_named_splits_are_found_beside_a_key_and_among_unread_columns(tmp_path):
    for name, ids in {"train": [1, 2], "test": [3]}.items():
        pq.write_table(pa.table({"id": ids}), tmp_path / f"{name}-00000-of-00001.parquet")
    manifest = write_lines(tmp_path / "m.csv", ["id,Split", "1,train", "2,train", "3,test"])
    files = {"id": [1, 2, 3], "file": ["train/a.png", "train/b.png", "test/c.png"]}
    for pipe in (
        lp.parquet_rows(tmp_path, key="id"),
        lp.from_table(files, key="id", paths="file"),
        lp.from_table({"id": [1, 2, 3], "Split": ["train", "train", "test"]}, key="id"),
        unread := lp.read_manifest(manifest, key="id", columns=["id"]),
    ):
        assert column(pipe.split("train")) == ["1", "2"]
    assert unread.table.column_names == ["__key__", "id"]


@pytest.mark.parametrize("folder", ["{}_images", "DIV2K_{}_HR", "{}A"])
def test_longer_folder_names_are_splits(folder, tmp_path):
    names = [f"{folder.format(side)}/0.npy" for side in ("train", "test")]
    assert column(touch(tmp_path, names).split("train")) == names[:1]


def test_a_class_or_a_video_id_is_no_split(tmp_path):
    assert len(touch(tmp_path, ["a.npy", "test_tube/b.npy", "x-VaL3kQ9z_w.npy"]).split("train", 0.0)) == 3


def test_the_folders_above_the_data_name_no_split():
    files = {"id": [1, 2], "file": ["/test/data/a.png", "/test/data/val/b.png"]}
    assert column(lp.from_table(files, key="id", paths="file", root="/test/data").split("train")) == ["1"]


@pytest.mark.parametrize("place", ["https://host/{n}.mp4?X-Amz-Signature={run}", "{folder}/{n}.mp4"])
def test_a_derived_group_survives_signing_again_and_moving(place, tmp_path):
    def val(run):
        records = [(place.format(n=n, run=run, folder=tmp_path / run), n) for n in range(40)]
        pipe = lp.read_manifest(write_csv(tmp_path / run / "m.csv", records), key="file")
        return column(pipe.derive("__group__", field="file").split("val", 0.5), "caption")

    assert val("a") == val("b")


@pytest.mark.parametrize("paths", ["file", ()])
def test_a_manifest_in_another_folder_moves_no_record_with_an_absolute_path(paths, tmp_path):
    manifests = [write_csv(tmp_path / x / "m.csv", [(tmp_path / x / f"{n}.pt", n) for n in range(40)]) for x in "ab"]
    before, after = (column(lp.read_manifest(manifests[:n], paths=paths).split("val", 0.5), "file") for n in (1, 2))
    assert before == [file for file in after if file.startswith(f"{tmp_path}/a/")]


def test_the_scenes_of_a_video_stay_together_in_a_recipe(tmp_path):
    names = [f"{video}-Scene-00{scene}.mp4" for video in range(20) for scene in range(3)]
    write_lines(tmp_path / "metadata.csv", ["file_name,text", *(f"{name},a kite" for name in names)])
    (tmp_path / "train").mkdir()
    for name in names:
        (tmp_path / "train" / f"{name}.tensors.pth").touch()
    keys = column(lp.recipes.wan_tensors(tmp_path).split("val", 0.5))
    assert len(keys) == 3 * len({key.partition("-")[0] for key in keys}) > 0


def test_a_listed_file_names_all_of_its_records_and_a_signed_url_its_own(tmp_path):
    chunks = lp.from_table({"video": ["a.mp4", "a.mp4", "b.mp4", "c.mp4"], "start": [0, 5, 0, 0]})
    assert column(chunks.exclude(write_lines(tmp_path / "held.txt", ["a.mp4", "./b.mp4"]))) == ["c.mp4"]
    urls = [f"https://host/{name}.mp4?X-Amz-Signature=1" for name in "ab"]
    signed = lp.from_table({"id": [1, 2], "url": urls}, key="id", paths="url")
    assert column(signed.exclude(write_lines(tmp_path / "held.txt", urls[:1]))) == ["2"]


def test_a_list_may_name_a_deleted_tar(tmp_path):
    write_tar(tmp_path / "0.tar", "ab")
    assert len(lp.tar_rows(tmp_path).exclude(write_lines(tmp_path / "held.txt", ["1.tar"]))) == 2


def test_bare_names_of_files_in_subfolders_do_not_pass_for_deleted_files(tmp_path):
    with pytest.raises(lp.RecipeError, match=r"held\.txt.*cats/0\.npy"):
        len(touch(tmp_path / "data", ["cats/0.npy"]).exclude(write_lines(tmp_path / "held.txt", ["0.npy"])))


def test_a_report_by_position_follows_its_file_and_spares_a_namesake(tmp_path):
    manifest = write_csv(tmp_path / "m.csv", [("a.pt", 0), ("b.pt", 1), ("c.pt", 2)])
    lines = [
        {"key": f"m.csv#{n}", "kind": "shape", "file": f"{tmp_path}/{x}"} for n, x in enumerate(["x/a.pt", "c.pt"])
    ]
    pipe = lp.read_manifest(manifest, paths="file").exclude(write_lines(tmp_path / "bad.jsonl", lines))
    assert column(pipe) == ["a.pt", "b.pt"]


def test_a_report_does_not_hit_another_source_of_a_reordered_mix(tmp_path):
    sources = [touch(tmp_path / name, ["0.npy", "1.npy"]).load_numpy("path", to="x") for name in "ab"]
    (tmp_path / "a/0.npy").write_bytes(b"damaged")
    lp.check(lp.mix(sources), num_workers=0).write(report := tmp_path / "bad.jsonl")
    assert len(lp.mix(sources).exclude(report)) == 3
    with pytest.raises(lp.RecipeError, match=r"bad\.jsonl.*source 1"):
        len(lp.mix(sources[::-1]).exclude(report))


def test_a_split_by_row_continues_with_a_new_shard_but_not_with_a_rewritten_one(tmp_path):
    def loader():
        pipe = lp.numpy_rows(tmp_path / "data", to="id").split("train", 0.3).load_numpy("id").batch(5)
        return lp.Loader(pipe, ledger=tmp_path / "ledger", on_change="continue")

    (tmp_path / "data").mkdir()
    np.save(tmp_path / "data/0.npy", np.arange(50))
    next(iter(first := loader()))
    np.save(tmp_path / "data/1.npy", np.arange(50, 100))
    (resumed := loader()).load_state_dict(first.state_dict())
    assert resumed.global_step == 1
    np.save(tmp_path / "data/0.npy", np.arange(49, -1, -1))
    with pytest.raises(lp.StateError, match="split"):
        loader().load_state_dict(first.state_dict())
