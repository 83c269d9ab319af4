"""Rows of NumPy arrays."""

import numpy as np
import pytest
import torch

import latentpipes as lp
from tests.helpers import assert_same
from tests.servers import http_server
from tests.stages.tools import column, metered, randn, whole

LATENTS, TEXTS = randn(48, 4, 48, 48), randn(48, 3, 5, seed=1)


@pytest.fixture
def root(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


def test_one_large_array_beside_its_labels(root):
    np.save(root / "latents.npy", LATENTS.numpy())
    np.save(root / "labels.npy", np.arange(48) % 3)
    np.save(root / "captions.npy", np.array([f"take {n}" for n in range(48)]))
    np.save(root / "texts.npy", TEXTS.numpy())
    beside = {"label": "labels.npy", "caption": "captions.npy", "text": "texts.npy"}
    with http_server(root) as server:
        for place in (root, server.url):
            pipe = lp.numpy_rows(place, "latents.npy", to="latent", beside=beside).filter({"label": 1})
            assert column(pipe.probe("text"), "shape") == [[3, 5]] * 16
            batch = whole(pipe.load_numpy("latent").load_numpy("text").drop("row"))
            expected = {"latent": LATENTS[1::3], "text": TEXTS[1::3], "label": torch.ones(16, dtype=torch.int64)}
            assert_same(batch, expected | {"caption": [f"take {n}" for n in range(1, 48, 3)]})
    with metered() as reading:
        lp.numpy_rows(root, "latents.npy", beside=beside).load_numpy("shard")[5]
    assert reading.bytes < 3 * LATENTS[0].nbytes
    with pytest.raises(lp.RecipeError, match=r"labels\.npy, latents\.npy.*`beside`"):
        len(lp.numpy_rows(root))


def test_shards_find_their_partners_by_name(root, tmp_path):
    for name, rows in {"a/2": slice(0, 8), "a/10": slice(8, 16), "b/2": slice(16, 20)}.items():
        (folder := root / name[0]).mkdir(exist_ok=True)
        np.save(folder / f"z_{name[2:]}.npy", LATENTS[rows].numpy())
        np.save(folder / f"{name[2:]}_n.npy", np.arange(48)[rows])

    def pipe(partner="*_n.npy"):
        return lp.numpy_rows(root, "z_*.npy", beside={"n": partner}).load_numpy("shard")

    batch = whole(pipe().shuffle(window=2))
    assert_same(batch["shard"], LATENTS[batch["n"]])
    assert sorted(batch["n"].tolist()) == list(range(20))
    with pytest.raises(lp.RecipeError, match="would share"):
        len(pipe("2_n.npy"))
    np.save(root / "a/10_n.npy", np.arange(7))
    with pytest.raises(lp.SampleError, match=r"10_n\.npy.*the 8 rows of a/z_10"):
        len(pipe())
    lp.check(pipe(), num_workers=0).write(tmp_path / "bad.jsonl")
    assert column(pipe().exclude(tmp_path / "bad.jsonl"), "n") == [*range(8), *range(16, 20)]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_shards_are_inflated_once_at_most(save, root, tmp_path):
    for start in (0, 24):
        save(root / f"{start:02}.npz", z=LATENTS[start : start + 24].numpy(), n=np.arange(start, start + 24))
    source = lp.numpy_rows(root, cache_dir=tmp_path / "cache")
    with metered() as reading:
        assert column(source, "n") == list(range(48))
    assert reading.bytes < LATENTS.nbytes / 4
    with metered() as reading:
        for batch in lp.Loader(source.load_numpy("shard", keys="z").shuffle().batch(8)):
            assert_same(batch["z"], LATENTS[batch["n"]])
    assert reading.bytes < 2.5 * LATENTS.nbytes
    assert lp.numpy_rows(root, columns={"label": "n"}).table.column_names[-1] == "label"
    with pytest.raises(lp.RecipeError, match="one value for each row"):
        len(lp.numpy_rows(root, columns="z"))


def test_a_big_endian_array_is_right_and_is_called_slow(root):
    np.save(root / "a.npy", TEXTS.numpy().astype(">f4"))
    with pytest.warns(lp.PipeWarning, match="big-endian"):
        assert_same(whole(lp.numpy_rows(root).load_numpy("shard"))["shard"], TEXTS)
