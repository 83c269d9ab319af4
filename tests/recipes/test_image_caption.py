"""The layouts of image_caption, its buckets, and DreamBooth's pairs."""

import json
from collections import Counter

import pytest
import torch
from PIL import Image

import latentpipes as lp
from latentpipes.recipes.image_caption import image_caption
from tests.helpers import assert_same
from tests.recipes.test_kohya_cache import cache
from tests.recipes.tools import all_keys, keys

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


def captions(root, **params):
    return [sample["captions"] for sample in samples(root, **params)]


def metadata(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def half_white(path, size=(80, 40)):
    """Write a picture whose left half is white."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.new("L", size)
    image.paste(255, (0, 0, size[0] // 2, size[1]))
    image.save(path)


KOHYA_YAML = """\
recipe: image_caption
data_dir: {root}
resolution: [32, 48]
bucket_step: 8
random_crop: true
flip: true
shuffle_tags: true
keep_tags: 1
batch_size: 4
"""


@pytest.fixture
def kohya_yaml(tmp_path):
    """Two dogs ten times and a cat three times, with masks, and more regularisation images than visits of those."""
    root = tmp_path / "set"
    for stem, size in {"10_sks dog/a": (90, 60), "10_sks dog/b": (60, 90), "3_cat/a": (70, 64)}.items():
        half_white(root / f"img/{stem}.png", size), half_white(root / f"masks/{stem}.png", size)
    for stem in "ab":
        (root / f"img/10_sks dog/{stem}.txt").write_text("sks dog, grass, sun\nanother line")
    for number in range(46):
        picture(root / f"reg/1_dog/{number}.jpg", number)
    picture(root / "model/sample/step_100.png")
    for name in ("model/last.safetensors", "img/3_cat/a_0070x0064_sdxl.npz", "README.txt", "img/Thumbs.db"):
        (root / name).touch()
    (tmp_path / "lora.yaml").write_text(KOHYA_YAML.format(root=root))
    return tmp_path / "lora.yaml"


def test_a_raw_kohya_folder_from_a_few_lines_of_yaml(kohya_yaml):
    loader, seen, shapes = lp.load_recipe(kohya_yaml), Counter(), set()
    for batch in loader:
        shapes.add(tuple(batch["pixel_values"].shape[2:]))
        for row, is_reg in enumerate(batch["is_reg"].tolist()):
            seen[batch["captions"][row], is_reg] += 1
            white = batch["pixel_values"][row, :1] / 2 + 0.5
            torch.testing.assert_close(batch["masks"][row], torch.ones_like(white) if is_reg else white)
    assert shapes == {(32, 32), (24, 40), (40, 24), (48, 48), (40, 56), (56, 40)}
    assert seen.pop(("dog", True)) == 46 and seen.pop(("cat", False)) == 6 and seen.total() == 40
    assert set(seen) == {("sks dog, grass, sun", False), ("sks dog, sun, grass", False)}
    assert lp.check(kohya_yaml, num_workers=0).problems == []
    pipe = lp.load_pipe(kohya_yaml)
    train, val = (set(pipe.split(side, 0.5).table["file"].to_pylist()) for side in ("train", "val"))
    assert train and val and not train & val


def test_a_raw_kohya_folder_can_be_precomputed(kohya_yaml):
    def encode(batch):
        return {"z": batch["pixel_values"][..., ::8, ::8], "masks": batch["masks"][..., ::8, ::8]}

    out = kohya_yaml.parent / "latents"
    pipe = lp.load_pipe(kohya_yaml, variants=4).select("pixel_values", "masks", "captions", "is_reg")
    lp.precompute(pipe, encode, out, version="1", keep=["captions", "is_reg"], num_workers=0)
    seen = Counter()
    for batch in lp.load_recipe("precomputed", data_dir=out, batch_size=4):
        seen.update(batch["captions"])
        dogs = ~batch["is_reg"]
        torch.testing.assert_close(batch["masks"][dogs], batch["z"][dogs, :1] / 2 + 0.5)
    assert seen.pop("dog") == 46 and seen.pop("cat") == 6 and seen.total() == 40 and len(seen) == 2


def test_a_cache_has_every_image_in_both_orientations(tmp_path):
    for number in range(8):
        picture(tmp_path / f"data/{number}.png", caption="a ramp")
        Image.linear_gradient("L").rotate(90).resize((40, 32)).save(tmp_path / f"data/{number}.png")
    pipe = image_caption(tmp_path / "data", **SMALL, flip=True, random_crop=True, variants=1).select("pixel_values")

    def encode(batch):
        return {"rises": batch["pixel_values"][:, 0, 0, 0] < batch["pixel_values"][:, 0, 0, -1]}

    assert lp.precompute(pipe, encode, tmp_path / "out", version="1", num_workers=0).computed == 16
    loader = lp.Loader(lp.recipes.precomputed(tmp_path / "out").select("rises", "__key__"))
    assert len({(batch["__key__"][0], batch["rises"].item()) for _ in range(20) for batch in loader}) == 16
    with pytest.raises(lp.RecipeError, match="Did you mean 'original_sizes'"):
        lp.precompute(pipe, encode, tmp_path / "other", version="1", keep="orig_sizes", num_workers=0)


@pytest.mark.parametrize("misnamed", ["1.png.txt", "1 .txt"])
def test_precompute_does_not_encode_the_default_caption_for_a_misnamed_file(tmp_path, misnamed):
    picture(tmp_path / "data/5_dog/0.png", caption="sks dog")
    picture(tmp_path / "data/5_dog/1.png")
    (tmp_path / "data/5_dog" / misnamed).write_text("sks dog, sitting")
    pipe = image_caption(tmp_path / "data", **SMALL).select("captions")
    with pytest.raises(lp.SampleError, match=misnamed):
        lp.precompute(pipe, lambda batch: {"text": batch["captions"]}, tmp_path / "out", version="1", num_workers=0)
    assert lp.check(pipe, num_workers=0).counts == {"passed_over": 1}


def test_an_image_outside_the_numbered_folders_is_named(tmp_path):
    picture(tmp_path / "img/5_dog/0.png")
    picture(tmp_path / "img/stray.png")
    with pytest.raises(lp.RecipeError, match=r"img/stray\.png is not in such a folder"):
        image_caption(tmp_path, **SMALL)


@pytest.mark.parametrize(
    ("folders", "visits"),
    [
        (["10_dog", "3_cat"], 13),
        (["1_a", "2_b/deep"], 3),
        (["set/4_dog"], 4),
        (["001_beagle", "120_pug"], 2),
        (["2023_trip", "20240105_party"], 2),
        (["10", "11"], 2),
        (["0_real", "1_fake"], None),
        (["1_a", "2_b", "3_c", "4_d"], None),
        (["10_dog", "cat"], None),
        (["10_dog", "old/10_dog"], None),
        (["10_dog", "2023_trip"], None),
    ],
)
def test_which_numbers_are_repeats(tmp_path, folders, visits):
    for folder in folders:
        picture(tmp_path / folder / "a.png", caption="a")
    assert len(image_caption(tmp_path, repeats=False)) == len(folders)
    if visits is None:
        with pytest.raises(lp.RecipeError, match=f"{folders[0]}.*repeats=True"):
            image_caption(tmp_path)
        numbers = [folder.split("/")[-1].split("_")[0] for folder in folders]
        visits = sum(int(number) if number.isdigit() else 1 for number in numbers)
        assert len(image_caption(tmp_path, repeats=True)) == visits
    else:
        assert len(image_caption(tmp_path)) == visits


def test_regularisation_images_elsewhere_have_their_own_prompt_and_take_turns(tmp_path):
    for name in ("dog/a.png", "dog/b.png", *(f"others/{number}.png" for number in range(6))):
        picture(tmp_path / name)
    params = {"data_dir": tmp_path / "dog", "reg_dir": tmp_path / "others", "prompt": "sks dog", **SMALL}
    with pytest.raises(lp.SampleError, match=r"(?s)others/0\.txt.*class_prompt"):
        lp.load_recipe("image_caption", **params)
    loader = lp.load_recipe("image_caption", class_prompt="dog", batch_size=4, **params)
    assert sorted(loader.peek()["captions"]) == ["dog", "dog", "sks dog", "sks dog"]
    seen = Counter(key for epoch in range(3) for step in keys(loader, epoch) for key in step)
    assert seen == {"a.png": 3, "b.png": 3} | {f"reg/{number}.png": 1 for number in range(6)}


def test_a_split_does_not_depend_on_the_repeats(tmp_path):
    for number in range(12):
        picture(tmp_path / f"img/10_dog/{number}.png", caption=str(number))
    before = {x["captions"] for x in image_caption(tmp_path, **SMALL).split("val", 0.5).samples()}
    (tmp_path / "img/10_dog").rename(tmp_path / "img/2_dog")
    assert before == {x["captions"] for x in image_caption(tmp_path / "img", **SMALL).split("val", 0.5).samples()}


def test_a_folder_named_train_is_a_split_only_beside_other_splits(tmp_path):
    for name in ("bus", "train", "tram"):
        picture(tmp_path / name / "a.png", caption=name)
    assert captions(tmp_path) == ["bus", "train", "tram"]
    picture(tmp_path / "val/a.png", caption="val")
    with pytest.raises(lp.RecipeError, match=r"ignore=\['bus', 'tram'\]"):
        captions(tmp_path)
    assert captions(tmp_path, ignore=["bus", "tram"]) == ["train"]


def test_metadata_in_any_folder_above_an_image(tmp_path):
    for name in ("train/kites/a.png", "train/b.png", "test/c.png"):
        picture(tmp_path / name)
    metadata(tmp_path / "train/kites/metadata.jsonl", {"file_name": "a.png", "text": "a"})
    (tmp_path / "metadata.csv").write_text("file_name,text\ntrain/b.png,b\ntest/c.png,c\n")
    assert sorted(captions(tmp_path)) == ["a", "b"]
    picture(tmp_path / "train/unlisted.png")
    with pytest.raises(lp.RecipeError, match=r"unlisted\.png"):
        captions(tmp_path)
    (tmp_path / "train/metadata.csv").write_text("file_name,text\nunlisted.png,u\nkites/a.png,again\n")
    with pytest.raises(lp.RecipeError, match=r"train/metadata\.csv and train/kites/metadata\.jsonl.*a\.png"):
        captions(tmp_path)


@pytest.mark.parametrize("second", [["c"], "c"])
def test_one_of_several_captions_is_drawn_at_each_visit(tmp_path, second):
    texts = {"a.png": ["a", "b"], "b.png": second, "c.png": []}
    for name in texts:
        picture(tmp_path / name)
    metadata(tmp_path / "metadata.jsonl", *({"file_name": name, "text": text} for name, text in texts.items()))
    loader = lp.load_recipe("image_caption", data_dir=tmp_path, prompt="none", batch_size=3, shuffle=False, **SMALL)
    drawn = {tuple(batch["captions"]) for _ in range(12) for batch in loader}
    assert drawn == {("a", "c", "none"), ("b", "c", "none")}


def test_lines_and_extensions_of_captions(tmp_path):
    picture(tmp_path / "a.png", caption="one\n\ntwo\n"), picture(tmp_path / "b.png")
    (tmp_path / "b.caption").write_text("older")
    (tmp_path / "deleted.txt").write_text("its image is gone")
    assert captions(tmp_path) == ["one\n\ntwo", "older"]
    assert captions(tmp_path, caption_lines="first") == ["one", "older"]
    loader = lp.load_recipe("image_caption", data_dir=tmp_path, caption_lines="random", batch_size=2, **SMALL)
    assert {x for _ in range(12) for batch in loader for x in batch["captions"]} == {"one", "two", "older"}
    (tmp_path / "b.caption").rename(tmp_path / "b.png.txt")
    with pytest.raises(lp.RecipeError, match=r"b\.png\.txt"):
        captions(tmp_path, prompt="a dog")


def test_missing_captions_offer_a_prompt(tmp_path):
    picture(tmp_path / "a.png"), picture(tmp_path / "b.png")
    with pytest.raises(lp.SampleError, match="prompt="):
        captions(tmp_path)
    (tmp_path / "a.txt").write_text("a")
    with pytest.warns(lp.PipeWarning, match="Dropped 1"):
        assert len(lp.load_pipe("image_caption", data_dir=tmp_path, missing="drop")) == 1
    (tmp_path / "metadata.csv").write_text("file_name,label\na.png,1\nb.png,2\n")
    with pytest.raises(lp.SampleError, match=r"'text'.*prompt="):
        captions(tmp_path)


@pytest.mark.parametrize(
    ("image", "mask", "control", "params"),
    [
        ("x/a.png", "x/a-masklabel.png", "x/a-condlabel.png", {}),
        ("a.png", "a_mask.png", "a_control.png", {}),
        ("images/a.png", "masks/a.bmp", "conditioning_images/a.png", {}),
        ("train/images/a.png", "train/mask/a.png", "train/control/a.png", {}),
        ("x/y/a.png", "../m/y/a.png", "edges/a.png", {"masks": "../m", "controls": "edges"}),
        ("a.png", "1.png", "2.png", {"masks": "masks", "controls": "source"}),
    ],
)
def test_masks_and_controls_follow_their_image(tmp_path, image, mask, control, params):
    root = tmp_path / "set"
    for name in (image, mask, control):
        half_white((root / name).resolve())
    if "source" in params.values():
        metadata(root / "metadata.jsonl", {"file_name": image, "masks": mask, "source": control})
    pipe = image_caption(root, 32, False, random_crop=True, flip=True, prompt="a", **params)
    batch = lp.Loader(lp.mix([pipe], repeat=[12]).batch(20)).peek()
    assert len(batch["masks"]) == 12 and len(batch["masks"].unique(dim=0)) > 6
    assert torch.equal(batch["control_pixel_values"], batch["pixel_values"])
    torch.testing.assert_close(batch["masks"], batch["pixel_values"][:, :1] / 2 + 0.5)
    if not params:
        (plain,) = samples(root, prompt="a", masks=False, controls=False)
        assert not {"masks", "control_pixel_values"} & set(plain)


def test_masks_that_are_missing_shared_or_a_subject(tmp_path):
    for name in ("labelled/a.png", "labelled/a-masklabel.png", "labelled/b.png"):
        picture(tmp_path / name)
    assert [x["masks"].mean() for x in samples(tmp_path / "labelled", prompt="a")] == [0, 1]
    root = tmp_path / "set"
    for name in ("x/a.png", "x/b.png", "masks/a.png"):
        picture(root / name)
    with pytest.raises(lp.SampleError, match=r"masks/x/b\.png"):
        samples(root, prompt="a")
    (root / "x/b.png").rename(root / "a.png")
    with pytest.raises(lp.RecipeError, match=r"masks/a\.png fits both"):
        samples(root, prompt="a")
    (root / "masks/a.txt").write_text("a carnival mask")
    with pytest.raises(lp.RecipeError, match=r"masks/a\.png.*masks=False"):
        samples(root, prompt="a")
    assert captions(root, prompt="a", masks=False) == ["a", "a carnival mask", "a"]
    picture(root / "masks/venice.png", caption="in Venice"), picture(root / "gas_mask.png")
    assert len(captions(root, prompt="a")) == 5


def test_masks_whose_images_are_gone_are_not_trained_on(tmp_path):
    for name in ("a.png", "masks/a.png", "masks/b.png", "masks/c.png"):
        picture(tmp_path / name)
    with pytest.raises(lp.RecipeError, match=r"masks/b\.png"):
        samples(tmp_path, prompt="a")
    (tmp_path / "masks/a.png").unlink()
    with pytest.raises(lp.RecipeError, match=r"masks/b\.png.*no image has its name"):
        samples(tmp_path, prompt="a")


@pytest.mark.parametrize("reg_images", [0, 5, 50])
def test_validation_has_no_repeats_and_no_regularisation_images(tmp_path, reg_images):
    for number in range(12):
        picture(tmp_path / f"img/3_dog/{number}.png", caption=str(number))
    for number in range(reg_images):
        picture(tmp_path / f"reg/1_dog/{number}.png")
    params = {"data_dir": tmp_path, "val_fraction": 0.3, "batch_size": 1, **SMALL}
    loaders = [lp.load_recipe("image_caption", split=side, **params) for side in ("train", "val")]
    train, val = (Counter(batch["captions"][0] for batch in loader) for loader in loaders)
    assert train.pop("dog", 0) == train.total() * bool(reg_images)
    assert set(train.values()) == {3} and set(val.values()) == {1}
    assert sorted(map(int, [*train, *val])) == list(range(12))


@pytest.mark.parametrize("extension", [".tags", ".cap", ".wd14"])
def test_captions_with_another_extension_are_not_passed_over(tmp_path, extension):
    picture(tmp_path / "1_dog/a.png")
    (tmp_path / f"1_dog/a{extension}").write_text("tagged")
    with pytest.raises(lp.RecipeError, match=f"a{extension}"):
        captions(tmp_path)
    assert captions(tmp_path, caption_extension=extension) == ["tagged"]
    (tmp_path / "1_dog/a.txt").write_text("written")
    assert captions(tmp_path) == ["written"]


def test_pictures_generated_during_a_run_are_no_samples(tmp_path):
    picture(tmp_path / "a.png"), picture(tmp_path / "out/sample/lora_e000001_00_20240101120000_42.png")
    (tmp_path / "sample_prompts.txt").write_text("sks on the moon")
    assert captions(tmp_path, prompt="sks") == ["sks"]


def test_folders_that_may_not_be_for_training_are_named(tmp_path):
    picture(tmp_path / "dog/a.png"), picture(tmp_path / "reg/a.png")
    with pytest.raises(lp.RecipeError, match="reg_dir"):
        captions(tmp_path, prompt="sks")
    assert captions(tmp_path, prompt="sks", reg_dir="reg", class_prompt="dog") == ["sks", "dog"]
    assert captions(tmp_path, prompt="sks", repeats=False) == ["sks", "sks"]
    picture(tmp_path / "dog/rejected/b.png")
    (tmp_path / "dog").rename(tmp_path / "1_cat")
    with pytest.raises(lp.RecipeError, match="1_cat/rejected"):
        captions(tmp_path, ignore="reg")
    assert captions(tmp_path, ignore=["reg", "1_cat/rejected"]) == ["cat"]
    assert captions(tmp_path, ignore="reg", repeats=True) == ["cat", "cat"]


def test_what_lies_beside_img(tmp_path):
    picture(tmp_path / "img/a.png"), picture(tmp_path / "reg/1_dog/a.png")
    assert captions(tmp_path, prompt="sks") == ["sks", "dog"]
    picture(tmp_path / "img/2_dog/a.png"), picture(tmp_path / "model/a.png", caption="a fashion model")
    with pytest.raises(lp.RecipeError, match="repeats=True"):
        captions(tmp_path, ignore="img/a.png")


def test_alpha_as_the_mask_keeps_the_colours_under_it(tmp_path):
    Image.new("LA", (40, 40), (7, 51)).save(tmp_path / "a.png")
    picture(tmp_path / "class/b.png", 9)
    params = {"prompt": "a", "masks": "alpha", "class_dir": "class", "class_prompt": "b", "trainer_batch": True}
    batch = lp.load_recipe("image_caption", data_dir=tmp_path, **params, **SMALL).peek()
    assert levels(batch["pixel_values"]) == [7, 9]
    assert batch["masks"].mean((1, 2, 3)).tolist() == pytest.approx([0.2, 1])


def test_a_small_image_is_not_enlarged_or_duplicated(tmp_path):
    picture(tmp_path / "large.png", size=(100, 100)), picture(tmp_path / "small.png", size=(27, 20))
    pipe = image_caption(tmp_path, [32, 64], bucket_step=8, prompt="a", upscale=False)
    assert pipe.buckets == {(32, 32): 1, (64, 64): 1, (16, 24): 1}
    assert pipe.table["__key__"].to_pylist() == ["large.png@32", "large.png@64", "small.png@32"]


@pytest.mark.parametrize("reg_images", [0, 5])
def test_a_split_of_precomputed_results_equals_that_of_the_images(tmp_path, reg_images):
    for number in range(12):
        picture(tmp_path / f"data/img/3_dog/{number}.png", caption=str(number))
    for number in range(reg_images):
        picture(tmp_path / f"data/reg/1_dog/{number}.png")
    images = image_caption(tmp_path / "data", **SMALL).select("pixel_values")
    lp.precompute(images, lambda x: {"z": x["pixel_values"]}, tmp_path / "out", version="1", num_workers=0)
    results = lp.recipes.precomputed(tmp_path / "out", columns="*")
    assert not [name for name in results[0] if name.startswith("__")]
    for side in ("train", "val"):
        ours, theirs = (Counter(all_keys(lp.Loader(x.split(side, 0.5)))) for x in (results, images))
        assert ours == theirs
    assert set(ours.values()) == {1} and not any(key.startswith("reg/") for key in ours)


@pytest.mark.parametrize(
    ("folder", "config", "setting"),
    [
        ("dog", "[[datasets.subsets]]\nimage_dir = '/data/dog'\nnum_repeats = 5", "num_repeats = 5"),
        ("dog", "[general]\nnum_repeats=5\n[[datasets]]\n[[datasets.subsets]]\nimage_dir = 'dog'", "num_repeats = 5"),
        ("dog", "[[datasets]]\nsubsets = [{image_dir = '1_a', num_repeats = 1}, {is_reg = true}]", "is_reg = true"),
        ("3_dog", "[[datasets.subsets]]\nimage_dir = '3_dog'\nnum_repeats = 1", "num_repeats = 1"),
        ("3_dog", '[[datasets.subsets]]\nnum_repeats = 3\nimage_dir = "D:\\\\[a]\\\\3_dog\\\\"', None),
        ("dog", "[[datasets.subsets]]\nimage_dir = 'dog'\nnum_repeats = 1 # num_repeats = 5\nis_reg = false", None),
    ],
)
@pytest.mark.parametrize("name", ["image_caption", "kohya_cache"])
def test_the_repeats_of_a_dataset_config_are_not_lost(tmp_path, name, folder, config, setting):
    root, recipe = tmp_path / "data", getattr(lp.recipes, name)
    stem, visits = ("3_dog/a", 3) if folder == "3_dog" else ("a", 1)
    cache(root / f"{stem}_0070x0080_sdxl")
    picture(root / f"{stem}.png", caption="a")
    (root / "dataset.toml").write_text(config)
    if setting:
        with pytest.raises(lp.RecipeError, match=rf"dataset\.toml.*{setting}.*ignore=\['dataset\.toml'\]"):
            recipe(root)
    assert len(recipe(root, ignore=["dataset.toml"] * bool(setting))) == visits
    assert len(recipe(root, repeats=False)) == 1
