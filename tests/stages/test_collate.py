"""Collation and delivery against torch's own."""

import collections

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

import latentpipes as lp
from latentpipes.execute.devices import accelerator
from tests.helpers import assert_same, numbers
from tests.stages.tools import loaded, randn, whole

Point = collections.namedtuple("Point", "x y")
RAGGED = [randn(length, 3, seed=length) for length in (2, 0, 5, 1)]
needs_no_accelerator = pytest.mark.skipif(accelerator() is not None, reason="there is an accelerator")


@pytest.fixture(params=["files", "memory"])
def pipe_of(request, tmp_path):
    return lambda samples: loaded(tmp_path, samples, "pt") if request.param == "files" else lp.from_dataset(samples)


def test_the_default_is_torch_s():
    samples = [
        {"x": randn(2, seed=n), "i": n, "f": n / 3, "b": n > 0, "s": str(n), "array": np.arange(2) + n}
        | {"nested": {"list": [randn(), randn(0, 2)], "point": Point(n, np.float32(n))}}
        for n in range(3)
    ]
    batch = whole(lp.from_dataset(samples))
    assert_same(batch, default_collate(samples))
    assert type(batch["nested"]["point"]) is Point


def test_other_values_become_lists():
    samples = [{"tags": ["a"], "text": None, "raw": b"x"}, {"tags": ["b", "c"], "text": "t", "raw": b""}]
    assert whole(lp.from_dataset(samples)) == {"tags": [["a"], ["b", "c"]], "text": [None, "t"], "raw": [b"x", b""]}


def test_modes(pipe_of):
    pipe = pipe_of([{"x": x, "t": x.T, "n": torch.tensor(len(x))} for x in RAGGED])
    lengths = torch.tensor([2, 0, 5, 1])
    assert_same(whole(pipe.drop("t").collate({"x": "cat"})), {"x": torch.cat(RAGGED), "n": lengths})
    assert_same(whole(pipe.collate("list"))["x"], RAGGED)
    batch = whole(pipe.collate("pad", pad_dim={"t": -1}, pad_value=-1).to_device(None, "bf16"))
    padded, mask = pad_sequence(RAGGED, True, -1).bfloat16(), torch.arange(5) < lengths[:, None]
    assert_same(batch, {"x": padded, "x_mask": mask, "t": padded.mT, "t_mask": mask, "n": lengths})
    batch = whole(pipe.collate("pad", pad_dim={"t": 1}, pad_value={"x": 7}).to_device(None, {"x_mask": "int64"}))
    assert_same([batch["x"], batch["t"].mT], [pad_sequence(RAGGED, True, 7), pad_sequence(RAGGED, True)])
    assert_same(batch["x_mask"], mask.long())


def test_modes_by_path_and_glob(pipe_of):
    pipe = pipe_of([{"a": {"x": x, "y": x}, "b1": [x], "c": randn(1)} for x in RAGGED])
    batch = whole(pipe.collate({"a": "list", "b*": "cat"}))
    assert_same([batch["a"][2]["y"], batch["b1"], batch["c"].shape], [RAGGED[2], [torch.cat(RAGGED)], (4, 1)])
    batch = whole(pipe.collate({"a.x": "pad", "a": "cat", "*": "list"}))
    assert_same([batch["a"]["x"], batch["a"]["y"]], [pad_sequence(RAGGED, True), torch.cat(RAGGED)])


def test_collate_as_follows_a_field_and_yields_to_collate():
    pipe = lp.from_dataset([{"a": {"x": x}, "aa": randn(1)} for x in RAGGED]).collate_as({"a.x": "cat", "aa": "list"})
    expected = ({"x": torch.cat(RAGGED)}, [randn(1)] * 4)
    assert_same(tuple(whole(pipe.rename("^", "a")).values()), expected)
    assert_same(whole(pipe.select(("a", "aa"))), expected)
    assert whole(pipe.collate({"aa": "stack"}))["aa"].shape == (4, 1)


