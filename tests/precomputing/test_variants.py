"""Cached variants and constants, and what else an encoder may return."""

import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch

import latentpipes as lp
from latentpipes.storage.counters import IO_COUNTERS
from tests.helpers import assert_same
from tests.precomputing.tools import Counting, embed, read, run, stored, strict

CAPTIONS = [["a", "b b"], ["c c c"], ["a", "d", "e e e e"]]


def rows(captions=CAPTIONS):
    return lp.from_table([{"id": n, "x": float(n), "captions": x} for n, x in enumerate(captions)], key="id")


def same(name):
    return lambda batch: {name: batch["x"]}


def signed(sample):
    return {"x": (sample["x"] + 1) * sample["sign"]}


def noisy(x, rng):
    return x + rng.uniform()


def visits(pipe, epochs=40):
    loader = lp.Loader(pipe.shuffle().batch(3), seed=0)
    return [batch for _ in range(epochs) for batch in loader]


def test_a_cache_gives_the_batches_of_the_live_pipe(tmp_path):
    base = rows().variants({"sign": [1, -1]})
    pipe = base.select("x", "sign", "captions").map(lambda x: [x + n / 1000 for n in range(1000)], "x")
    pipe = pipe.variants(3).choose("x", to="x").variants("captions", to="caption")
    video, text = pipe.select("x", "sign"), pipe.select("caption")
    report = strict(video.batch(4), lambda batch: {"z": signed(batch)["x"]}, tmp_path / "video", num_workers=1)
    assert (report.samples, report.computed) == (3, 3 * 2 * 3)
    assert strict(text.batch(4), embed, tmp_path / "text").computed == 5
    cached = lp.recipes.precomputed([tmp_path / "video", tmp_path / "text"], columns=["sign", "caption"])
    assert len(cached) == 3 and cached.table["text_shape"].to_pylist() == [[2, 3], [3, 3], [4, 3]]
    found = visits(cached, 100)
    for ours, live in zip(found, visits(pipe, 100), strict=True):
        assert_same((ours["z"], ours["sign"], ours["caption"]), (signed(live)["x"], live["sign"], live["caption"]))
        assert ours["text_mask"].sum(1).tolist() == [len(caption.split()) for caption in live["caption"]]
    assert len({z for batch in found for z in batch["z"].tolist()}) == 18
    assert not lp.check(cached, num_workers=0).problems


def test_check_examines_every_cached_variant(out):
    strict(rows().variants({"by": [1.0, 1e6]}).select("by"), lambda batch: {"z": batch["by"]}, out)
    problems = lp.check(lp.recipes.precomputed(out, dtype={"z": "float16"}), num_workers=0).problems
    assert {(problem.key, problem.kind) for problem in problems} == {(key, "not_finite") for key in "012"}


def test_only_new_variants_are_encoded_and_prune_keeps_the_current_ones(out):
    def update(captions, **options):
        pipe = rows(captions).variants("captions", to="caption").select("caption")
        return run(pipe, encoder := Counting(embed), out, **options), encoder.seen

    update(CAPTIONS)
    report, seen = update([["b b", "a"], ["c c c", "new"], ["a", "d"]], prune=True)
    assert (report.stored, seen, report.pruned, len(stored(out))) == (2, ["new"], 1, 5)
    draws = [strict(rows().variants(n).map(noisy, "x").select("x"), same("z"), out.with_name("z")) for n in (1, 2, 4)]
    assert [report.computed for report in draws] == [3, 3, 6]


def test_a_visit_reads_one_variant(out):
    strict(
        rows().variants({"x2": [1, 2, 3, 4]}).select("x", "x2"),
        lambda x: {"z": (x["x"] * x["x2"]).expand(1, 10_000)},
        out,
    )
    assert len(stored(out)) == 12
    list(loader := lp.Loader(lp.recipes.precomputed(out).batch(3)))
    before = IO_COUNTERS.read
    list(loader)
    assert IO_COUNTERS.read - before == 3 * 80_000


@pytest.mark.parametrize("shared", [False, True])
def test_draws_are_picked_together_only_if_a_stage_is_shared(shared, tmp_path):
    pipe = rows([["a"]]).variants(2)
    strict(pipe.map(noisy, "x").select("x"), same("a"), tmp_path / "a")
    strict(pipe.map(noisy, "x", name=None if shared else "other").select("x"), same("b"), tmp_path / "b")
    pairs = {(x["a"].item(), x["b"].item()) for x in visits(lp.precomputed_rows([tmp_path / "a", tmp_path / "b"]))}
    assert len(pairs) == (2 if shared else 4) and all(a == b for a, b in pairs) == shared


