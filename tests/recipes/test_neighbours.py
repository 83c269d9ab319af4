"""cogvideox_cache, wan_tensors, repa_moments, musubi_cache and webdataset_latents."""

import hashlib
import io
import json
import shutil
import tarfile
from fractions import Fraction

import pytest
import torch
from safetensors.torch import save_file

import latentpipes as lp
from tests import plain
from tests.helpers import assert_same
from tests.recipes.tools import in_order, keys, plain_batch, whole


def test_cogvideox_pairs_stripped_lines_and_hashes_the_prompt_as_it_is(copy_of):
    root = copy_of("cogvideox_cache")
    prompts = ['"quoted", with\ta tab', "café \u2028 猫 \\n", "007", "007"]
    for number, prompt in enumerate(prompts):
        path = root / f"cache/prompt_embeddings/{hashlib.sha256(prompt.encode()).hexdigest()}.safetensors"
        save_file({"prompt_embedding": torch.full((2, 3), float(number))}, path)
    (root / "prompts.txt").write_bytes("".join(f"  {prompt} \r\n\r\n" for prompt in prompts).encode())
    (root / "videos.txt").write_text("\n".join(f" a/b/clip.0000{number}.mp4" for number in (5, 1, 8, 1)))
    assert_same(whole("cogvideox_cache", root, images=True), plain_batch(plain.CogvideoxCache(root, images=True)))
    (root / "videos.txt").write_text("clip.00000.mp4")
    with pytest.raises(lp.SampleError, match=r"prompts\.txt.*4 records.*videos\.txt has 1"):
        whole("cogvideox_cache", root)


def test_cogvideox_names_two_videos_that_have_one_latent(copy_of, tmp_path):
    root = copy_of("cogvideox_cache")
    (root / "videos.txt").write_text((root / "videos.txt").read_text().replace("videos/clip.00003", "more/clip.00007"))
    with pytest.raises(lp.SampleError, match=r"00007\.safetensors.*more/clip\.00007\.mp4 and videos/clip\.00007"):
        whole("cogvideox_cache", root)
    lp.check("cogvideox_cache", data_dir=root, num_workers=0).write(report := tmp_path / "bad.jsonl")
    with pytest.warns(lp.PipeWarning):
        assert len(lp.load_pipe("cogvideox_cache", data_dir=root, exclude=report)) == 8


def test_cogvideox_asks_which_cache(copy_of):
    root = copy_of("cogvideox_cache")
    expected, cache = plain_batch(plain.CogvideoxCache(root)), root / "cache/video_latent"
    for other in ("cogvideox-i2v/81x768x1360", "cogvideox-t2v/9x64x96"):
        shutil.copytree(root / "cache/prompt_embeddings", cache / other)
    for options in ({}, {"model": "cogvideox-i2v"}, {"resolution": "9x64x96"}):
        with pytest.raises(lp.RecipeError, match=r"cogvideox-i2v/9x64x96.*model and resolution"):
            whole("cogvideox_cache", root, **options)
    assert_same(whole("cogvideox_cache", root, model="cogvideox-i2v", resolution="9x64x96"), expected)


@pytest.mark.parametrize("rest", [{"image_emb": {}}, {}, {"image_emb": {}, "camera": torch.ones(2)}], ids=list)
def test_wan_without_image_embeddings(rest, copy_of):
    root = copy_of("wan_tensors")
    for path in root.glob("train/*"):
        torch.save({key: torch.load(path)[key] for key in ("latents", "prompt_emb")} | rest, path)
    expected = plain_batch(plain.WanTensors(root))
    (root / "metadata.csv").rename(root / "other.csv")
    assert_same(whole("wan_tensors", root, manifest="other.csv"), expected)


def test_repa_finds_labels_by_name_and_does_without(copy_of):
    root = copy_of("repa_moments")
    expected, index = whole("repa_moments", root), root / "vae-sd/dataset.json"
    pairs = json.loads(index.read_text())["labels"]
    index.write_text(json.dumps({"labels": pairs[::-1]}))
    assert_same(whole("repa_moments", root / "vae-sd"), expected)
    index.write_text(json.dumps({"labels": pairs[1:]}))
    with pytest.raises(lp.SampleError, match=r"00000000\.npy.*dataset\.json"):
        whole("repa_moments", root)
    index.write_text(json.dumps(pairs))
    with pytest.raises(lp.RecipeError, match=r"dataset\.json: it must be an object"):
        whole("repa_moments", root)
    index.write_text('{"labels": null}')
    assert_same(whole("repa_moments", root), {"latents": expected["latents"]})
    index.unlink()
    with pytest.raises(lp.RecipeError, match=r"dataset\.json.*ignore="):
        whole("repa_moments", root)
    assert_same(whole("repa_moments", root, ignore="dataset.json"), {"latents": expected["latents"]})


MUSUBI = {
    "hv": (["latents_2x4x4_float16"], ["llm_float16", "llm_mask", "clipL_float16"]),
    "wan": (["latents_2x4x4_bfloat16", "latents_image_2x4x4_float32", "f_indices_int32"], ["varlen_t5_float8_e4m3fn"]),
    "fp": (["latents_2x4x4_float32", "latents_clean_2x_2x4x4_float32", "clean_latent_2x_indices_int64"], ["a_mask"]),
    "f2k4b": (
        ["latents_4x4_bfloat16", "latents_control_0_8x8_bfloat16"],
        ["varlen_vl_embed_bfloat16", "varlen_a_mask"],
    ),
}


def write_keys(path, names, value=0):
    endings = ("float8_e4m3fn", "bfloat16", "float16", "float32", "int32", "int64")
    dtypes = {name: next((getattr(torch, x) for x in endings if name.endswith(x)), torch.bool) for name in names}
    shapes = {name: (value + 1, 3) if name.startswith("varlen") else (2, 3) for name in names}
    save_file({name: torch.full(shapes[name], value).to(dtypes[name]) for name in names}, path)