def test_a_field_selected_twice_is_one_tensor(pipe_of):
    pipe = pipe_of([{"x": randn(2, 3)}] * 2).select("x", y={"z": ["x"]})
    for batch in (whole(pipe), whole(pipe.cast("bf16")), whole(pipe.to_device("meta", "bf16"))):
        assert batch["x"] is batch["y"]["z"][0]
    batch = whole(pipe.select("x", y="x").collate("pad", pad_dim={"y": 1}))
    assert (batch["x_mask"].shape, batch["y_mask"].shape) == ((2, 2), (2, 3))


def test_a_batch_shares_no_memory_with_the_dataset():
    x = torch.ones(2)
    for mode in ("stack", "cat", "pad", "list"):
        whole(lp.from_dataset([{"x": x}]).collate(mode))["x"][0].zero_()
    assert x.all()


@pytest.mark.parametrize(
    ("other", "mode", "kind"),
    [
        ({"x": randn(3, 3)}, "stack", "shape"),
        ({"x": randn(2, 4)}, "cat", "shape"),
        ({"x": randn(2, 4)}, "pad", "shape"),
        ({"x": randn()}, "pad", "shape"),
        ({"x": randn(2, 3).half()}, "stack", "dtype"),
        ({"x": [randn(2, 3)]}, "stack", "missing_key"),
        ({"x": randn(2, 3), "y": 1}, "stack", "missing_key"),
    ],
)
def test_samples_that_do_not_fit_are_both_named(tmp_path, other, mode, kind):
    pipe = loaded(tmp_path, [{"x": randn(2, 3)}, {"x": randn(2, 3)}, other], "pt")
    with pytest.raises(lp.SampleError, match=r"002\.pt: . is .* but .* for 000\.pt") as caught:
        whole(pipe.collate(mode))
    assert caught.value.kind == kind


def test_a_dtype_reconciles_stored_ones(pipe_of):
    pipe = pipe_of([{"a": {"x": torch.ones(9)}}, {"a": {"x": torch.ones(9).half()}}])
    for dtype in ("bf16", {"a": "bf16"}):
        assert_same(whole(pipe.to_device(None, dtype)), {"a": {"x": torch.ones(2, 9).bfloat16()}})


@pytest.mark.parametrize(
    ("chain", "message"),
    [
        (lambda pipe: pipe.collate({"tokns": "pad"}), "Did you mean 'tokens'"),
        (lambda pipe: pipe.collate({"a.y": "pad"}), "Did you mean 'a.x'"),
        (lambda pipe: pipe.collate("pad", pad_dim={"tokns": 1}), "Did you mean 'tokens'"),
        (lambda pipe: pipe.collate_as({"tokns": "pad"}), "Did you mean 'tokens'"),
        (lambda pipe: pipe.collate("pad", pad_dim=3), "no dimension 3"),
        (lambda pipe: pipe.collate("pad", pad_value=0.5), "cannot hold 0.5"),
        (lambda pipe: pipe.select("tokens", tokens_mask="a").collate("pad"), "would replace tokens_mask"),
        (lambda pipe: pipe.select(("tokens",)).collate("pad"), "needs a dict"),
        (lambda pipe: pipe.map(lambda sample: {"id": 2**63}), "id does not fit int64"),
    ],
)
def test_what_cannot_be_collated(chain, message):
    with pytest.raises(lp.PipeError, match=message):
        whole(chain(lp.from_dataset([{"tokens": torch.arange(2), "a": {"x": randn(2)}}])))


def test_the_meta_device_gets_floats_in_the_dtype():
    batch = whole(
        lp.from_dataset([{"id": 0, "noise": randn(9)}]).pin().to_device("meta", "bfloat16").select(("id", "noise"))
    )
    assert [(x.device.type, x.dtype) for x in batch] == [("meta", torch.int64), ("meta", torch.bfloat16)]


@needs_no_accelerator
def test_without_an_accelerator():
    assert_same(whole(numbers(2).pin().to_device("auto")), whole(numbers(2)))
    for device in ("cuda", "cuda:1", 0, torch.device("cuda")):
        with pytest.raises(lp.RecipeError, match="sees 0 CUDA devices"):
            lp.Loader(numbers(2).to_device(device))
