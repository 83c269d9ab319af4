"""The layouts of image_caption, its buckets, and DreamBooth's pairs."""

from collections import Counter

import pytest
import torch
from PIL import Image

import latentpipes as lp
from latentpipes.recipes.image_caption import image_caption
from tests.helpers import assert_same

pytestmark = pytest.mark.filterwarnings("error::latentpipes.PipeWarning")

SMALL = {"resolution": 32, "bucket_step": 8}


def picture(path, level=0, size=(40, 40), caption=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", size, level).save(path)
    if caption is not None:
        path.with_suffix(".txt").write_text(caption)


def samples(root, **params):
    pipe = image_caption(root, **SMALL | params)
    return [pipe[row] for row in range(len(pipe))]


def levels(pixels):
    return (pixels[..., 0, 0, 0] * 127.5 + 127.5).round().int().tolist()


def test_text_files_beside_images(tmp_path):
    picture(tmp_path / "a.b.JPG", caption="one\n")
    picture(tmp_path / "deep/c.png", caption="two")
    assert [sample["captions"] for sample in samples(tmp_path)] == ["one", "two"]
    picture(tmp_path / "e.webp")
    with pytest.raises(lp.SampleError, match=r"e\.txt"):
        samples(tmp_path)
    assert [sample["captions"] for sample in samples(tmp_path, prompt="sks")] == ["one", "two", "sks"]


def test_a_hugging_face_folder_gives_its_training_split(tmp_path):
    for split in ("train", "test"):
        picture(tmp_path / split / "a.png")
        picture(tmp_path / split / "b.png")
        (tmp_path / split / "metadata.csv").write_text(f"file_name,text\na.png,{split}\nb.png,\n")
    assert [sample["captions"] for sample in samples(tmp_path)] == ["train", ""]
    assert [sample["captions"] for sample in samples(tmp_path, prompt="sks")] == ["train", "sks"]
    assert [sample["captions"] for sample in samples(tmp_path, manifest="test/metadata.csv")] == ["test", ""]
    with pytest.raises(lp.PipeError, match="caption"):
        samples(tmp_path, caption_column="caption")


def test_buckets(tmp_path):
    for number, size in enumerate([(100, 100), (130, 100), (122, 83), (100, 900)]):
        picture(tmp_path / f"{number}.png", size=size)

    def buckets(**params):
        return set(image_caption(tmp_path, prompt="", **params).buckets)

    assert buckets(resolution=1024) == {(1024, 1024), (896, 1152), (832, 1216), (2048, 512)}  # SDXL's own
    assert buckets(buckets=False) == {(512, 512)}
    assert buckets(buckets=[(8, 16), (24, 8)]) == {(8, 16), (24, 8)}
    with pytest.raises(lp.RecipeError, match="bucket_step"):
        buckets(resolution=32)


def test_crops_and_flips_are_where_the_batch_says(tmp_path):
    ramp = torch.arange(64, dtype=torch.uint8).mul(4).expand(32, 64)
    Image.fromarray(ramp.contiguous().numpy()).save(tmp_path / "a.png")
    pipe = image_caption(tmp_path, 32, False, random_crop=True, flip=True, prompt="")
    batch, seen = lp.Loader(lp.mix([pipe], repeat=[20]).batch(20)).peek(), set()
    for pixels, (top, left) in zip(batch["pixel_values"], batch["crop_top_lefts"].tolist(), strict=True):
        flipped = bool(pixels[0, 0, 0] > pixels[0, 0, -1])
        assert (top, levels(pixels)) == (0, 4 * (63 - left if flipped else left))
        seen.add((left, flipped))
    assert len(seen) > 10 and {flipped for _, flipped in seen} == {False, True}


@pytest.mark.parametrize("manifest", [False, True])
@pytest.mark.parametrize("count", [1, 5])
def test_dreambooth_pairs(tmp_path, manifest, count):
    picture(tmp_path / "a.png", 1, (80, 20))
    picture(tmp_path / "b.png", 2, (20, 80))
    if manifest:
        (tmp_path / "metadata.csv").write_text("file_name\na.png\nb.png\n")
    for number in range(count):
        picture(tmp_path / f"class/{number}.png", 100 + number)
    params = {"prompt": "sks dog", "class_dir": "class", "class_prompt": "dog", **SMALL}
    loader = lp.load_recipe("image_caption", data_dir=tmp_path, batch_size=4, **params)
    joined = lp.load_recipe("image_caption", data_dir=tmp_path, batch_size=4, trainer_batch=True, **params)
    pairs = Counter()
    for batch, both in zip(loader, joined, strict=True):
        ours, theirs = batch["pixel_values"], batch["class_pixel_values"]
        assert ours.shape == theirs.shape and ours.shape[2:] == ((16, 64) if levels(ours)[0] == 1 else (64, 16))
        pairs.update(zip(levels(ours), levels(theirs), strict=True))
        expected = {
            name: torch.cat([batch[name], batch[f"class_{name}"]])
            for name in ("pixel_values", "original_sizes", "crop_top_lefts")
        }
        assert both.pop("prompts") == ["sks dog"] * len(ours) + ["dog"] * len(ours)
        assert_same(both, expected)
    assert pairs == Counter((1 + n % 2, 100 + n % count) for n in range(max(count, 2)))
    assert lp.check("image_caption", data_dir=tmp_path, num_workers=0, **params).problems == []
    (tmp_path / "class/0.png").write_bytes(b"")
    assert not lp.check("image_caption", data_dir=tmp_path, num_workers=0, quick=True, **params).ok


def test_a_stray_text_file_and_another_encoding(tmp_path):
    picture(tmp_path / "a.png")
    (tmp_path / "notes.txt").write_text("about these photos")
    assert [sample["captions"] for sample in samples(tmp_path, prompt="a dog")] == ["a dog"]
    (tmp_path / "a.txt").write_text("un été", "cp1252")
    assert [sample["captions"] for sample in samples(tmp_path, prompt="a dog", encoding="cp1252")] == ["un été"]


def test_transparency_lies_over_white_unless_it_is_dropped(tmp_path):
    Image.new("LA", (40, 40), (7, 0)).save(tmp_path / "a.png")
    assert levels(samples(tmp_path, prompt="a")[0]["pixel_values"]) == 255
    assert levels(samples(tmp_path, prompt="a", background=None)[0]["pixel_values"]) == 7


def test_a_split_keeps_the_pairs_of_an_instance_image_together(tmp_path):
    for level in range(40):
        picture(tmp_path / ("dog" if level < 8 else "class") / f"{level}.png", level)
    pipe = image_caption(tmp_path / "dog", prompt="a", class_dir=tmp_path / "class", class_prompt="b", **SMALL)
    train, val = (set(pipe.split(side, 0.5).table["instance"].to_pylist()) for side in ("train", "val"))
    assert train and val and not train & val
