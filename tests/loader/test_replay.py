import pytest

import latentpipes as lp
from tests.helpers import assert_same, numbers

pytestmark = pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")

MIXED = lp.mix([numbers(13), numbers(6, 100)], repeat=[1, 1.5]).shuffle().batch(by="stream")


def test_any_step_of_any_rank():
    observer = lp.Loader(MIXED.batch(2), rank=0, world_size=3)
    before = observer.state_dict()
    for rank in range(3):
        loader = lp.Loader(MIXED.batch(2), rank=rank, world_size=3)
        for epoch in range(2):
            for step, batch in enumerate(loader):
                assert_same(observer.batch_at(epoch, step, rank=rank), batch)
                keys = loader.keys_at(epoch, step)
                assert [100 * key.source + key.row for key in keys] == batch["id"].tolist()
    assert observer.state_dict() == before


def test_keys_name_files_and_rows_without_opening_them(files, tmp_path, dataset):
    loader = lp.Loader(files(5).batch(2))
    (tmp_path / "003.safetensors").unlink()
    assert loader.keys_at(7, 1)[1] == lp.SampleKey("003.safetensors", {"path": f"{tmp_path}/003.safetensors"}, None, 0)
    [key] = lp.load_recipe("latent_shards", data_dir=dataset("latent_shards"), shuffle=False).keys_at(0, 3)
    name = "latents_shard01_of_04.safetensors"
    assert key == lp.SampleKey(f"{name}#1", {"shard": f"{dataset('latent_shards')}/{name}"}, 1, 0)


def test_a_batch_carries_its_global_step_across_a_change_of_the_global_batch():
    pipe = MIXED.select("__key__", "__step__")
    old, new = lp.Loader(pipe.batch(4)), lp.Loader(pipe.batch(1))
    old.seek(len(old) + 2)
    new.load_state_dict(old.state_dict())
    places, batches = [], []
    for step in range(len(old) + 2, len(old) + 62):
        places.append((new.epoch, new.step))
        batches.append(next(iter(new)))
        assert batches[-1]["__step__"].item() == step
    for state in (None, old.state_dict()):
        assert_same([new.batch_at(*place, state=state) for place in places], batches)


def test_a_step_outside_the_epoch():
    with pytest.raises(lp.RecipeError, match="the steps are 0 to 4"):
        lp.Loader(numbers(5)).keys_at(0, 5)


def test_it_does_not_guess_where_the_global_batch_changed():
    old = lp.Loader(MIXED.batch(4))
    old.seek(len(old) + 2)
    at_change = old.state_dict()
    new = lp.Loader(MIXED.batch(3))
    new.load_state_dict(at_change)
    rest, following = list(new), list(new)
    later = lp.Loader(MIXED.batch(3))
    later.load_state_dict(new.state_dict())
    for step, batch in enumerate(rest, 2):
        assert_same(new.batch_at(1, step), batch)
        assert_same(later.batch_at(1, step, state=at_change), batch)
    assert_same(later.batch_at(2, 1), following[1])
    for loader, epoch, step in ((new, 1, 1), (new, 0, 0), (later, 1, 3)):
        with pytest.raises(lp.StateError, match="changed at epoch 1, step 2"):
            loader.keys_at(epoch, step)
