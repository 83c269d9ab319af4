"""One dtype for a whole batch, and collation arguments that must not be ignored."""

import pytest
import torch

import latentpipes as lp

from .tools import loaded, randn, whole

BF16, F32 = torch.bfloat16, torch.float32
AFTER_COLLATE = [
    lambda pipe: pipe.to_device("cpu", "bfloat16"),
    lambda pipe: pipe.map(lambda batch: batch).to_device("cpu", {"*": "bfloat16"}),
]


def ways_to_cast(samples, collate):
    """Return pipes that cast before `collate`, within it, and in the trainer."""
    early = [samples.cast("bfloat16"), samples.cast("bfloat16").map(lambda sample: sample)]
    return [*map(collate, early), *(cast(collate(samples)) for cast in AFTER_COLLATE)]


def dtypes(value):
    return {value.dtype} if isinstance(value, torch.Tensor) else {item.dtype for item in value}


@pytest.mark.parametrize("size", [1, 2, 9])
@pytest.mark.parametrize("mode", ["stack", "list", "cat"])
def test_small_values_keep_their_dtype_at_any_batch_size(size, mode):
    sample = {"z": randn(4, 2, 2), "pooled": randn(9), "box": randn(8), "t": torch.tensor(0.9987)}
    sample = {name: value[None] if mode == "cat" else value for name, value in sample.items()}
    for pipe in ways_to_cast(lp.from_dataset([sample] * size), lambda pipe: pipe.collate(mode)):
        found = {name: dtypes(value) for name, value in whole(pipe).items()}
        assert found == {"z": {BF16}, "pooled": {BF16}, "box": {F32}, "t": {F32}}


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    ("collate", "name"),
    [
        (lambda pipe: pipe.collate({"w": "pad"}), "w"),
        (lambda pipe: pipe.collate({"w": "list"}), "w"),
        (lambda pipe: pipe.collate_as({"w": "pad"}).select("t", v="w").collate(), "v"),
        (lambda pipe: pipe.select("t", v="w").collate({"v": "pad"}), "v"),
    ],
)
def test_a_field_of_varying_length_is_cast_in_every_batch(size, collate, name):
    samples = lp.from_dataset([{"w": randn(length), "t": randn(2)} for length in (2, 2, 3, 12)])
    for pipe in ways_to_cast(samples, collate):
        for batch in lp.Loader(pipe.batch(size)):
            assert (dtypes(batch[name]), dtypes(batch["t"])) == ({BF16}, {F32})


def test_packed_tokens_are_cast_however_narrow():
    samples = [{"z": randn(length, 4), "w": randn(length), "size": randn(2)} for length in (2, 3, 12)]
    pipe = lp.from_table({"n": [2, 3, 12]}).map(lambda row: samples[[2, 3, 12].index(row["n"])])
    for packed in ways_to_cast(pipe.pack(12, "n", fields=["z", "w"]), lambda pipe: pipe.collate()):
        for batch in lp.Loader(packed):
            assert [batch[name].dtype for name in ("z", "w", "size")] == [BF16, BF16, F32]


def test_a_custom_collate_function_does_not_make_timesteps_depend_on_the_batch_size():
    for size in (2, 9):
        pipe = lp.from_dataset([{"t": torch.tensor(0.9987)}] * size).collate("list")
        assert whole(pipe.map(lambda batch: (torch.stack(batch["t"]),)).cast("bfloat16"))[0].dtype == F32


@pytest.mark.parametrize("cast", [lambda pipe, x: pipe.cast(x), lambda pipe, x: pipe.to_device("cpu", x)])
def test_a_name_or_a_glob_decides_at_any_depth(cast):
    pipe = lp.from_dataset([{"t": 0.5, "fps": 29.97, "info": {"size": randn(2), "a_pose": randn(9), "z": randn(9)}}])
    batch = whole(cast(pipe, {"*": "bfloat16", "t": "bfloat16", "info.size": "float16", "*_pose": None}))
    assert (batch["t"].dtype, batch["fps"].item()) == (BF16, 29.97)
    assert [value.dtype for value in batch["info"].values()] == [torch.float16, F32, BF16]


def test_a_bare_cat_raises_for_uneven_lengths(tmp_path):
    pipe = loaded(tmp_path, [{"text": randn(length, 8)} for length in (3, 3, 5)])
    for bare in (pipe.collate("cat"), pipe.collate({"*": "cat"}), pipe.collate_as("cat")):
        with pytest.raises(lp.SampleError, match=r"002\.safetensors: text .*\{'text': 'cat'\}"):
            whole(bare)
    assert [(x.kind, x.key) for x in lp.check(bare, num_workers=0).problems] == [("shape", "002.safetensors")]
    assert whole(pipe.collate({"text": "cat"}))["text"].shape == (11, 8)


@pytest.mark.parametrize("stage", ["collate", "collate_as"])
@pytest.mark.parametrize(
    ("mode", "arguments"),
    [
        ("stack", {"pad_to": 8}),
        ("cat", {"pad_multiple": 8}),
        ("list", {"pad_dim": 1}),
        ("stack", {"pad_value": -1}),
        ({"a": "pad"}, {"pad_value": {"b": -1}}),
        ({"a": "stack"}, {"pad_to": {"a": 8}}),
    ],
)
def test_a_padding_argument_that_applies_to_nothing_raises(stage, mode, arguments):
    with pytest.raises(lp.RecipeError, match=next(iter(arguments))):
        whole(getattr(lp.from_dataset([{"a": randn(3, 2), "b": randn(3)}]), stage)(mode, **arguments))


def test_padding_arguments_reach_nested_fields_and_lists_of_numbers():
    pipe = lp.from_dataset([{"text": {"ids": ids}} for ids in ([1, 2], [], [3])])
    for stage in (pipe.collate, pipe.collate_as):
        batch = whole(stage({"text": "pad"}, pad_to={"text": 3}, pad_value={"text": 9}))
        assert batch["text"]["ids"].tolist() == [[1, 2, 9], [9, 9, 9], [3, 9, 9]]


def test_an_explicit_zero_wins_over_collate_as():
    pipe = lp.from_dataset([{"x": torch.ones(1, 1)}]).collate_as("pad", pad_to=2, pad_dim=1, pad_value=-1)
    assert whole(pipe.collate(pad_dim=0, pad_value=0))["x"].tolist() == [[[1], [0]]]


def test_keep_is_never_ignored():
    pipe = lp.from_dataset([{"pose": randn(9)}])
    with pytest.raises(lp.RecipeError, match="no field 'psoe'"):
        whole(pipe.to_device("cpu", keep="psoe"))
    with pytest.raises(lp.RecipeError, match="'pose' is in keep"):
        pipe.to_device("cpu", {"pose": "bfloat16"}, keep="pose")
    with pytest.raises(lp.RecipeError, match=r"keep.*cast"):
        lp.Loader(pipe.cast("bfloat16").to_device("cpu", keep="pose"))