@pytest.mark.parametrize(("count", "seed"), [(1, 0), (3, 0), (2, 1)])
def test_outputs_must_agree_about_the_draws_of_a_shared_stage(count, seed, tmp_path):
    strict(rows().variants(2).map(noisy, "x").select("x"), same("a"), tmp_path / "a")
    strict(rows().variants(count).map(noisy, "x").select("x"), same("b"), tmp_path / "b", seed=seed)
    with pytest.raises(lp.RecipeError, match=r"map\(noisy\).*may_differ"):
        read([tmp_path / "a", tmp_path / "b"])
    assert len(read([tmp_path / "a", tmp_path / "b"], may_differ="__draws__")) == 3


def test_a_run_on_variants_resumes_from_a_shared_table_in_workers(out, monkeypatch):
    def loader():
        pipe = lp.recipes.precomputed(out, columns="caption").filter({"id": [0, 2]}).dropout("text", 0.3, constant="no")
        return lp.Loader(pipe.shuffle(), num_workers=1)

    monkeypatch.setattr("latentpipes.plan.table_cache.LARGE", 0)
    pipe = rows().variants("captions", to="caption").select("caption")
    strict(pipe, embed, out, constants={"no": {"caption": "no"}})
    batches = (first := loader()).forever()
    next(batches)
    (second := loader()).load_state_dict(first.state_dict())
    assert_same(list(islice(second.forever(), 20)), rest := list(islice(batches, 20)))
    assert {batch["caption"][0] for batch in rest} == {*CAPTIONS[0], *CAPTIONS[2]}


def test_outputs_must_agree_about_a_variants_column(tmp_path):
    for name, signs in (("a", [1, -1]), ("b", [1, -1]), ("c", [-1, 1])):
        strict(rows().variants({"sign": signs}).map(signed), same(name), tmp_path / name)
    assert all(x["a"].equal(x["b"]) for x in visits(lp.precomputed_rows([tmp_path / "a", tmp_path / "b"])))
    with pytest.raises(lp.RecipeError, match="disagree about 'sign'"):
        read([tmp_path / "a", tmp_path / "c"])


def test_sources_of_a_mix_may_have_other_variants(out):
    mixed = lp.mix([rows([["a"]]).variants({"sign": [1, -1]}).map(signed), rows([["a"]] * 2).select("x")])
    strict(mixed.take(3), same("z"), out)
    assert {z for batch in visits(lp.precomputed_rows(out)) for z in batch["z"].tolist()} == {1, -1, 0}


@pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")
def test_a_sample_with_a_bad_variant_is_left_out_and_counts_once(out):
    pipe = rows().variants({"by": [0.0, 1.0, 2.0]}).select("x", "by")
    report = strict(pipe, lambda batch: {"z": (batch["x"] - batch["by"] + 0.5).log()}, out)
    assert [problem.key for problem in report.problems] == ["0", "1"] and list(read(out)) == ["2"]


def test_variants_must_share_a_bucket(out):
    strict(rows().variants({"n": [2, 3]}).select("n"), lambda batch: {"z": torch.ones(1, 4, int(batch["n"]))}, out)
    with pytest.raises(lp.RecipeError, match=r"variants of 0 differ in the shape of 'z'.*pad"):
        read(out)
    assert {tuple(batch["z_mask"].shape) for batch in visits(lp.precomputed_rows(out, pad="z"))} == {(3, 2), (3, 3)}


DRAWING = {
    "torch": lambda x: x + torch.rand(()).item(),
    "numpy": lambda x: x + np.random.rand(),
    "python": lambda x: x + random.random(),
    "rng": noisy,
}


@pytest.mark.parametrize("kind", DRAWING)
def test_a_function_that_draws_needs_variants(kind, out):
    def drawn(pipe):
        return pipe.map(DRAWING[kind], "x").select("x")

    for pipe in (drawn(rows()), drawn(rows().variants({"flip": [False, True]}))):
        with pytest.raises(lp.RecipeError, match=r"map\(.*every epoch.*variants\(n\)"):
            strict(pipe, same("z"), out)
    with pytest.raises(lp.RecipeError, match="before collate"):
        strict(rows().select("x").collate().map(DRAWING[kind], "x"), same("z"), out)
    assert not stored(out)
    assert strict(drawn(rows()).variants(1), same("z"), out).computed == 3
    assert strict(drawn(rows().variants(3)), same("z"), out).computed == 6
    assert len({result["z"].item() for *_, result in stored(out)}) == 9
    assert strict(rows().map(DRAWING[kind], "id").select("x"), same("z"), out.with_name("unused")).computed == 3