def test_musubi_keys_of_several_architectures(tmp_path):
    for architecture, (latents, text) in MUSUBI.items():
        for number in range(2):
            write_keys(tmp_path / f"a_{number}_00000-005_0640x0480_{architecture}.safetensors", latents, number)
            write_keys(tmp_path / f"a_{number}_{architecture}_te.safetensors", text, number)
    theirs = plain.MusubiCache(tmp_path)
    expected = {bucket[0]: plain_batch(theirs, rows) for bucket, rows in theirs.buckets.items()}
    for architecture in MUSUBI:
        assert_same(whole("musubi_cache", tmp_path, architecture=architecture), expected[architecture])
    together = in_order("musubi_cache", tmp_path, batch_size=8, num_workers=1)
    assert_same(sorted(together, key=sorted), sorted(expected.values(), key=sorted))


def test_musubi_pads_the_text_of_kandinsky(tmp_path):
    for n in (2, 3):
        write_keys(tmp_path / f"{n}_0640x0480_k5.safetensors", ["latents_1x2x3_float32"])
        text = {"text_embeds_float32": torch.ones(n, 1), "attention_mask": torch.ones(n, dtype=torch.bool)}
        save_file(text, tmp_path / f"{n}_k5_te.safetensors")
    batch = whole("musubi_cache", tmp_path)
    assert batch.keys() == {"latents", "text_embeds", "text_embeds_mask", "attention_mask"}
    assert batch["text_embeds"][..., 0].tolist() == batch["attention_mask"].tolist() == [[1, 1, 0], [1, 1, 1]]


def test_musubi_names_a_copy_in_a_subfolder_and_the_sound_of_a_fork(copy_of):
    root = copy_of("musubi_cache")
    shutil.copytree(copy_of("musubi_cache", "copy"), root / "old")
    with pytest.raises(lp.RecipeError, match=r"ignore=\['old'\]"):
        len(lp.recipes.musubi_cache(root))
    assert [len(lp.recipes.musubi_cache(root, **x)) for x in ({"ignore": "old"}, {"recursive": True})] == [10, 20]
    write_keys(root / "my_clip_0000_00000-009_1280x0720_wan_audio.safetensors", ["audio_latents_float32"])
    with pytest.raises(lp.RecipeError, match=r"wan_audio\.safetensors"):
        len(lp.recipes.musubi_cache(root, ignore="old"))


def test_musubi_names(tmp_path):
    stems = {
        "a_b_c_0640x0480": "a_b_c",
        "b_00081-081-02_0640x0480": "b",
        "c_1920x1080_00000-033_1920x1080": "c_1920x1080",
        "d_108000-1025_0640x0480": "d",
        "e_12000x10000": "e",
        "f_00012-001_0640x0480": "f_00012-001",
        "g_wan_te_0640x0480": "g_wan_te",
    }
    for number, (latent, text) in enumerate(stems.items()):
        write_keys(tmp_path / f"{latent}_wan.safetensors", ["latents_1x2x3_float32"], number)
        write_keys(tmp_path / f"{text}_wan_te.safetensors", ["t5_float32"], number)
    for architecture in ("wan", None):
        batch = whole("musubi_cache", tmp_path, architecture=architecture)
        assert batch["latents"][:, 0, 0].tolist() == batch["t5"][:, 0, 0].tolist() == list(range(len(stems)))


def test_musubi_buckets_by_the_tensors_shape_not_the_names_size(dataset):
    loader = lp.load_recipe("musubi_cache", data_dir=dataset("musubi_cache"), batch_size=10)
    sizes = [sorted({key.split("_")[-2] for key in step}) for step in keys(loader)]
    assert sorted(sizes) == [["0720x1280"], ["1280x0720", "1920x1080"]]


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, value in members.items():
            data = io.BytesIO()
            data.write(value.encode()) if isinstance(value, str) else torch.save(value, data)
            info = tarfile.TarInfo(name)
            info.size = data.tell()
            archive.addfile(info, io.BytesIO(data.getvalue()))


def test_webdataset_groups_up_to_the_first_dot_of_the_name(tmp_path):
    for shard in range(2):
        members = {}
        for number, stem in enumerate(["v1.0/a", "v1.1/a"]):
            members |= {f"{stem}.latent.pth": torch.full((2,), shard + number / 2), f"{stem}.en.txt": stem}
            members[f"{stem}.meta.json"] = json.dumps({f"key{number}": shard})
        write_tar(tmp_path / f"{shard}.tar", members)
    expected = plain_batch(plain.WebdatasetLatents(tmp_path))
    assert_same(whole("webdataset_latents", tmp_path), expected)
    assert whole("webdataset_latents", tmp_path, pattern="1.tar", members=["en.txt"]) == {
        "en.txt": ["v1.0/a", "v1.1/a"]
    }


def test_webdataset_unpickles_objects_only_if_allowed_and_refuses_compressed_tars(tmp_path):
    write_tar(tmp_path / "a.tar", {"a.pth": Fraction(1, 3)})
    with pytest.raises(lp.SampleError, match=r"a\.pth.*allow_pickle"):
        whole("webdataset_latents", tmp_path)
    assert whole("webdataset_latents", tmp_path, allow_pickle=True) == {"pth": [Fraction(1, 3)]}
    write_tar(tmp_path / "b.tar", {"a.txt": "a"}, "w:gz")
    with pytest.raises(lp.SampleError, match=r"b\.tar.*(compressed|gzip)"):
        whole("webdataset_latents", tmp_path)
