"""What the video trainers' integrations share. tests/video_trainers runs each of them in its real trainer."""

import os

import pytest

import latentpipes as lp
from latentpipes.integrations.configured import configured_loader, require_fields
from latentpipes.pipe import STAGES
from tests.helpers import assert_same, ids, numbers

REQUIRED = {"batch_size": 2, "accumulate": 3, "rank": 1, "world_size": 2}


def counted(count=24):
    return numbers(count)


def stamped(batch):
    return batch | {"pid": os.getpid(), "fields": list(batch)}


def loader_of(source=counted, options=None, **arguments):
    return configured_loader(source, options, **{"required": REQUIRED, "defaults": {}, "adapt": dict} | arguments)


def test_the_trainer_decides_the_batches():
    expected = lp.Loader(numbers(24).shuffle().batch(2), seed=5, accumulate=3, rank=1, world_size=2)
    assert_same(list(loader_of(defaults={"seed": 5, "a_param_of_another_recipe": 1})), list(expected))


def test_a_file_overrides_the_trainer_s_defaults_and_options_override_the_file(tmp_path):
    (path := tmp_path / "data.yaml").write_text(f"recipe: {__name__}:counted\nseed: 1\ncount: 12\nnoise_by: key\n")
    loader = loader_of(path, {"count": 36}, defaults={"seed": 5, "count": 48, "max_errors": 7})
    assert (loader.seed, len(loader.pipe), loader.noise_by, loader.max_errors) == (1, 36, "key", 7)


@pytest.mark.parametrize("name", REQUIRED)
def test_the_data_may_repeat_a_setting_of_the_trainer_but_not_contradict_it(name):
    assert ids(loader_of(options={name: REQUIRED[name]})) == ids(loader_of())
    with pytest.raises(lp.RecipeError, match=rf"{name}=4.* {REQUIRED[name]}"):
        loader_of(options={name: 4})


def test_a_budget_replaces_the_trainer_s_batch_size():
    rows = lp.from_table({"id": list(range(24)), "tokens": [5] * 24})
    assert {len(batch["id"]) for batch in loader_of(lambda: rows.batch(budget=20, cost="tokens"))} == {4}


@pytest.mark.parametrize("in_workers", [False, True])
def test_the_batch_is_adapted_after_the_user_s_stages_and_before_it_moves(in_workers):
    pipe = numbers(24).collate().map(lambda batch: {"z": batch["noise"]}, in_workers=in_workers)
    batch = next(iter(loader_of(lambda: pipe, {"device": "meta", "num_workers": 1}, adapt=stamped)))
    assert (batch["fields"], batch["pid"] != os.getpid(), batch["z"].is_meta) == (["z"], in_workers, True)


def test_the_trainer_s_dropout_reaches_every_source_of_a_mix_and_is_not_applied_twice():
    dropout = [STAGES["dropout"]("noise", 1.0)]
    assert not any(
        x["noise"].any() for x in loader_of(lambda: lp.mix([numbers(6), numbers(6, 6)]), sample_stages=dropout)
    )
    with pytest.raises(lp.RecipeError, match=r"p=0\.1.*p=1\.0"):
        loader_of(lambda: lp.mix([numbers(6).dropout("noise", 0.1), numbers(6, 6)]), sample_stages=dropout)


def test_a_missing_field_is_named_with_those_of_the_batch():
    with pytest.raises(lp.RecipeError, match=r"Trainer.*latents.*id.*noise"):
        loader_of(adapt=lambda batch: require_fields(batch, ["id", "latents"], "Trainer")).peek()
