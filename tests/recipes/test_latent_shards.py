import json

import pytest
import torch

import latentpipes as lp
from tests.helpers import assert_same
from tests.plain import LatentShards
from tests.recipes.tools import plain_batch, whole, write_shard

NAME = "latent_shards"


def write(folder, *names, **options):
    """Shard n has the labels 10n and 10n + 1."""
    for number, name in enumerate(names):
        write_shard(folder / f"{name}.safetensors", [10 * number, 10 * number + 1], **options)


def shards_read(folder, **options):
    return [label // 10 for label in whole(NAME, folder, **options)[1].tolist()[::2]]


def index(folder, shards, samples):
    (folder / "dataset_index.json").write_text(json.dumps({"num_shards": shards, "total_samples": samples}))


@pytest.mark.parametrize(
    ("names", "read"),
    [
        (["latents_shard00_of_01", "latents_rank00_shard000", "my_latents"], [0]),
        (["latents_rank00_shard000", "latents_rank01_shard000", "my_latents"], [0, 1]),
        (["a_latents", "latents", "latents_flip", "latents_flip_shard00_of_02", "model"], [0, 1]),
    ],
)
def test_one_family_of_names_is_read_and_the_rest_are_named(names, read, tmp_path):
    write(tmp_path, *names)
    others = [f"{name}.safetensors" for name in names[len(read) :]]
    with pytest.raises(lp.RecipeError, match="ignore=") as caught:
        shards_read(tmp_path)
    assert all(name in str(caught.value) for name in others)
    assert shards_read(tmp_path, ignore=others) == read


def test_use_all_shards_false_keeps_the_first(tmp_path):
    write(tmp_path / "a", "latents_shard01_of_02", "latents_shard00_of_02")
    index(tmp_path / "a", 2, 4)
    write(tmp_path / "b", "latents_rank01_shard000", "latents_rank00_shard001", "latents_rank00_shard000")
    assert [shards_read(tmp_path / folder, use_all_shards=False) for folder in "ab"] == [[1], [2]]


def test_leftovers_of_another_run_are_an_error_that_names_both(tmp_path):
    write(tmp_path, "latents_shard00_of_01", "latents_shard00_of_02", "latents_shard01_of_02")
    with pytest.raises(lp.RecipeError, match=r"_of_01.*_of_02"):
        whole(NAME, tmp_path)


def test_total_size_limits_the_rows_and_cannot_exceed_them(tmp_path):
    write_shard(tmp_path / "latents.safetensors", range(5), total_size=3)
    assert whole(NAME, tmp_path)[1].tolist() == [0, 1, 2]
    write_shard(tmp_path / "latents.safetensors", range(5), total_size=6)
    with pytest.raises(lp.SampleError, match=r"latents\.safetensors.*total_size=6.*5 rows"):
        whole(NAME, tmp_path)


def test_a_missing_shard_is_an_error_unless_it_is_ignored(tmp_path):
    write(tmp_path / "a", "latents_shard00_of_03", "latents_shard02_of_03")
    with pytest.raises(lp.RecipeError, match=r"latents_shard01_of_03.*ignore="):
        shards_read(tmp_path / "a")
    assert shards_read(tmp_path / "a", ignore="*shard01_*") == [0, 1]
    write(tmp_path / "b", "latents_rank00_shard000", "latents_rank02_shard000")
    for folder, cause in (("a", "latents_shard01_of_03"), ("b", r"dataset_index\.json.*3 shards")):
        index(tmp_path / folder, 3, 4)
        with pytest.raises(lp.SampleError, match=cause):
            lp.load_recipe(NAME, data_dir=tmp_path / folder)


@pytest.mark.parametrize(("stated", "fits"), [(7, False), (6, True), (4, True), (3, False)])
def test_rows_may_exceed_the_index_by_fewer_than_the_shards(stated, fits, tmp_path):
    write(tmp_path, *(f"latents_shard0{number}_of_03" for number in range(3)))
    index(tmp_path, 3, stated)
    if fits:
        assert shards_read(tmp_path) == [0, 1, 2]
    else:
        with pytest.raises(lp.SampleError, match=f"{stated} samples, and there are 6"):
            lp.load_recipe(NAME, data_dir=tmp_path, limit=2)


def test_features_come_in_numeric_order_if_there_are_any_and_they_are_wanted(tmp_path):
    write(tmp_path / "a", "latents", features=12)
    write(tmp_path / "b", "latents")
    assert [int(tensor[0, 0, 0]) for tensor in whole(NAME, tmp_path / "a")[2]] == list(range(12))
    bare = plain_batch(LatentShards(tmp_path / "b"))
    assert_same(whole(NAME, tmp_path / "b"), bare)
    assert_same(whole(NAME, tmp_path / "a", use_encoder_features=False), bare)
    assert_same(whole(NAME, tmp_path / "a", as_pair=True), bare[:2])


def test_flip_and_label_dropout_are_drawn_apart_for_each_sample(tmp_path):
    write_shard(tmp_path / "latents.safetensors", range(1, 2001), flip=True)
    latents, labels, _ = whole(NAME, tmp_path, flip=True, label_dropout=0.2, num_classes=5000)
    stored, flipped, dropped = torch.arange(1, 2001), latents[:, 0, 0, 0] < 0, labels == 5000
    assert torch.equal(latents.abs(), stored.view(-1, 1, 1, 1).expand_as(latents).float())
    assert_same(labels[~dropped], stored[~dropped])
    shares = [float(mask.float().mean()) for mask in (flipped, dropped, flipped & dropped)]
    assert shares == pytest.approx([0.5, 0.2, 0.1], abs=0.035)


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_latent_norm_and_multiplier(dtype, copy_of, tmp_path):
    root = copy_of(NAME)
    stats, stored = torch.load(root / "latents_stats.pt"), plain_batch(LatentShards(root))[0]
    rounded = getattr(torch, dtype or "float32")
    expected = ((stored - stats["mean"]) / stats["std"] * 0.7).to(rounded)
    options = {"latent_multiplier": 0.7, "dtype": dtype}
    assert_same(whole(NAME, root, latent_norm=True, **options)[0], expected)
    assert_same(whole(NAME, root, **options)[0], (stored * 0.7).to(rounded))
    moved = (root / "latents_stats.pt").rename(tmp_path / "stats.pt")
    assert_same(whole(NAME, root, latent_norm=True, stats_file=moved, **options)[0], expected)
    with pytest.raises(lp.RecipeError, match=r"latents_stats\.pt.*stats_file"):
        whole(NAME, root, latent_norm=True)


def test_params_that_cannot_work_are_refused_at_start(dataset, tmp_path):
    with pytest.raises(lp.RecipeError, match="use_encoder_features=false"):
        lp.load_recipe(NAME, data_dir=dataset(NAME), flip=True)
    with pytest.raises(lp.RecipeError, match="needs num_classes"):
        lp.load_recipe(NAME, data_dir=dataset(NAME), label_dropout=0.1)
    write(tmp_path, "latents")
    with pytest.raises(lp.SampleError, match="no tensor 'latents_flip'"):
        lp.load_recipe(NAME, data_dir=tmp_path, flip=True)


def test_a_shard_that_is_unreadable_or_unlike_the_others_is_an_error_whatever_on_error_says(tmp_path):
    write(tmp_path, "latents_a", "latents_b", features=1)
    for spoil in (lambda path: write_shard(path, [1]), lambda path: path.write_bytes(b"junk")):
        spoil(tmp_path / "latents_c.safetensors")
        with pytest.raises(lp.SampleError, match="latents_c"):
            lp.load_recipe(NAME, data_dir=tmp_path, on_error="replace", missing="drop")
