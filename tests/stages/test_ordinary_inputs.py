"""Values, photos and manifests in the forms that common programs give them."""

import json

import pytest
import torch

import latentpipes as lp

RECORDS = [{"file": "a.jpg", "caption": "a cat, big"}, {"file": "b.jpg", "caption": "a dog"}]


@pytest.mark.parametrize(
    "build",
    [
        lambda pipe: pipe.cast("bfloat16").batch(2),
        lambda pipe: pipe.cast("bfloat16").map(dict).batch(2),
        lambda pipe: pipe.batch(2).collate().cast("bfloat16"),
        lambda pipe: pipe.batch(2).to_device("cpu", "bfloat16"),
    ],
)
def test_one_dtype_spares_small_values_with_leading_dimensions_of_one(build):
    small = {"time_ids": torch.tensor([[1023.0, 771, 0, 0, 1023, 771]]), "sigma": torch.full((1, 1, 1), 0.9987)}
    pipe = lp.from_dataset([small | {"pooled": torch.ones(1, 9), "latents": torch.ones(2, 2, 2)}] * 2)
    batch = next(iter(lp.Loader(build(pipe), num_workers=0)))
    assert all(torch.equal(batch[name][0], value) for name, value in small.items())
    assert batch["pooled"].dtype == batch["latents"].dtype == torch.bfloat16


@pytest.mark.parametrize("value", [float("nan"), "NaN", "-inf", torch.tensor([1, float("nan")])])
def test_nan_and_inf_do_not_become_integers(value):
    pipe = lp.from_dataset([{"label": value}]).cast({"label": "int64"})
    with pytest.raises(lp.SampleError, match="int64"):
        pipe[0]
    with pytest.raises(lp.SampleError, match=r"label.*int64"):
        list(lp.Loader(pipe.batch(1), num_workers=0))


def test_the_cells_of_a_spreadsheet_can_be_cast(tmp_path):
    (tmp_path / "m.csv").write_text("file,ok,n\na.jpg,TRUE,1'234.5\nb.jpg,False,\u22123\n", "utf-8")
    pipe = lp.read_manifest(tmp_path / "m.csv").cast({"ok": "bool", "n": "float32"})
    assert [(x["ok"].item(), x["n"].item()) for x in pipe] == [(True, 1234.5), (False, -3)]


@pytest.mark.parametrize("name", ["IMG_1.HEIC", "IMG_1.jpg"])
def test_heic_is_a_photo_that_needs_a_plugin_and_no_clip(tmp_path, name):
    (tmp_path / name).write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(64))
    files = lp.list_files(tmp_path, "IMG*")
    for pipe in files.probe("path"), files.load_image("path"), files.load_file("path"):
        with pytest.raises(lp.SampleError, match=f"{name}.*pillow-heif"):
            pipe[0]


def test_a_csv_without_a_header_does_not_lose_its_first_record(tmp_path):
    path = tmp_path / "m.csv"
    path.write_text('a.jpg,"a cat, big"\nb.jpg,a dog\n')
    with pytest.raises(lp.SampleError, match=r"m.csv.*`names`"):
        len(lp.read_manifest(path))
    assert list(lp.read_manifest(path, names=["file", "caption"])) == RECORDS
    assert len(lp.read_manifest(path, skip_rows=0)) == 1
    path.write_text("image.path,caption\na.jpg,a cat\n")
    assert list(lp.read_manifest(path)) == [{"image.path": "a.jpg", "caption": "a cat"}]


def test_the_unicode_text_of_excel_is_a_sheet(tmp_path):
    path = tmp_path / "m.txt"
    path.write_bytes('file\tcaption\r\na.jpg\t"a cat, big"\r\nb.jpg\ta dog\r\n'.encode("utf-16"))
    assert list(lp.read_manifest(path)) == RECORDS
    assert len(lp.read_manifest(path, format="lines")) == 3
    for lines in ["a.jpg\ta cat", "b.jpg\ta dog"], ["a cat\t4k", "a dog\tfilm"]:
        path.write_text("\n".join(lines))
        assert [sample["text"] for sample in lp.read_manifest(path)] == lines


@pytest.mark.parametrize(
    ("column", "content"),
    [
        ("file", {"schema": {"fields": [{"name": "file"}, {"name": "caption"}]}, "data": RECORDS}),
        ("file", {"columns": ["file", "caption"], "index": [0, 1], "data": [list(x.values()) for x in RECORDS]}),
        ("key", {"columns": ["caption"], "index": ["a.jpg", "b.jpg"], "data": [["a cat, big"], ["a dog"]]}),
        ("key", {"caption": {"a.jpg": "a cat, big", "b.jpg": "a dog"}, "score": {"a.jpg": 1, "b.jpg": 2}}),
    ],
)
def test_the_orients_of_pandas(tmp_path, column, content):
    (tmp_path / "m.json").write_text(json.dumps(content))
    assert [{"file": x[column], "caption": x["caption"]} for x in lp.read_manifest(tmp_path / "m.json")] == RECORDS
