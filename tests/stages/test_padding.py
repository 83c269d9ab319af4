"""The side of padding, a sample's own mask, and padding that follows a field to its new name."""

import pytest
import torch
from torch.nn.functional import pad

import latentpipes as lp
from tests.stages.tools import loaded, randn

LENGTHS = 2, 5, 1


def padded(tensors, dim, size, side):
    def one(tensor):
        tensor = tensor.movedim(dim, -1)[..., :size]
        missing = size - tensor.shape[-1]
        return pad(tensor, (missing, 0) if side == "left" else (0, missing)).movedim(-1, dim)

    return torch.stack([one(tensor) for tensor in tensors])


def batch_of(pipe):
    return lp.Loader(pipe).peek()


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize(("options", "size"), [({}, 5), ({"pad_multiple": 4}, 8), ({"pad_to": 3, "truncate": True}, 3)])
def test_sides_and_dimensions(tmp_path, side, dim, options, size):
    texts = [randn(n, 2, 3, seed=n).movedim(0, dim).contiguous() for n in LENGTHS]
    pipe = loaded(tmp_path, [{"x": text} for text in texts], "pt").batch(3)
    arguments = options | {"pad_dim": dim, "pad_side": side}
    for batches in pipe.collate({"x": "pad"}, **arguments), pipe.collate_as({"x": "pad"}, **arguments):
        batch = batch_of(batches)
        assert torch.equal(batch["x"], padded(texts, dim, size, side))
        assert torch.equal(batch["x_mask"], padded([torch.ones(n, dtype=torch.bool) for n in LENGTHS], 0, size, side))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("mode", ["pad", {"x": "pad"}])
def test_a_sample_s_own_mask_is_padded_with_its_field(tmp_path, side, mode):
    samples = [{"x_mask": torch.arange(n)[None] % 2, "x": randn(1, n, 3, seed=n)} for n in LENGTHS]
    pipe = loaded(tmp_path, samples, "pt").select("x_mask", "x").batch(3)
    pipe = pipe.collate(mode, pad_dim=1, pad_side=side, pad_value=7)
    batch = batch_of(pipe)
    assert list(batch) == ["x_mask", "x"] and batch["x"].shape == (3, 1, 5, 3)
    assert torch.equal(batch["x_mask"], padded([sample["x_mask"] for sample in samples], -1, 5, side))
    assert not lp.check(pipe, num_workers=0).problems


def test_a_mask_of_another_length_is_an_error():
    pipe = lp.from_dataset([{"x": randn(n, 3), "x_mask": torch.ones(5)} for n in LENGTHS]).batch(3)
    with pytest.raises(lp.RecipeError, match="x_mask"):
        batch_of(pipe.collate({"x": "pad"}))


def test_the_wrong_dimension_names_pad_dim():
    with pytest.raises(lp.SampleError, match="pad_dim"):
        batch_of(lp.from_dataset([{"x": randn(4, n)} for n in LENGTHS]).batch(3).collate({"x": "pad"}))


@pytest.mark.parametrize(
    "move",
    [
        lambda pipe: pipe.choose(["a", "b"], to="x"),
        lambda pipe: pipe.choose("[ab]", to="x"),
        lambda pipe: pipe.choose([["a", "b"], ["b", "a"]], to=["y", "x"]),
        lambda pipe: pipe.choose("both", to="x"),
        lambda pipe: pipe.choose("stacked", to="x"),
        lambda pipe: pipe.rename("^a$", "x"),
        lambda pipe: pipe.sample_latent("a", "b", to="x", mode=True),
    ],
)
def test_padding_follows_a_field(move):
    sounds = [randn(4, n, seed=n) for n in LENGTHS]
    pipe = lp.from_dataset([{"a": x, "b": x, "both": [x, x], "stacked": torch.stack([x, x])} for x in sounds])
    pipe = pipe.collate_as("pad", pad_dim={"a": 1, "b": 1, "both": 1, "stacked": 2}, pad_side="left")
    batch = batch_of(move(pipe).select("x").batch(3))
    assert torch.equal(batch["x"], padded(sounds, 1, 5, "left")) and batch["x_mask"].sum(1).tolist() == list(LENGTHS)


def test_dropout_pads_the_empty_prompt_on_the_left():
    empty, pipe = randn(2, 3), lp.from_dataset([{"x": randn(5, 3), "mask": torch.ones(5, dtype=torch.int64)}])
    sample = pipe.dropout("x", 1, empty, mask="mask", pad_side="left")[0]
    assert torch.equal(sample["x"], pad(empty, (0, 0, 3, 0))) and sample["mask"].tolist() == [0, 0, 0, 1, 1]
