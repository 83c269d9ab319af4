"""Dropout to a tensor, defaults, choices, padding and exempt fields, against plain torch."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import pad

import latentpipes as lp
from tests.helpers import assert_same
from tests.stages.tools import loaded, manifest, metered, randn, saved, whole

EMPTY, EMPTY_MASK = randn(6, 4, seed=99), torch.tensor([1, 1, 0, 0, 0, 0])
TEXTS = [{"text": randn(6, 4, seed=n).bfloat16(), "mask": torch.arange(6) <= n % 6} for n in range(20)]


def one(**fields):
    return lp.from_dataset([fields])


@pytest.mark.parametrize("form", ["value", "numpy", "file", "keys", "yaml"])
def test_dropout_to_the_empty_prompt_hits_the_samples_that_zeros_would(tmp_path, form):
    pipe, empty = loaded(tmp_path / "data", TEXTS), {"text": EMPTY[None], "mask": EMPTY_MASK[None]}
    save_file(empty | {"other": torch.ones(1)}, tmp_path / "empty.safetensors")
    torch.save({"y": [EMPTY], "y_mask": [EMPTY_MASK]}, tmp_path / "empty.pt")
    arguments = {
        "value": {"value": empty},
        "numpy": {"value": {name: x.numpy() for name, x in empty.items()}},
        "yaml": {"value": {name: x.tolist() for name, x in empty.items()}},
        "file": {"file": tmp_path / "empty.safetensors"},
        "keys": {"file": tmp_path / "empty.pt", "keys": {"text": "y.0", "mask": "y_mask.0"}},
    }[form]
    dropped = pipe.dropout(["text", "mask"], 0.5, **arguments, report="hit")
    hits = ~whole(pipe.dropout(["text", "mask"], 0.5))["mask"][:, 0]
    expected = whole(pipe) | {"hit": hits}
    expected["text"][hits], expected["mask"][hits] = EMPTY.bfloat16(), EMPTY_MASK.bool()
    assert 0 < hits.sum() < 20
    assert_same(whole(dropped), expected)
    assert not lp.check(dropped.select("text", "hit"), num_workers=0).problems


def test_what_is_dropped_is_not_read_and_the_value_is_never_changed(tmp_path):
    value = torch.ones(100_000)
    pipe = loaded(tmp_path, [{"x": randn(100_000)}] * 2).dropout("x", 1, value)
    with metered() as read:
        batch = whole(pipe.map(lambda x: x.add_(1), "x"))
    assert read.bytes < 50_000 and (batch["x"] == 2).all() and (value == 1).all()


def test_a_short_value_gets_a_mask_that_matches(tmp_path):
    torch.save({"prompt_embeds": EMPTY[None, :2]}, tmp_path / "empty.pt")
    pipe = lp.from_dataset(TEXTS[4:5]).dropout("text", 1, file=tmp_path / "empty.pt", mask="mask")
    assert_same(pipe[0], {"text": pad(EMPTY[:2], (0, 0, 0, 4)).bfloat16(), "mask": EMPTY_MASK.bool()})
    batched = one(text=randn(1, 6, 4), mask=torch.ones(1, 6, dtype=int)).dropout("text", 1, EMPTY[:2], mask="mask")
    assert_same(batched[0], {"text": pad(EMPTY[None, :2], (0, 0, 0, 4)), "mask": EMPTY_MASK[None]})
    ragged = lp.from_dataset([{"text": randn(3 + n % 3, 4)} for n in range(12)]).dropout(
        "text", 0.5, EMPTY[:2], report="hit"
    )
    batch = whole(ragged.collate("pad"))
    assert batch["text_mask"].sum(1).tolist() == [2 if hit else 3 + n % 3 for n, hit in enumerate(batch["hit"])]
    assert_same(batch["text"][batch["hit"]][0, :2], EMPTY[:2])


def test_dropout_follows_nesting_and_gives_each_field_its_value():
    pipe = one(emb={"context": [randn(6, 4)], "n": 3}, label=3, caption="cat")
    values = {"emb": {"context": [EMPTY], "n": 0}, "label": torch.tensor(1000), "caption": "<none>"}
    assert_same(pipe.dropout("*", 1, values)[0], values | {"label": 1000})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"value": randn(5, 3)}, r"text is \[6, 4\].*\[5, 3\]"),
        ({"value": randn(2, 6, 4)}, r"text is \[6, 4\].*\[2, 6, 4\]"),
        ({"value": {"txet": EMPTY}}, "value for 'txet'"),
        ({"value": EMPTY, "file": "a.pt"}, "either value or file"),
        ({"keys": {"text": "a"}}, "keys are for a file"),
        ({"mask": "mask"}, "mask needs a tensor"),
        ({"fields": "mask", "value": randn(6)}, "does not fit torch.bool"),
    ],
)
def test_a_value_that_cannot_fit_raises_before_any_sample_is_hit(arguments, message):
    with pytest.raises(lp.RecipeError, match=message):
        lp.from_dataset(TEXTS).dropout(**{"fields": "text", "p": 1e-9} | arguments)[0]


def test_no_sample_is_blamed_for_the_value(tmp_path):
    with pytest.raises(lp.RecipeError, match=r"text is .* \[2, 4\]"):
        lp.Loader(
            lp.from_dataset(TEXTS).dropout("text", 0.5, EMPTY[:2]).cast("fp16").batch(20), on_error="replace"
        ).peek()
    save_file({"a": EMPTY, "b": EMPTY_MASK}, tmp_path / "e.safetensors")
    with pytest.raises(lp.RecipeError, match=r"e\.safetensors.*no key 'text'.*`keys`"):
        lp.from_dataset(TEXTS).dropout(["text", "mask"], 0.1, file=tmp_path / "e.safetensors")[0]


def test_defaults(tmp_path):
    torch.save(EMPTY, tmp_path / "empty.pt")
    pipe = one(z=randn(4, 2, 3).half(), none=None)
    for arguments, expected in [
        ({"like": "z"}, torch.zeros(4, 2, 3).half()),
        ({"value": True, "like": "z", "shape": [-1], "dtype": "bool"}, torch.ones(3, dtype=bool)),
        ({"value": 2, "shape": [2]}, torch.full([2], 2.0)),
        ({"file": tmp_path / "empty.pt", "dtype": "bf16"}, EMPTY.bfloat16()),
        ({"value": np.arange(2)}, torch.arange(2)),
        ({"value": [512, 512]}, [512, 512]),
        ({"value": ""}, ""),
    ]:
        assert_same(
            pipe.fill_missing(["none", "new", "z"], **arguments)[0], pipe[0] | {"none": expected, "new": expected}
        )
    for wrong in ({"fields": "x*"}, {"fields": "x", "shape": [-1]}, {"fields": "x", "like": "z", "shape": [-1] * 4}):
        with pytest.raises(lp.RecipeError, match="fill_missing"):
            pipe.fill_missing(**wrong)[0]


def test_a_default_for_a_source_without_the_field():
    pipe = lp.mix([one(x=1, label=5), one(x=2)]).fill_missing("label", 1000)
    assert sorted(zip(*(x.tolist() for x in whole(pipe).values()), strict=True)) == [(1, 5), (2, 1000)]


def test_choose_among_a_list_column(tmp_path):
    text = '{"c": ["a0", "a1", "a2"]}\n{"c": ["b0"]}\n{"c": "c0"}\n' * 300
    batch = whole(manifest(tmp_path, text, "m.jsonl").choose("c", to="c", report="n"))
    assert batch["c"] == [f"{letter}{n}" for letter, n in zip("abc" * 300, batch["n"].tolist(), strict=True)]
    assert all(75 < count < 125 for count in batch["n"][::3].bincount(minlength=3))
    assert set(whole(lp.from_dataset([{"c": ["x", "y"]}] * 30).choose("c", "c", [0, 1]))["c"]) == {"y"}


@pytest.mark.parametrize("form", ["keys", "lists", "rows"])
def test_one_draw_serves_several_fields_whatever_else_is_in_the_batch(tmp_path, form):
    def sample(count):
        own = {"e": torch.arange(count).float()[:, None].repeat(1, 20_000), "m": torch.arange(count)[:, None]}
        if form == "keys":
            return {f"{name}{n}": row.clone() for name, x in own.items() for n, row in enumerate(x)}
        return own if form == "rows" else {name: list(x) for name, x in own.items()}

    pipe = loaded(tmp_path, [sample(1 + n % 4) for n in range(12)], "pt")
    pipe = pipe.choose(["e*", "m*"] if form == "keys" else ["e", "m"], to=["text", "mask"])
    with metered() as read:
        batch = whole(pipe)
    assert read.bytes < 12 * 100_000 and set(batch) == {"text", "mask"} and batch["mask"].max() > 1
    assert_same(batch["text"][:, :1].long(), batch["mask"])
    assert_same(batch["mask"], torch.stack([own["mask"] for own in pipe]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("none", "x"), "no 'none' to choose from"),
        (("z*", "x"), r"no 'z\*' to choose from"),
        ((["a", "b"], ["x", "y"]), "2 of 'a' and 1 of 'b'"),
        (("a", "x", [1, 1, 1]), "for 3 weights"),
        ((["a", "b"], ["x"]), "one entry for each name"),
    ],
)
def test_what_cannot_be_chosen_from(arguments, message):
    with pytest.raises(lp.PipeError, match=message):
        one(a=[1, 2], b=[1], none=[]).choose(*arguments)[0]


def test_reports_say_what_was_done_and_change_no_draw(tmp_path):
    files = saved(tmp_path, [{"a": torch.arange(9), "b": -torch.arange(9)}] * 12)
    window = {"dim": 0, "length": 2, "start": "random"}
    pipe = files.load_safetensors("path")
    batch = whole(pipe.choose(["a", "b"], "x", report="n").narrow("x", **window, report="at"))
    assert_same(batch["x"], whole(pipe.choose(["a", "b"], "x").narrow("x", **window))["x"])
    assert_same(batch["x"][:, 1], (batch["at"] + 1) * (1 - 2 * batch["n"]))
    sliced = whole(files.load_safetensors("path", "a", slice=window | {"report": "at"}))
    assert_same(sliced["a"][:, 0], sliced["at"])
    assert pipe.narrow("a", dim=0, length=2, start=-3, report="at")[0]["at"] == 6


@pytest.mark.parametrize("stage", ["collate", "collate_as"])
@pytest.mark.parametrize(
    ("arguments", "length"),
    [
        ({"pad_to": 7}, 7),
        ({"pad_to": {"x": 5}}, 5),
        ({"pad_multiple": 4}, 8),
        ({"pad_multiple": 5}, 5),
        ({"pad_multiple": 4, "pad_to": 6}, 6),
        ({"pad_multiple": 3, "pad_to": 60}, 6),
        ({"pad_to": 3, "truncate": True}, 3),
    ],
)
def test_padding_to_a_length_or_a_multiple(tmp_path, stage, arguments, length):
    values = [randn(2, n) for n in (2, 0, 5)]
    pipe = getattr(loaded(tmp_path, [{"x": x} for x in values]), stage)("pad", pad_dim=1, pad_value=-1, **arguments)
    expected = torch.stack([pad(x, (0, length - x.shape[1]), value=-1) for x in values])
    assert_same(whole(pipe), {"x": expected, "x_mask": expected[:, 0] != -1})


def test_a_recipe_s_padding_follows_its_field_and_yields_to_collate():
    pipe = one(x=randn(2, 3)).collate_as({"x": "pad"}, pad_dim=1, pad_to=4).select(y={"z": "x"})
    assert whole(pipe)["y"]["z"].shape == (1, 2, 4) and whole(pipe.collate(pad_to=9))["y"]["z_mask"].shape == (1, 9)
    assert whole(one(x=randn(2)).collate(pad_to={"x": 3}))["x_mask"].tolist() == [[True, True, False]]
    with pytest.raises(lp.RecipeError, match=r"pad_to.*no field is padded"):
        whole(one(x=randn(2)).collate(pad_to=3))


def test_a_sample_that_is_too_long_is_named(tmp_path):
    pipe = loaded(tmp_path, [{"x": randn(2)}, {"x": randn(5)}]).collate("pad", pad_to=4)
    with pytest.raises(lp.SampleError, match=r"001\.safetensors: x has the length 5.*truncate=True"):
        whole(pipe)
    assert [(x.kind, x.key) for x in lp.check(pipe, num_workers=0).problems] == [("shape", "001.safetensors")]


@pytest.mark.parametrize(
    ("chain", "mode"),
    [
        (lambda pipe, keep: pipe.to_device(None, "bf16", keep=keep), "stack"),
        (lambda pipe, keep: pipe.to_device(None, "bf16", keep=keep), "list"),
        (lambda pipe, keep: pipe.map(lambda batch: batch).to_device(None, "bf16", keep=keep), "stack"),
        (lambda pipe, keep: pipe.cast({"*": "bf16"} | dict.fromkeys(keep)), "stack"),
    ],
)
def test_kept_fields_are_not_rounded(chain, mode):
    t, n = torch.full((9,), 0.9987), torch.tensor([1023])
    pipe = one(z=t, t=t, size_a=t, n=n, info={"fps": t, "z": t})
    expected = {"z": t.bfloat16(), "t": t, "size_a": t, "n": n, "info": {"fps": t, "z": t.bfloat16()}}
    assert_same(whole(chain(pipe.collate(mode), ["t", "size_*", "info.fps"])), whole(one(**expected).collate(mode)))
    assert_same(whole(chain(one(x=t).select(("x", "x")).collate(), ["1"])), (t[None].bfloat16(), t[None]))
    with pytest.raises(lp.RecipeError, match="no field 'tt'"):
        whole(chain(pipe.collate(), ["tt"]))


def test_a_name_with_a_dot_is_not_inside_another_field():
    sample = one(**{"npy": torch.ones(1), "npy.gz": torch.ones(1)}).cast({"npy": "float16"})[0]
    assert [x.dtype for x in sample.values()] == [torch.float16, torch.float32]


def test_all_of_it_works_from_yaml_in_a_worker_and_resumes(tmp_path):
    samples = [{f"text{k}": randn(2 + k, 4, seed=n) for k in range(1 + n % 3)} for n in range(9)]
    saved(tmp_path / "data", [own | ({"t": torch.tensor([0.9987])} if len(own) > 1 else {}) for own in samples])
    save_file({"empty": EMPTY[:1]}, tmp_path / "empty.safetensors")
    (tmp_path / "data.yaml").write_text(f"""
        stages:
          - list_files: {{root: {tmp_path}/data}}
          - load_safetensors: path
          - choose: {{fields: "text*", to: text}}
          - dropout: {{fields: text, p: 0.4, file: {tmp_path}/empty.safetensors}}
          - fill_missing: {{fields: t, value: 0.5, shape: [1]}}
          - collate_as: {{mode: {{text: pad}}, pad_multiple: 4}}
        dtype: {{"*": bfloat16, t: null}}
        batch_size: 3
    """)
    first, resumed = (lp.load_recipe(tmp_path / "data.yaml", num_workers=count) for count in (0, 1))
    batches = iter(first)
    next(batches)
    resumed.load_state_dict(first.state_dict())
    assert_same(list(resumed), rest := list(batches))
    assert {(x["text"].dtype, x["text"].shape, x["t"].dtype) for x in rest} == {
        (torch.bfloat16, (3, 4, 4), torch.float32)
    }