class Drawing:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return {"x": torch.rand(())}


@pytest.mark.parametrize("pipe", [lp.from_dataset(Drawing()), rows().take(2).map(noisy, "x").select("x")])
def test_variants_at_the_end_serve_a_dataset_or_a_recipe(pipe, out):
    strict(pipe.variants(3), same("z"), out)
    assert len({z for batch in visits(lp.precomputed_rows(out)) for z in batch["z"].tolist()}) == 6


def test_a_constant_replaces_a_result_and_has_its_encoders_version(out):
    def update(version, length=1, **options):
        def encode(batch):
            return {"text": [torch.full((len(x.split()) + 1, 2), float(version)) for x in batch["caption"]], "n": 1}

        pipe = rows().variants("captions", to="caption").select("caption")
        return strict(
            pipe, encode, out, version=version, constants={"empty": {"caption": "a " * (length - 1)}}, **options
        )

    def dropped(**options):
        return lp.Loader(lp.recipes.precomputed(out, **options).dropout("text", 1.0, constant="empty").batch(3)).peek()

    assert [update("1").constants, update("1", prune=True).constants] == [["empty"], []]
    assert_same(dropped()["text"], torch.ones(3, 1, 2))
    update("2")
    report = update("2", length=2)
    assert (report.constants, report.computed, report.superseded) == (["empty"], 0, 7)
    assert_same((dropped()["text"], dropped(version="1")["text"]), (torch.full((3, 2, 2), 2.0), torch.ones(3, 1, 2)))
    lengths = Counter(
        n
        for x in visits(lp.recipes.precomputed(out, version="1").dropout("text", 0.5, constant="empty"))
        for n in x["text_mask"].sum(1).tolist()
    )
    assert 40 < lengths[1] < 80 and set(lengths) == {1, 2, 3, 4, 5}
    with pytest.raises(lp.RecipeError, match=r"no such constant\. Did you mean 'empty'"):
        lp.recipes.precomputed(out).dropout("text", 0.1, constant="emtpy")[0]


@pytest.mark.parametrize("workers", [0, 1])
def test_kept_fields_are_stored_and_never_reach_the_encoder(workers, out):
    def described(sample):
        number = sample["id"]
        return {
            "x": sample["x"],
            "title": f"take {number}",
            "size": {"crop": (number, 2)},
            "mask": torch.ones(2) * number,
        }

    def update(fps):
        table = lp.from_table({"id": [0, 1], "x": [0.0, 1.0], "fps": [24, fps]}, key="id")
        pipe = table.map(described).batch(2)
        return strict(pipe, lambda batch: batch, out, keep=["fps", "title", "size", "mask"], num_workers=workers)

    assert [update(fps).computed for fps in (25, 30)] == [2, 1]
    expected = {"x": torch.tensor([0.0, 1]).double(), "fps": torch.tensor([24, 30]), "title": ["take 0", "take 1"]}
    expected |= {"size": {"crop": torch.tensor([[0, 2], [1, 2]])}, "mask": torch.tensor([[0.0, 0], [1, 1]])}
    assert_same(lp.Loader(lp.recipes.precomputed(out).batch(2)).peek(), expected)
    with pytest.raises(lp.RecipeError, match="no field 'fsp'"):
        strict(rows().select("x"), same("z"), out.with_name("other"), keep="fsp")


def test_a_kept_field_has_its_last_value_even_if_it_is_dropped_or_read(out):
    def update(fps):
        table = lp.from_table({"id": [0], "x": [2.0], "fps": [fps]}, key="id").variants({"sign": [1, -1]})
        pipe = table.map(lambda fps: fps * 2, "fps").select("x")
        strict(pipe, lambda batch: {"z": batch["x"] * 3, "n": np.int64(7)}, out, keep=["fps", "sign", "x"])
        cached = lp.precomputed_rows(out).select("z", "n", "x", "fps", "sign")
        return {tuple(x.item() for x in batch.values()) for batch in visits(cached)}

    for fps in (12, 15):
        assert update(fps) == {(6, 7, 2, 2 * fps, sign) for sign in (1, -1)}


