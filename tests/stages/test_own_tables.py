"""Users' own tables and columns, and looking at them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from PIL import Image

import latentpipes as lp
from tests.helpers import assert_same, numbers
from tests.recipes.tools import write_mds, write_shard
from tests.stages.tools import column, metered, randn, saved, touch, whole

RECORDS = [
    {"id": "a", "n": 9, "size": [1, 2]},
    {"id": "b", "n": 18, "size": [3, 4]},
    {"id": "c", "n": 12, "size": [1, 2]},
]
COLUMNS = {name: [record[name] for record in RECORDS] for name in RECORDS[0]}
TABLE = lp.from_table(RECORDS, key="id")


def frames(row):
    return (row["n"] - 1) // 4 * 4 + 1


@pytest.mark.parametrize(
    "rows",
    [
        RECORDS,
        iter(RECORDS),
        COLUMNS,
        {"id": np.array(COLUMNS["id"]), "n": np.array(COLUMNS["n"], ">i8"), "size": torch.tensor(COLUMNS["size"])},
        pa.table(COLUMNS),
        pd.DataFrame(COLUMNS, index=[7, 3, 5]),
        pd.DataFrame(COLUMNS).astype({"id": "category"}).set_index("id"),
        f"{__name__}:RECORDS",
    ],
    ids=lambda rows: type(rows).__name__,
)
def test_every_kind_of_table_gives_the_same_samples(rows):
    pipe = lp.from_table(rows, key="id")
    assert list(pipe) == RECORDS and pipe.table["__key__"].to_pylist() == ["a", "b", "c"]


def test_a_table_is_copied_and_empty_cells_are_none():
    values = np.arange(2)
    pipe = lp.from_table({"n": values})
    values[:] = 7
    assert column(pipe, "n") == [0, 1]
    assert column(lp.from_table(pd.DataFrame({"text": ["a", np.nan]})), "text") == ["a", None]
    assert list(lp.from_table([{"a": 1}, {"b": 2}])) == [{"a": 1, "b": None}, {"a": None, "b": 2}]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ("rows.csv", {}, "use read_manifest"),
        ([], {}, "no rows"),
        ({"a": [1], "b": [1, 2]}, {}, "differ in length"),
        ({"a": [1, "x"]}, {}, "values of 'a' do not fit"),
        ({"a": "text"}, {}, "must be a list"),
        ({"__key__": [1]}, {}, "cannot be called"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), {}, "one name"),
        ({"a": [1]}, {"key": "b"}, "no column 'b'"),
        ({"a": ["x", None]}, {"key": "a"}, "has no 'a'"),
        ({"f": ["x"], "o": [-1]}, {"ranges": {"f": ["o", "o"]}}, "whole numbers"),
    ],
)
def test_a_bad_table_is_refused(rows, options, message):
    with pytest.raises(lp.PipeError, match=message):
        len(lp.from_table(rows, **options))


def test_paths_count_from_the_root_and_a_state_moves_with_them(tmp_path):
    samples = [{"x": randn(2, seed=n)} for n in range(3)]
    loaders = []
    for root in (tmp_path / "a", tmp_path / "b"):
        saved(root, samples)
        rows = {"file": [Path(f"{n:03}.safetensors") for n in range(3)]}
        loaders.append(lp.Loader(lp.from_table(rows, paths="file", root=root).load_safetensors("file").select("x")))
    next(iter(loaders[0]))
    loaders[1].load_state_dict(loaders[0].state_dict())
    assert_same([batch["x"][0] for batch in loaders[1]], [sample["x"] for sample in samples[1:]])


def test_a_function_makes_a_typed_column():
    pipe = TABLE.derive("frames", fn=frames).derive("half", field="n", fn=lambda n: n / 2 if n % 2 == 0 else None)
    pipe = pipe.derive("shape", fn=lambda row: (np.int64(row["frames"]), *row["size"])).derive(
        "k", fn=lambda row: row["__key__"]
    )
    assert pipe.table.select(["frames", "half", "k"]).to_pydict() == {
        "frames": [9, 17, 9],
        "half": [None, 9, 6],
        "k": list("abc"),
    }
    assert pipe.batch(by="shape").buckets == {(17, 3, 4): 1, (9, 1, 2): 2}
    assert column(pipe.filter({"frames": {"gt": 10}}), "id") == ["b"]
    stages = [{"from_table": {"rows": RECORDS}}, {"derive": {"to": "frames", "fn": f"{__name__}:frames"}}]
    assert column(lp.load_pipe({"stages": stages}), "frames") == [9, 17, 9]


def test_a_function_s_results_widen_across_chunks_and_its_errors_name_the_sample():
    many = lp.from_table({"n": np.arange(70_000)}).derive("x", field="n", fn=lambda n: n if n < 69_999 else 0.5)
    assert many.table["x"].to_pylist()[-2:] == [69_998, 0.5]

    def refuse(row):
        if row["id"] == "b":
            raise lp.SampleError("too long")

    with pytest.raises(lp.SampleError, match=r"too long \[sample b, stage derive\]"):
        len(TABLE.derive("x", fn=refuse))
    with pytest.raises(KeyError) as caught:
        len(TABLE.derive("x", fn=lambda row: row["frames"]))
    assert "derive(x), for the sample a" in caught.value.__notes__[0]


def test_join_with_a_pipe_brings_paths_and_rows_that_load(tmp_path):
    touch(tmp_path, "texts/b.txt", "texts/a.txt", text="words")
    texts = lp.list_files(tmp_path / "texts", to="text").derive("stem", field="text", stem=True)
    with pytest.warns(lp.PipeWarning, match="Dropped 1 of 3"):
        assert (
            column(TABLE.join(texts, on="id", other_on="stem", missing="drop").load_file("text"), "text")
            == ["words"] * 2
        )
    write_shard(tmp_path / "shards/0.safetensors", [12, 9, 18])
    shards = lp.safetensors_rows(tmp_path / "shards").probe("shard", columns={"n": "labels"})
    joined = TABLE.join(shards, on="n", columns=["shard"]).load_safetensors("shard", "latents")
    assert whole(joined)["latents"][:, 0, 0, 0].tolist() == COLUMNS["n"]
    other = {"stages": [{"from_table": {"rows": {"id": list("cba"), "m": [3, 2, 1]}}}]}
    assert column(lp.load_pipe({"stages": [TABLE.stages[0], {"join": {"path": other, "on": "id"}}]}), "m") == [1, 2, 3]
    for pipe, message in [
        (lp.mix([TABLE] * 2), "Join each"),
        (TABLE.take(2), "no longer pair"),
        (TABLE, "both tables"),
    ]:
        with pytest.raises(lp.RecipeError, match=message):
            len(TABLE.join(pipe))


def test_probe_brings_small_values_and_reads_them_once(tmp_path):
    for n in range(3):
        torch.save({"latents": randn(5000), "fps": 8.0 * n, "size": {"w": torch.tensor(n)}}, tmp_path / f"{n}.pt")
        touch(tmp_path, f"{n}.json", text=json.dumps({"score": n / 2, "tags": ["x"] * n}))
        touch(tmp_path, f"{n}.txt", text=f"take {n}\n")

    def make():
        pipe = (
            lp.list_files(tmp_path, "*.pt")
            .pair("path", suffix=".json", to="json")
            .pair("path", suffix=".txt", to="txt")
        )
        return (
            pipe.probe("path", columns={"fps": "fps", "w": "size.w"})
            .probe("json", columns="*")
            .probe("txt", columns="text")
        )

    assert make().table.select(["fps", "w", "score", "tags", "text"]).to_pylist() == [
        {"fps": 8.0 * n, "w": n, "score": n / 2, "tags": ["x"] * n, "text": f"take {n}"} for n in range(3)
    ]
    with metered() as reading:
        assert len(make().filter({"score": {"ge": 0.5}})) == 2
    assert reading.bytes < 2000  # the notes
    touch(tmp_path, "0.json", text='{"score": 7.25, "tags": []}')
    assert column(make(), "score") == [7.25, 0.5, 1]
    for columns, message in [("latents", "too large"), ("fsp", "Did you mean 'fps'")]:
        with pytest.raises(lp.SampleError, match=message):
            len(lp.list_files(tmp_path, "*.pt").probe("path", columns=columns))


def test_mds_columns_enter_the_table(tmp_path):
    from streaming import MDSWriter

    with MDSWriter(
        out=str(tmp_path / "m"), columns={"width": "int", "name": "str", "z": "bytes"}, size_limit=700
    ) as writer:
        for n in range(20):
            writer.write({"width": 128 * (n % 3), "name": f"n{n}", "z": bytes(100 * (n % 3))})
    pipe = lp.mds_rows(tmp_path / "m", columns=["width", "name"]).filter({"width": {"ge": 128}}).batch(by="width")
    assert pipe.buckets == {128: 7, 256: 6} and len(set(pipe.table["shard"].to_pylist())) > 2
    assert [(x["name"], len(x["z"])) for x in pipe.load_mds(columns="z")] == [
        (f"n{n}", 100 * (n % 3)) for n in range(20) if n % 3
    ]
    write_mds(tmp_path / "a", 2)
    assert lp.mds_rows(tmp_path / "a", columns={"m": "prompt_attention_mask"}).table["m"].to_pylist() == [
        [1, 0, 0],
        [1, 1, 0],
    ]


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_rows_of_any_format(save, tmp_path):
    values = randn(5, 2)
    save(tmp_path / "a", values.numpy())
    pipe = lp.file_rows(tmp_path).load_file("shard", keys={"x": "*"}).select("x")
    assert_same(whole(pipe), {"x": values})


@pytest.mark.parametrize("name", ["a", "a.dat", "a.pt", "a.png", "a.safetensors"])
def test_probe_reads_what_a_load_stage_reads_whatever_the_ending(name, tmp_path, dataset):
    from safetensors.torch import save_file

    def save_array(path):
        with open(path, "wb") as file:
            np.savez(file, np.ones((2, 3)))

    clip = min(dataset("video_caption").rglob("*.mp4"))
    writers = [
        (lambda path: torch.save(torch.ones(2, 3), path), [2, 3]),
        (lambda path: save_file({"x": torch.ones(2, 3)}, path), [2, 3]),
        (save_array, [2, 3]),
        (lambda path: Image.new("RGB", (3, 2)).save(path, "JPEG"), [2, 3]),
        (lambda path: Image.new("RGB", (3, 2)).save(path, "BMP"), [2, 3]),
        (lambda path: path.write_bytes(clip.read_bytes()), [24, 64, 96]),
    ]
    for number, (write, shape) in enumerate(writers):
        (folder := tmp_path / str(number)).mkdir()
        write(folder / name)
        assert lp.list_files(folder).probe("path")[0]["shape"] == shape


def test_a_location_reads_bytes_and_text(tmp_path):
    (tmp_path / "a").write_bytes("кот\r\n".encode("cp1251"))
    file = lp.Location(tmp_path) / "a"
    assert (file.read_bytes(), file.read_text("cp1251")) == ("кот\r\n".encode("cp1251"), "кот\n")


def test_a_batch_can_say_which_samples_it_holds():
    pipe = lp.mix([numbers(4), numbers(3, 100)]).select("id", "__key__", "__source__", "__padding__").shuffle().batch(1)
    real = []
    for rank in range(3):
        loader = lp.Loader(pipe, rank=rank, world_size=3, num_workers=rank % 2)
        for step, batch in enumerate(loader):
            (key,) = loader.keys_at(0, step)
            assert (batch["__key__"], batch["__source__"].tolist()) == ([key.key], [key.source])
            assert batch["id"].item() == 100 * key.source + key.row
            real += batch["id"][~batch["__padding__"]].tolist()
    assert sorted(real) == [0, 1, 2, 3, 100, 101, 102]
    assert "__key__" not in numbers(1).select("*")[0]
    with pytest.raises(lp.RecipeError, match="before collate"):
        whole(numbers(2).collate().select("__key__"))


def test_a_pipe_shows_its_table_and_no_secret():
    remote = lp.from_table({"id": ["<d>"], "file": ["x.pt"]}, paths="file", root="https://me:secret@host.invalid/a")
    pipe = lp.mix([TABLE, remote], repeat=[2, 1]).batch(by="stream")
    assert pipe.table.select(["__source__", "id", "file"]).to_pylist()[2:] == [
        {"__source__": 0, "id": "c", "file": None},
        {"__source__": 1, "id": "<d>", "file": "https://***@host.invalid/a/x.pt"},
    ]
    assert pipe.buckets == {0: 6, 1: 1}
    page = pipe._repr_html_()
    assert "from_table(key=" in page and "<td>&lt;d&gt;</td>" in page and "7 samples" in page and "secret" not in page
    assert "no such folder" in lp.list_files("/nowhere")._repr_html_()


def test_preview_returns_the_sheet(dataset):
    data_dir = dataset("repa_moments")
    sheet = lp.preview("repa_moments", data_dir=data_dir, batch_size=4)
    pipe = lp.recipes.repa_moments(data_dir).shuffle().batch(4)
    assert sheet.tobytes() == lp.preview(pipe).tobytes() != lp.preview(pipe, step=1).tobytes()
    assert lp.preview(pipe, max_samples=1).width < sheet.width
