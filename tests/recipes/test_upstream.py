"""Where the projects that write these layouts do more than their simplest case."""

import gzip
import hashlib
import io
import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import latentpipes as lp
from tests.helpers import assert_same
from tests.loader.tools import as_format_1
from tests.recipes.tools import in_order, whole
from tests.stages.test_shards import write_tar


def write_edits(folder, controls):
    for number, shapes in enumerate(controls):
        tensors = {f"latents_control_{n}_1x{h}x{w}_float32": torch.zeros(2, 1, h, w) for n, (h, w) in enumerate(shapes)}
        tensors["latents_1x4x4_float32"] = torch.full((2, 1, 4, 4), float(number))
        save_file(tensors, folder / f"p{number}_0512x0512_qie.safetensors")
        save_file({"varlen_vl_embed_float32": torch.zeros(3, 8)}, folder / f"p{number}_qie_te.safetensors")


def test_musubi_buckets_by_the_number_and_shapes_of_controls(tmp_path):
    write_edits(tmp_path, [[], [(4, 4)], [(2, 8)], [(4, 4), (4, 4)]] * 2)
    batches = in_order("musubi_cache", tmp_path, batch_size=8, trainer_keys=True)
    assert sorted(batch["latents"][:, 0, 0, 0, 0].tolist() for batch in batches) == [[n, n + 4] for n in range(4)]
    assert all(batch["timesteps"] is None for batch in batches)
    pipe = lp.recipes.musubi_cache(tmp_path).batch(sizes={"qie,2x1x4x4": 2})
    assert pipe.buckets == {("qie", (2, 1, 4, 4)): 8} and len(lp.Loader(pipe)) == 4
    assert lp.check(pipe, num_workers=0).ok


def test_a_musubi_state_from_before_those_buckets_goes_on(tmp_path):
    write_edits(tmp_path, [[(4, 4)], [(2, 8)]] * 3)
    pipe = lp.recipes.musubi_cache(tmp_path)
    released = lp.Pipe([stage for stage in pipe.stages if stage.stage_name() != "batch"]).batch(by=["arch", "shape"])
    old, new = lp.Loader(released.shuffle()), lp.Loader(pipe.shuffle())
    next(iter(old))
    new.load_state_dict(as_format_1(old.state_dict()))
    assert_same([list(new), list(new)], [list(old), list(old)])


def test_cogvideox_lists_by_other_names_and_with_a_byte_order_mark(copy_of):
    root = copy_of("cogvideox_cache")
    expected, text = whole("cogvideox_cache", root, images=True), (root / "prompts.txt").read_text()
    (root / "prompts.txt").unlink()
    (root / "prompt.txt").write_text(text, encoding="utf-8-sig")
    old, new = (hashlib.sha256((mark + text.split("\n")[0]).encode()).hexdigest() for mark in ("", "\ufeff"))
    (root / f"cache/prompt_embeddings/{old}.safetensors").rename(root / f"cache/prompt_embeddings/{new}.safetensors")
    assert_same(whole("cogvideox_cache", root, images=True), expected)
    (root / "prompt.txt").rename(root / "p.txt"), (root / "videos.txt").rename(root / "v.txt")
    (root / "images.txt").write_text(
        "".join(f"first_frames/{x.name}\n" for x in sorted(root.glob("first_frames/*"))[::-1])
    )
    batch = whole("cogvideox_cache", root, caption_column="p.txt", video_column="v.txt", image_column="images.txt")
    assert_same(batch, expected | {"images": expected["images"].flip(0)})


def test_repa_gives_what_its_trainer_unpacks(copy_of):
    root = copy_of("repa_moments")
    names, labels = zip(*json.loads((root / "vae-sd/dataset.json").read_text())["labels"], strict=True)
    pixels = torch.arange(10 * 3 * 2 * 4).byte().view(10, 3, 2, 4)
    (root / "images/00000").mkdir(parents=True)
    for number, picture in enumerate(pixels):
        Image.fromarray(picture.permute(1, 2, 0).numpy()).save(root / f"images/00000/img{number:08}.png")
    moments = torch.stack([torch.from_numpy(np.load(root / "vae-sd" / name)) for name in names])
    assert_same(whole("repa_moments", root, trainer_batch=True), (pixels, moments, torch.tensor(labels)))
    (root / "images/00000/img00000003.png").unlink()
    with pytest.raises(lp.SampleError, match=r"it has 9 records, and .* has 10"):
        whole("repa_moments", root, trainer_batch=True)


def test_llava_s_captions_or_questions_and_openvid_s_two_lists(copy_of):
    root, small = copy_of("video_caption"), {"num_frames": 1, "resolution": 8}
    expected = whole("video_caption", root, **small)["captions"]
    (root / "data/train").mkdir(parents=True)
    shutil.move(root / "captions.csv", root / "data/train/OpenVid-1M.csv")
    (root / "data/train/OpenVidHD.csv").write_text("video,caption\nclip_00000.mp4,sharp\n")
    assert whole("video_caption", root, **small)["captions"] == expected
    for kind in ("cap", "qa"):
        (root / f"a_{kind}_processed.json").write_text(json.dumps([{"video": "clip_00000.mp4", "conversations": kind}]))
    with pytest.raises(lp.RecipeError, match=r"OpenVid-1M\.csv"):
        whole("video_caption", root, **small)
    small["ignore"] = ["data", "video/clip_0000[1-9].mp4"]
    for choice, kinds in {"all": ["cap", "qa"], "captions": ["cap"], "questions": ["qa"]}.items():
        assert whole("video_caption", root, conversations=choice, **small)["captions"] == kinds


def test_webdataset_members_of_every_kind(tmp_path):
    np.save(array := io.BytesIO(), np.arange(3))
    members = {"npy.gz": gzip.compress(array.getvalue()), "txt.gz": gzip.compress(b"a kite"), "id": b"7"}
    members |= {"json.gz": gzip.compress(b'{"a": 1}'), "mp4": b"clip", "flo": b"\x80\x02odd", "cls": b"3"}
    members |= {"pyd": pickle.dumps({"x": np.ones(2)}), "pickle": pickle.dumps("text")}
    write_tar(tmp_path / "0.tar", {f"a.{ending}": data for ending, data in members.items()})
    expected = {"npy.gz": torch.arange(3)[None], "txt.gz": ["a kite"], "id": torch.tensor([7]), "json.gz": [{"a": 1}]}
    expected |= {"mp4": [b"clip"], "flo": [b"\x80\x02odd"], "cls": [b"3"], "pickle": ["text"]}
    batch = whole("webdataset_latents", tmp_path, allow_pickle=True, raw=["cls"])
    assert_same(batch, expected | {"pyd": {"x": torch.ones(1, 2).double()}})
    with pytest.raises(lp.SampleError, match="allow_pickle=True"):
        whole("webdataset_latents", tmp_path)
    write_tar(tmp_path / "0.tar", {"a.txt.gz": members["txt.gz"][:-5]})
    with pytest.raises(lp.SampleError, match=r"a\.txt\.gz: it cannot be unpacked"):
        whole("webdataset_latents", tmp_path)
