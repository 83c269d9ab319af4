import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import latentpipes as lp
from tests.helpers import assert_same
from tests.plain import PLAIN
from tests.recipes.tools import in_order, plain_batch, whole

NAME = "fastvideo_parquet"


def rewrite(root, change):
    for path in root.rglob("*.parquet"):
        rows = [change(row, number) for number, row in enumerate(pq.read_table(path).to_pylist())]
        pq.write_table(pa.Table.from_pylist(rows), path, compression="zstd")
    return root


def test_long_text_is_cut_and_dropped_text_keeps_its_mask(dataset):
    expected = plain_batch(PLAIN[NAME](dataset(NAME), text_length=8))
    assert expected["text_embedding_mask"].all(1).any() and not expected["text_embedding_mask"].all()
    assert_same(whole(NAME, dataset(NAME), text_padding_length=8), expected)
    dropped = whole(NAME, dataset(NAME), text_padding_length=8, cfg_rate=1.0)
    assert_same(dropped, expected | {"text_embedding": torch.zeros_like(expected["text_embedding"])})


def test_image_to_video_with_an_empty_tensor_and_two_shapes(copy_of):
    def change(row, number):
        more = {"pil_image_bytes": b"", "pil_image_shape": [], "pil_image_dtype": ""}
        more |= {f"clip_feature_{part}": row[f"vae_latent_{part}"] for part in ("bytes", "shape", "dtype")}
        return row | more | {"vae_latent_shape": [16, 3, 12, 8] if number else row["vae_latent_shape"]}

    plain = PLAIN[NAME](root := rewrite(copy_of(NAME), change))
    rows = {plain[row]["id"]: row for row in range(len(plain))}
    batches = in_order(NAME, root, batch_size=10)
    assert sorted(len(batch["id"]) for batch in batches) == [3, 7]
    for batch in batches:
        assert_same(batch, plain_batch(plain, [rows[name] for name in batch["id"]]))
    assert "clip_feature" not in in_order(NAME, root, tensors=["vae_latent", "text_embedding"])[0]


def test_data_without_text(copy_of):
    root = rewrite(copy_of(NAME), lambda row, _: {name: x for name, x in row.items() if not name.startswith("text")})
    assert whole(NAME, root, text_padding_length=None)["vae_latent"].shape == (10, 16, 3, 8, 12)


def test_the_keys_of_its_trainers(dataset):
    batch, expected = whole(NAME, dataset(NAME), trainer_keys=True), plain_batch(PLAIN[NAME](dataset(NAME)))
    assert_same(batch["text_attention_mask"], expected["text_embedding_mask"].float())
    first = pq.read_table(min(dataset(NAME).rglob("*.parquet"))).to_pylist()[0]
    info = {name: value for name, value in first.items() if not name.startswith(("vae_", "text_"))}
    assert batch["info_list"][0] == info | {"prompt": info["caption"]} and batch["caption_text"] == expected["caption"]


def test_long_text_is_cut_only_to_a_length_that_was_given(tmp_path):
    row = {}
    for name, array in {"vae_latent": np.zeros((4, 2, 2, 2), "f4"), "text_embedding": np.ones((700, 2), "f4")}.items():
        row |= {f"{name}_bytes": [array.tobytes()], f"{name}_shape": [array.shape], f"{name}_dtype": ["float32"]}
    pq.write_table(pa.table(row), tmp_path / "0.parquet")
    masks = [
        whole("fastvideo_parquet", tmp_path, **x)["text_embedding_mask"] for x in ({}, {"text_padding_length": 256})
    ]
    assert [(mask.shape[1], int(mask.sum())) for mask in masks] == [(1024, 700), (256, 256)]


def test_precompute_names_the_padding_that_keeps_the_results_of_release_0_2(dataset, tmp_path):
    def run(**params):
        pipe = lp.load_pipe("fastvideo_parquet", data_dir=dataset("fastvideo_parquet", 7), batch_size=2, **params)
        return lp.precompute(pipe, lambda batch: {"z": dict(batch)["vae_latent"]}, tmp_path, version="1", num_workers=0)

    run(text_padding_length=512)
    for file in (tmp_path / "samples").glob("*.parquet"):  # the metadata that release 0.2 wrote for this pipe
        metadata = {"latentpipes": '{"version": "1", "stages": "c7286caae4c78651", "refused": []}'}
        pq.write_table(pq.read_table(file).replace_schema_metadata(metadata), file)
    with pytest.raises(lp.RecipeError, match="text_padding_length=512"):
        run()
    assert run(text_padding_length=512).computed == 0