def test_dropout_is_not_cached_with_the_draws_of_another_stage(out):
    with pytest.raises(lp.RecipeError, match=r"dropout.*constants"):
        strict(rows().variants(4).map(noisy, "x").dropout("x", 0.1).select("x"), same("z"), out)
    assert strict(rows().variants(1).dropout("x", 0.1).select("x"), same("z"), out).computed == 3


@pytest.mark.parametrize("size", [1, 3])
def test_numbers_nested_dicts_and_none_come_back(size, out):
    def result(n):
        audio = None if n % 2 == 0 else {"mean": torch.full((2, n), float(n)), "rate": 16_000}
        return {
            "video": {"mean": torch.full((2, 2), float(n))},
            "audio": audio,
            "score": n + 0.5 if n else 0,
            "none": None,
        }

    def encode(batch):
        results = [result(n) for n in batch["id"].tolist()]
        lists = {name: [x[name] for x in results] for name in ("audio", "score")}
        return {"video": {"mean": torch.stack([x["video"]["mean"] for x in results])}, **lists, "none": None}

    pipe = lp.from_table({"id": range(5)}, key="id").batch(size)
    strict(pipe, encode, out, shard_size=1 if size == 1 else "1MB")
    assert_same(read(out), {str(n): result(n) for n in range(5)})
    silent, sounding = sorted(lp.Loader(lp.recipes.precomputed(out).batch(5)), key=lambda batch: batch["score"][0])
    assert silent["audio"] == [None] * 3 and silent["score"].tolist() == [0, 2.5, 4.5]
    assert sounding["audio"]["mean"].shape == (2, 2, 3) and sounding["audio"]["mean_mask"].sum(1).tolist() == [1, 3]
    strict(pipe.take(4), encode, out, prune=True, accept_removals=True)
    assert_same(read(out, keys=["audio", "score"])["3"], {name: result(3)[name] for name in ("audio", "score")})


def test_a_kept_field_keeps_its_padding_and_may_be_nan(out):
    table = lp.from_table({"x": [1.0, 2.0], "tokens": [[1], [2, 3]], "score": [float("nan"), 1.0]})
    strict(table.batch(2).collate({"tokens": "pad"}), lambda batch: batch, out, keep=["tokens", "score"])
    batch = lp.Loader(lp.recipes.precomputed(out).batch(2)).peek()
    assert (
        batch["tokens"].tolist() == [[1, 0], [2, 3]] and batch["tokens_mask"].sum() == 3 and batch["score"][0].isnan()
    )


@pytest.mark.parametrize(
    ("shapes", "pad", "padded"),
    [
        ([(8, 5), (8, 7)], None, [(2, 8, 7)]),
        ([(5, 8), (7, 8)], None, [(2, 7, 8)]),
        ([(1, 5), (2, 7)], None, [(1, 1, 5), (1, 2, 7)]),
        ([(2, 5, 3), (2, 7, 3)], "z", [(2, 2, 7, 3)]),
        ([(8, 5), (8, 7)], {"z": 0}, [(1, 8, 5), (1, 8, 7)]),
    ],
)
def test_lists_are_padded_along_the_dimension_that_varies(shapes, pad, padded, out):
    strict(lp.from_table({"n": [0, 1]}), lambda batch: {"z": [torch.ones(shapes[n]) for n in batch["n"]]}, out)
    assert sorted(x["z"].shape for x in lp.Loader(lp.recipes.precomputed(out, pad=pad).batch(2))) == padded


def test_paths_can_be_loaded_and_weights_hold_after_caching(tmp_path, out):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "0.txt").write_text(name)
    a, b = (lp.from_table({"file": ["0.txt"], "x": [1.0], "n": [3]}, paths="file", root=tmp_path / x) for x in "ab")
    for folder, pipe, texts in ((out, a.weight("n"), "aaa"), (tmp_path / "mixed", lp.mix([a.weight("n"), b]), "aaab")):
        strict(pipe.select("x"), same("z"), folder)
        cached = lp.recipes.precomputed(folder, columns="file").load_file("file")
        assert sorted(batch["file"][0] for batch in lp.Loader(cached)) == list(texts)
        assert not lp.check(lp.recipes.precomputed(folder), num_workers=0).problems
    assert len(lp.recipes.precomputed(out, weights=False)) == len(lp.recipes.precomputed(out).weight("x")) == 1
