"""What the names of shards and of their members say: partitions, leftovers, numbered sets and mixed image formats."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import latentpipes as lp
from tests.stages.test_columns import WRITERS
from tests.stages.test_shards import write_tar
from tests.stages.tools import column

FORMATS = pytest.mark.parametrize(("format", "source"), [("parquet", lp.parquet_rows), ("arrow", lp.arrow_rows)])


def write(root, *names):
    for name in names:
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        {
            ".parquet": lambda path: pq.write_table(pa.table({"id": [1]}), path),
            ".arrow": lambda path: WRITERS["stream.arrow"](pa.table({"id": [1]}), path, 1),
            ".npy": lambda path: np.save(path, np.ones((1, 2))),
            ".safetensors": lambda path: save_file({"z": torch.ones(1, 2)}, path),
            ".tar": lambda path: write_tar(path, {"a.txt": b"a"}),
        }[path.suffix](path)


@FORMATS
def test_partitions_and_leftovers_are_those_of_pyarrow(tmp_path, format, source):
    table = pa.table({"id": range(4), "label": [3, -5, None, 3], "city": ["a/b c", "50%", "7", None]})
    ds.write_dataset(table, tmp_path, format=format, partitioning=["label", "city"], partitioning_flavor="hive")
    write(tmp_path, *(f"{x}.{format}" for x in ("_temporary/0/a", "label=3/_a", ".spark-staging-1/a", "label=3/.a")))
    expected = ds.dataset(tmp_path, format=format, partitioning="hive").to_table().sort_by("id").to_pylist()
    assert expected == table.to_pylist()
    for _ in range(2):  # the second start has cached indexes
        assert sorted(source(tmp_path).select("id", "label", "city"), key=lambda row: row["id"]) == expected
    assert sorted(column(source(tmp_path).filter({"label": 3}), "id")) == [0, 3]
    assert source(tmp_path, columns={"y": "label"}).table.column_names == ["__key__", "shard", "row", "y"]
    assert "label" not in source(tmp_path, columns="id").table.column_names
    assert len(source(tmp_path, [f"*.{format}", f"_temporary/**/*.{format}"])) == 5


def test_a_glob_of_parquet_manifests(tmp_path):
    write(tmp_path, "a-0-of-2.parquet", "_temporary/a-0-of-2.parquet", "a-1-of-2.parquet")
    assert len(lp.read_manifest(tmp_path / "**/*.parquet")) == 2
    (tmp_path / "a-1-of-2.parquet").unlink()
    assert len(lp.read_manifest(tmp_path / "a-0-of-2.parquet")) == 1
    with pytest.raises(lp.SampleError, match="a-1-of-2"):
        len(lp.read_manifest(tmp_path / "*.parquet"))


def test_a_stored_column_wins_over_its_folder(tmp_path):
    write(tmp_path, "id=7/a.parquet")
    assert column(lp.parquet_rows(tmp_path), "id") == [1]


@pytest.mark.parametrize("folder", ["", "train/"])
def test_a_delta_table_is_refused(tmp_path, folder):
    write(tmp_path, f"{folder}day=1/part-0.parquet", f"{folder}_delta_log/10.checkpoint.parquet")
    with pytest.raises(lp.RecipeError, match=f"{folder}_delta_log"):
        len(lp.parquet_rows(tmp_path))
    assert len(lp.parquet_rows(tmp_path, "part-*.parquet")) == 1


def test_notes_and_litter_in_a_tar_are_no_samples(tmp_path):
    names = "a.cls", "a.txt", "license.cls", "license.txt", "README.md", "x/Thumbs.db"
    write_tar(tmp_path / "0.tar", dict.fromkeys(names, b"1"))
    assert lp.tar_rows(tmp_path).table["__key__"].to_pylist() == ["0.tar::a", "0.tar::license"]


def test_a_template_names_the_column_that_is_not_utf_8(tmp_path):
    pq.write_table(pa.table({"title": pa.array([b"caf\xe9"]).view(pa.string())}), tmp_path / "a.parquet")
    with pytest.raises(lp.SampleError, match="title"):
        len(lp.parquet_rows(tmp_path).derive("name", template="{title}.png"))


def test_only_leftovers(tmp_path):
    write(tmp_path, "_temporary/a.parquet")
    with pytest.raises(lp.RecipeError, match="_temporary/a"):
        len(lp.parquet_rows(tmp_path))
    assert len(lp.parquet_rows(tmp_path / "_temporary")) == 1


def test_columns_with_the_names_that_the_table_needs(tmp_path):
    columns = {"__key__": ["a", "b"], "shard": [5, 6], "row": [9, 8], "z": [[0.0], [1.0]]}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    sample = lp.parquet_rows(tmp_path, key="__key__").load_columns().select("*", key="__key__")[1]
    assert [sample[x] for x in ("key", "stored_key", "stored_shard", "row", "shard_row", "z")] == ["b", "b", 6, 8, 1, 1]


@pytest.mark.parametrize(
    ("extension", "source"),
    [
        ("parquet", lp.parquet_rows),
        ("arrow", lp.arrow_rows),
        ("npy", lp.numpy_rows),
        ("safetensors", lp.safetensors_rows),
        ("safetensors", lp.file_rows),
        ("tar", lp.tar_rows),
    ],
)
def test_a_missing_shard_is_an_error_unless_it_is_not_asked_for(tmp_path, extension, source):
    root, glob = tmp_path / "data", f"*.{extension}"
    write(root, *(f"train-0000{n}-of-00004.{extension}" for n in (0, 1, 3)))
    with pytest.raises(lp.SampleError, match=f"train-00002-of-00004.{extension}"):
        len(source(root, glob))
    assert len(source(root, f"train-0000[01]-*.{extension}")) == 2
    lp.check(source(root, glob), num_workers=0).write(report := tmp_path / "bad.jsonl")
    assert len(source(root, glob).exclude(report)) == 3


@pytest.mark.parametrize(
    ("names", "missing"),
    [
        ("a-0-of-2 a-1-of-2", None),
        ("a-1-of-2 a-2-of-2", None),
        ("a-00000-of-00002-0123456789abcdef a-00001-of-00002-fedcba9876543210", None),
        ("part0/a-0-of-2 part1/a-1-of-2", None),
        ("rank0_shard0_of_2 rank1_shard1_of_2", None),
        ("a-2-of-2", "a-1-of-2"),
        ("shard00_of_03 shard01_of_03", "shard02_of_03"),
        ("train-0-of-2 test-1-of-2 test-0-of-2", "train-1-of-2"),
        ("train-0-of-2 test-1-of-2", "train-1-of-2"),
        ("2023/a-0-of-2 2023/a-1-of-2 2024/a-0-of-2", "2024/a-1-of-2"),
        ("a-00000-of-00002-0123456789abcdef", "a-00001-of-00002"),
    ],
)
def test_ways_to_number_a_set(tmp_path, names, missing):
    write(tmp_path, *(f"{name}.parquet" for name in names.split()))
    if missing is None:
        assert len(lp.parquet_rows(tmp_path)) == 2
    else:
        with pytest.raises(lp.SampleError, match=missing):
            len(lp.parquet_rows(tmp_path))


def image(level, format):
    Image.new("RGB", (4, 4), (level,) * 3).save(file := io.BytesIO(), format)
    return file.getvalue()


def test_a_tar_with_several_image_formats_gives_one_field(tmp_path):
    write_tar(tmp_path / "0.tar", {"a.jpg": image(10, "jpeg"), "a.txt": b"a", "b.PNG": image(20, "png"), "b.txt": b"b"})
    write_tar(tmp_path / "1.tar", {"c.webp": image(0, "webp"), "c.txt": b"c"})
    named = lp.tar_rows(tmp_path, members={"image": ["jpg", "jpeg", "png", "webp"], "txt": "txt"})
    for pipe in lp.tar_rows(tmp_path).load_file("*"), named.load_file("*"), lp.recipes.webdataset_latents(tmp_path):
        assert [(row["txt"], row["image"].max()) for row in pipe] == [("a", 10), ("b", 20), ("c", 0)]
    with pytest.raises(lp.SampleError, match="jpg or png"):
        len(lp.tar_rows(tmp_path, members={"image": ["jpg", "png"]}))
    optional = lp.tar_rows(tmp_path, members={"image": ["jpg", "png"]}, optional="image").load_image("image")
    assert [row["image"] is None for row in optional] == [False, False, True]
    with pytest.raises(lp.RecipeError, match="'gif' or 'bmp'"):
        len(lp.tar_rows(tmp_path, members={"image": ["gif", "bmp"]}))


def test_an_image_and_its_mask_stay_apart(tmp_path):
    write_tar(tmp_path / "0.tar", {"a.jpg": image(10, "jpeg"), "a.png": image(20, "png"), "b.png": image(30, "png")})
    with pytest.raises(lp.SampleError, match=r"b\.jpg"):
        len(lp.tar_rows(tmp_path))
    preferred = lp.tar_rows(tmp_path, members={"image": ["jpg", "png"]}).load_image("image")
    assert [row["image"].max() for row in preferred] == [10, 30]
