"""The chain itself: what it refuses, how it prints, and how it behaves as a DataPipe."""

import copy
import inspect
import os
import pickle
import re

import pytest
import torch
from torch.utils.data import ChainDataset, DataLoader, MapDataPipe, Subset, TensorDataset
from torch.utils.data.datapipes.map import SequenceWrapper
from torchdata.stateful_dataloader import StatefulDataLoader

import latentpipes as lp
from latentpipes.pipe import STAGES
from tests.helpers import assert_same, ids, numbers

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:This DataLoader will create")
FILES = lp.list_files("/nowhere", "*.pt")
LOADED = FILES.load_torch("path", ["mean", "logvar"])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: LOADED.filter(lambda row: True), "Move it before"),
        (lambda: LOADED.filter({"mean": 1}), "cannot see what load_torch"),
        (lambda: lp.mix([LOADED]).derive("x", field="mean"), "cannot see what load_torch"),
        (lambda: FILES.map(print).filter({"path": "a"}), "cannot see what map"),
        (lambda: numbers(3).filter(bool), "cannot see a dataset's items"),
        (lambda: LOADED.to_device("cpu").sample_latent(), "Move it before collate"),
        (lambda: LOADED.collate().collate(), "already collated"),
        (lambda: LOADED.to_device("cpu").pin(), "cannot follow to_device"),
        (lambda: LOADED.batch(2).batch(3), "contradicts"),
        (lambda: LOADED.then(FILES.stages[0]), "starts a pipe"),
        (lambda: LOADED.then(print), "not a stage"),
        (lambda: LOADED.then(lp.SampleStage), "not a stage"),
        (lambda: LOADED.then(lp.SampleStage()), "__call__"),
        (lambda: lp.Pipe(LOADED.stages[1:]), "starts with a source"),
        (lambda: lp.Pipe([1]), "starts with a source"),
        (lambda: lp.mix([LOADED.collate()]), "must end with samples"),
        (lambda: lp.from_dataset(iter([1])), "needs __len__"),
        (lambda: lp.from_dataset(ChainDataset([])), "needs __len__"),
        (lambda: FILES + FILES, "lp.mix"),
        (lambda: FILES.load_torch("path", kyes="x"), "Did you mean 'keys'"),
        (lambda: FILES.load_torch("path", "x", to="y"), "give a mapping"),
        (lambda: FILES.load_torch("path", slice={"dim": 0, "lenght": 1}), "Did you mean 'length'"),
        (lambda: FILES.load_torch(), "missing a required argument: 'field'"),
        (lambda: FILES.pair("path", to="x", missing="dorp"), "Did you mean 'drop'"),
        (lambda: FILES.join("a.csv", other_on="id"), "needs on"),
        (lambda: FILES.derive("x"), "either field or template"),
        (lambda: FILES.derive("x", template="{"), "derive"),
        (lambda: FILES.derive("x", field="path", hash="crc"), "hashlib"),
        (lambda: FILES.filter({"n": {"gte": 1}}), "no test 'gte'"),
        (lambda: FILES.filter({"n": {"ge": [1, 2]}}), "one value"),
        (lambda: FILES.filter("math:pi"), "a function"),
        (lambda: FILES.take(-1), "negative"),
        (lambda: FILES.split("val", 5), "between 0 and 1"),
        (lambda: FILES.batch(2.5), "whole number"),
        (lambda: FILES.batch(True), "whole number"),
        (lambda: FILES.dropout("x", 10), "between 0 and 1"),
        (lambda: FILES.choose(["a", "b"], "x", [1]), "one weight"),
        (lambda: FILES.choose(["a", "b"], "x", [1, float("inf")]), "finite"),
        (lambda: FILES.narrow("x", dim=0, length=0), "at least 1"),
        (lambda: FILES.normalize("x", std=[1, 0]), "cannot be 0"),
        (lambda: FILES.normalize("x", 1, stats_file="s.pt"), "either"),
        (lambda: FILES.sample_latent(clamp=(1, 0)), "lowest, highest"),
        (lambda: FILES.sample_latent(dtype="int8"), "must be a float"),
        (lambda: FILES.cast("bflaot16"), "Did you mean 'bfloat16'"),
        (lambda: FILES.cast("int64"), "Name the fields"),
        (lambda: FILES.select(), "name the fields"),
        (lambda: FILES.select("a", ("b",)), "list or tuple"),
        (lambda: FILES.rename("("), "rename"),
        (lambda: FILES.resize("x", 0), "size"),
        (lambda: FILES.decode_frames("path", method="unifrom"), "Did you mean 'uniform'"),
        (lambda: FILES.load_mds(shape={"x": [1]}), "have a view"),
        (lambda: FILES.collate("concat"), "Did you mean 'cat'"),
        (lambda: FILES.to_device("gpu"), "not a device"),
        (lambda: FILES.to_device(-1), "not a device"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_chain_raises_when_built(build, message):
    with pytest.raises(lp.RecipeError, match=re.escape(message)):
        build()


def test_a_pipe_is_immutable_and_order_stages_can_go_anywhere():
    fields = ["noise"]
    start = numbers(7)
    early, late = start.batch(3).shuffle().dropout(fields, 0.5), start.dropout(fields, 0.5).collate().shuffle().batch(3)
    fields.append("id")
    assert_same(list(lp.Loader(early)), list(lp.Loader(late)))
    assert len(start.stages) == 2 and sorted(ids(lp.Loader(early))) == list(range(7))


def test_printing_shows_stages_and_no_secret():
    remote = lp.list_files("s3://me:secret@bucket/x", storage_options={"key": "secret"}).map(print)
    pipe = lp.mix([LOADED, remote], proportion=[1, 2]).normalize("x", torch.ones(4)).select("a", b="x").batch(8)
    assert str(pipe).splitlines() == [
        "Pipe(",
        "  mix(proportion=[1, 2])",
        "    source 0:",
        "      list_files(root='/nowhere', pattern='*.pt')",
        "      load_torch(field='path', keys=['mean', 'logvar'])",
        "    source 1:",
        "      list_files(root='s3://***@bucket/x')",
        "      map(fn=print)",
        "  normalize(fields='x', mean=<tensor [4]>)",
        "  select('a', b='x')",
        "  batch(size=8)",
        ")",
    ]


def test_indexing_and_copying():
    pipe = numbers(4).shuffle().batch(3)
    assert isinstance(pipe, MapDataPipe) and len(pipe) == 4
    assert [pipe[index]["id"] for index in (0, -1, torch.tensor(2))] == [0, 3, 2]
    for index in (4, -5):
        with pytest.raises(IndexError):
            pipe[index]
    for other in (pickle.loads(pickle.dumps(pipe)), copy.deepcopy(pipe)):
        assert_same([other[index] for index in range(4)], list(numbers(4)))


def test_a_user_s_index_error_does_not_end_a_loop():
    with pytest.raises(IndexError):
        list(numbers(4).map(lambda n: [5, 6][n], "id"))


def test_from_any_map_style_dataset():
    assert_same(lp.from_dataset(TensorDataset(torch.arange(3)))[2], (torch.tensor(2),))
    assert list(lp.from_dataset(SequenceWrapper([{"a": 1}, {"a": 2}])).filter({"index": 1})) == [{"a": 2}]
    assert lp.from_dataset("string:digits", to="digit")[7] == {"digit": "7"}


def test_inherited_methods_give_a_pipe_or_raise():
    assert all(isinstance(pipe, lp.Pipe) for pipe in (FILES.map(print), FILES.shuffle(), FILES.batch(2)))
    for name in set(MapDataPipe.functions) - set(STAGES):
        assert name not in dir(FILES)
        with pytest.raises(AttributeError, match=r"lp\.mix"):
            getattr(FILES, name)
    with pytest.raises(AttributeError, match="Did you mean 'sample_latent'"):
        FILES.sample_latents()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stock", [DataLoader, StatefulDataLoader])
def test_a_stock_loader_takes_lambdas_and_follows_the_global_seed(stock, workers):
    pipe = numbers(6).map(lambda sample: sample).batch(2)

    def two_epochs():
        torch.manual_seed(3)
        loader = stock(pipe.samples(), 2, num_workers=workers, multiprocessing_context="fork" if workers else None)
        return [*loader, *loader]

    batches = two_epochs()
    assert ids(batches) == list(range(6)) * 2
    assert len(torch.cat([batch["noise"] for batch in batches]).unique()) == 36
    assert_same(two_epochs(), batches)
    assert_same(list(lp.Loader(pipe.samples().batch(2))), list(lp.Loader(pipe)))


@pytest.mark.parametrize("stock", [DataLoader, StatefulDataLoader])
def test_a_stock_loader_with_the_pipe_itself(stock):
    pipe = numbers(3)
    first = pipe[0]
    for loader in (stock(pipe, 3), stock(Subset(pipe, range(3)), 3)):
        batches = [*loader, *loader]
        assert ids(batches) == [0, 1, 2] * 2 and not torch.equal(batches[0]["noise"], batches[1]["noise"])
    assert_same(pipe[0], first)
    with pytest.raises(lp.RecipeError, match=r"pipe\.samples\(\)"):
        list(stock(lp.mix([numbers(3).shuffle()])))


def test_a_stock_stateful_loader_resumes():
    pipe = lp.mix([lp.from_dataset(range(9), to="id").shuffle()]).map(lambda sample: sample).samples()
    first, second = (StatefulDataLoader(pipe, 2, shuffle=True) for _ in range(2))
    next(batches := iter(first))
    second.load_state_dict(first.state_dict())
    assert ids(second) == ids(batches)


def test_every_stage_has_its_signature_and_text():
    for name, stage in STAGES.items():
        function = getattr(FILES, name, None) or getattr(lp, name)
        assert inspect.signature(function).parameters == inspect.signature(stage).parameters
        assert function.__doc__ == stage.__doc__ and not stage.__doc__.startswith(f"{stage.__name__}(")


def test_mypy_sees_the_signatures(tmp_path):
    api = pytest.importorskip("mypy.api")
    (tmp_path / "latentpipes").symlink_to(os.path.dirname(lp.__file__))
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nmypy_path = {tmp_path}\nno_site_packages = True\nignore_missing_imports = True\n"
        "follow_imports = silent\ncache_dir = /dev/null\n"  # without torch's own types, which take a minute
    )
    lines = [
        "import latentpipes as lp",
        "pipe: lp.Pipe = lp.list_files('data', to='x').load_torch('x', keys=['a']).shuffle().batch(2).map(print)",
        "pipe.dropout('a', p='high')",
        "pipe.batch(2).sample_latent(too='z')",
        "lp.read_manifest()",
    ]
    (tmp_path / "user.py").write_text("\n".join(lines))
    report = api.run(["--config-file", str(tmp_path / "mypy.ini"), str(tmp_path / "user.py")])[0]
    assert re.findall(r"user\.py:(\d+): error", report) == ["3", "4", "5"], report
