"""Sources, stages and formats written outside the library, with public names only."""

import ast
import re
import threading
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import pyarrow.compute as pc
import pytest
import torch

import latentpipes as lp
from examples.diffusion_pipe_source import DiffusionPipeItems, diffusion_pipe_cache
from examples.hdf5_format import hdf5_latents
from latentpipes.formats.registry import FORMATS
from latentpipes.pipe import STAGES
from tests.extensions import write_diffusion_pipe, write_hdf5
from tests.helpers import assert_same
from tests.stages.tools import column, metered, whole

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("name", ["diffusion_pipe_source", "hdf5_format"])
def test_an_example_is_short_and_uses_public_names(name):
    text = (ROOT / f"examples/{name}.py").read_text()
    assert len(text.splitlines()) < 40 and re.findall(r".*latentpipes.*", text) == ["import latentpipes as lp"]
    for module, used in re.findall(r"\blp\.(extend\.)?(\w+)", text):
        assert used in (lp.extend if module else lp).__all__


def test_no_code_outside_stages_names_a_stage_s_class():
    """The pipe lists them, and nothing else imports one."""
    for path in set((ROOT / "pipes").rglob("*.py")) - {ROOT / "pipes/pipe.py", *(ROOT / "pipes/stages").rglob("*")}:
        modules = [node.module or "" for node in ast.walk(ast.parse(path.read_text())) if hasattr(node, "level")]
        assert not [module for module in modules if module.split(".")[0] == "stages"], path
    assert len(STAGES) > 30


def test_the_source_gives_each_item(tmp_path):
    items = write_diffusion_pipe(tmp_path)
    assert_same(list(diffusion_pipe_cache(str(tmp_path))), items)
    table = lp.Pipe([DiffusionPipeItems(str(tmp_path))]).probe("item", "latents").table
    assert table["shape"].to_pylist() == [[4, 8, 8]] * 7 and table["__key__"][3].as_py() == "1/0"
    stages = [{"examples.diffusion_pipe_source:DiffusionPipeItems": str(tmp_path)}, {"load_torch": "item"}]
    assert lp.check({"stages": stages}, num_workers=0).ok


def test_the_format_reads_only_the_rows_of_a_batch(tmp_path):
    latents = write_hdf5(tmp_path, (50, 50), side=32)
    loader = lp.Loader(hdf5_latents(str(tmp_path)).shuffle().batch(4))
    with metered() as reading:
        batch = loader.peek()
    assert_same(batch["latents"], latents[batch["labels"]])
    assert reading.bytes == batch["latents"].nbytes + batch["labels"].nbytes


def test_the_format_serves_probe_load_file_and_check(tmp_path):
    latents = write_hdf5(tmp_path)
    rows = lp.file_rows(tmp_path).probe("shard", "latents").probe("shard", columns=["labels"])
    assert rows.table["shape"].to_pylist() == [[4, 8, 8]] * 7 and column(rows, "labels") == list(range(7))
    (tmp_path / "0.h5").rename(tmp_path / "0.unknown")  # so it is told by its first bytes
    assert_same(lp.list_files(tmp_path).load_file("path")[0]["path"]["latents"], latents[:3])
    with h5py.File(tmp_path / "1.h5", "r+") as file:
        file["latents"][1, 0, 0, 0] = np.nan
    (tmp_path / "2.h5").write_bytes((tmp_path / "2.h5").read_bytes()[:-100])
    with h5py.File(tmp_path / "3.h5", "w") as file:
        file.create_dataset("latents", data=latents[:1].numpy(), compression="gzip")
    problems = lp.check(hdf5_latents(str(tmp_path)), num_workers=0).problems
    assert [(x.kind, x.key) for x in problems] == [
        ("not_finite", "1.h5#1"),
        ("unreadable", "2.h5"),
        ("unreadable", "3.h5"),
    ]


def test_a_bad_file_leaves_h5py_usable_from_other_threads(tmp_path):
    """The collector runs on any thread, so a lock that is left to it can hang the loader."""
    with h5py.File(tmp_path / "0.h5", "w") as file:
        file.create_dataset("latents", data=np.zeros((2, 4)), compression="gzip")
    with pytest.raises(lp.SampleError, match="without chunks") as kept:
        len(hdf5_latents(str(tmp_path)))
    other = threading.Thread(target=lambda: h5py.File(tmp_path / "0.h5").close(), daemon=True)
    other.start()
    other.join(20)
    assert not other.is_alive(), kept


class Doubles(lp.extend.Format):
    endings = (".f64",)

    def read(self, file):
        return lp.extend.Ref(file, 0, torch.float64, (file.size // 8,))


def test_a_format_registered_at_run_time_reaches_spawned_workers(tmp_path, monkeypatch):
    monkeypatch.setitem(FORMATS, "doubles", None)  # so that it is removed afterwards
    lp.extend.register_format(Doubles)
    monkeypatch.setitem(FORMATS, "local", type("Local", (lp.extend.Format,), {}))  # which cannot be sent
    np.arange(3.0).tofile(tmp_path / "a.F64")
    loader = lp.Loader(lp.list_files(tmp_path).load_file("path"), num_workers=1, multiprocessing_context="spawn")
    assert [batch["path"].tolist() for batch in loader] == [[[0, 1, 2]]]
    loader.close()


def test_mistakes_in_an_extension_are_named():
    with pytest.raises(lp.RecipeError, match="are lists"):
        lp.extend.register_format(type("Odd", (lp.extend.Format,), {"endings": ".odd"}))
    with pytest.raises(lp.RecipeError, match="subclass"):
        lp.extend.register_format(Doubles())
    with pytest.raises(lp.RecipeError, match=r"context\.table"):
        len(lp.Pipe([type("Plain", (lp.extend.Source,), {"table": lambda self, context: [{"a": 1}]})()]))


@dataclass(frozen=True)
class AboveMean(lp.extend.TableStage):
    column: str

    def declare(self):
        return lp.extend.Declaration(reads=[self.column])

    def apply(self, table, context):
        values = table.column(self.column)
        return table.keep(values.to_numpy() > pc.mean(values).as_py())


@dataclass(frozen=True)
class Jitter(lp.extend.RowsStage):
    field: str

    def declare(self):
        return lp.extend.Declaration(reads=[self.field], writes=[self.field])

    def is_random(self):
        return True

    def run(self, rows):
        rows[self.field] = [value + rng.uniform() for value, rng in zip(rows[self.field], rows.rngs(), strict=True)]


def test_outside_stages_take_part_as_built_in_ones_do():
    start = lp.from_table({"n": range(6)})
    values = whole(start.then(AboveMean("n")).then(Jitter("n")))["n"]
    assert values.floor().tolist() == [3, 4, 5] and len(set(values.frac().tolist())) == 3
    with pytest.raises(lp.RecipeError, match="cannot see what jitter"):
        start.then(Jitter("n")).then(AboveMean("n"))
