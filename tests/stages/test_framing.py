"""Random crops, flips, ranges and their reports, against Pillow."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import latentpipes as lp
from tests.helpers import assert_same


@pytest.fixture
def files(tmp_path):
    """A wide picture, and one that is tall once it is upright."""
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 22, 3), np.uint8))
    image.save(tmp_path / "a.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    image.save(tmp_path / "b.jpg", exif=exif)
    return lp.list_files(tmp_path)


def scaled(path, flipped):
    image = ImageOps.exif_transpose(Image.open(path))
    image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BICUBIC)
    return torch.from_numpy(np.array(ImageOps.mirror(image) if flipped else image)).permute(2, 0, 1)


@pytest.mark.parametrize("stage", ["load_image", "resize"])
@pytest.mark.parametrize("crop", ["center", "random"])
def test_the_report_says_where_the_pixels_come_from(files, stage, crop):
    options = {"size": 8, "mode": "cover", "crop": crop, "flip": 0.5, "report": "did"}
    pipe = lp.mix([files], repeat=[60])
    if stage == "resize":
        pipe = pipe.load_image("path", to="a").load_image("path", to="b").resize(["a", "b"], **options)
    else:
        pipe = pipe.load_image("path", to="a", **options)
    batch, seen = lp.Loader(pipe.batch(120)).peek(), set()
    did = {name: values.tolist() for name, values in batch["did"].items()}
    for row, (path, (top, left), flipped) in enumerate(zip(batch["path"], did["offset"], did["flipped"], strict=True)):
        whole = scaled(path, flipped)
        assert torch.equal(batch["a"][row], whole[:, top : top + 8, left : left + 8])
        assert (did["original_size"][row], did["size"][row]) == ([2 * side for side in whole.shape[1:]], [8, 8])
        seen.add((top, left, flipped))
    assert torch.equal(batch.get("b", batch["a"]), batch["a"])
    everywhere = {(*place, flipped) for n in range(4) for place in [(n, 0), (0, n)] for flipped in (False, True)}
    assert seen == (everywhere if crop == "random" else {(2, 0, False), (2, 0, True), (0, 2, False), (0, 1, True)})


def test_draws_change_with_the_epoch_and_resume(files):
    pipe = lp.mix([files], repeat=[8]).load_image("path", size=8, mode="cover", crop="random", flip=0.5).batch(16)
    loader, again = lp.Loader(pipe), lp.Loader(pipe)
    (first,) = loader
    again.load_state_dict(loader.state_dict())
    (second,) = loader
    assert not torch.equal(first["path"], second["path"])
    assert_same(list(again), [second])


def test_flip_mirrors_fields_together(files):
    plain = files.take(1).load_image("path").map(lambda sample: sample | {"mask": sample["path"][0] > 128})
    batch = lp.Loader(lp.mix([plain], repeat=[200]).flip(["path", "mask"], 0.25, report="flipped").batch(200)).peek()
    assert 30 < batch["flipped"].sum() < 70
    for name in ("path", "mask"):
        assert (batch[name][batch["flipped"]] == plain[0][name].flip(-1)).all()
        assert (batch[name][~batch["flipped"]] == plain[0][name]).all()
    assert torch.equal(plain.flip("path", 1, dim=-2)[0]["path"], plain[0]["path"].flip(1))


def test_to_range(files):
    levels = files.load_image("path")[0]["path"].float()
    assert_same(files.load_image("path", to_range=(-1, 1))[0]["path"], (levels - 127.5) / 127.5)
    assert_same(files.load_image("path").resize("path", (16, 22), to_range=(0, 1))[0]["path"], levels / 255)
    with pytest.raises(lp.SampleError, match="needs uint8"):
        files.load_image("path", to_range=(0, 1)).resize("path", 8, to_range=(-1, 1))[0]


@pytest.mark.parametrize("quick", [False, True])
def test_an_optional_picture_is_passed_by(files, tmp_path, quick):
    Image.new("RGB", (6, 4)).save(tmp_path / "a.mask.bmp")
    pipe = lp.list_files(tmp_path, ["*.png", "*.jpg"]).pair("path", suffix=".mask.bmp", to="mask", optional=True)
    pipe = pipe.probe("mask").load_image("mask", report={"size": "size"})
    assert (pipe[0]["shape"], pipe[0]["mask"].shape, pipe[0]["size"].tolist()) == ([4, 6], (3, 4, 6), [4, 6])
    assert (pipe[1]["shape"], pipe[1]["mask"], pipe[1]["size"]) == (None, None, None)
    filled = pipe.fill_missing("mask", 0, shape=(3, 4, 6), dtype="uint8").select("mask")
    assert lp.check(filled, quick=quick, num_workers=0).ok


@pytest.mark.parametrize("quick", [False, True])
def test_sizes_from_a_column_and_reports_as_fields_pass_a_check(files, quick):
    pipe = (
        files.probe("path", size=[(4, 8), (8, 4)])
        .load_image("path", size="shape", mode="cover", crop="random", to_range=(-1, 1), report={"at": "offset"})
        .flip("path", report="flipped")
        .select("path", "at", "flipped")
    )
    assert [sample["path"].shape for sample in pipe] == [(3, 4, 8), (3, 8, 4)]
    assert lp.check(pipe.batch(2, by="shape"), quick=quick, num_workers=0).ok
    assert not lp.check(pipe.batch(2), quick=quick, num_workers=0).ok


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crop": "random", "size": 8, "mode": "stretch"}, "mode='cover'"),
        ({"flip": 2}, "probability"),
        ({"to_range": (1, 1)}, "black, white"),
        ({"report": {"at": "ofset"}}, "Did you mean 'offset'"),
    ],
)
def test_arguments_that_cannot_work(files, options, message):
    with pytest.raises(lp.RecipeError, match=message):
        files.load_image("path", **options)


@pytest.mark.parametrize("values", [[False, True], [0, 1], ["False", "true"], ["0", "1"]])
@pytest.mark.parametrize("crop", ["center", "random"])
def test_a_column_decides_the_flip_and_the_offset_follows(files, values, crop):
    """SDXL's training scripts mirror the scaled picture, and then report where they crop it."""
    pipe = lp.mix([files], repeat=[10]).variants({"mirror": values}).load_image("path", to="whole")
    pipe = pipe.load_image("path", to="a", size=8, crop=crop, flip="mirror", report="did").flip("whole", "mirror")
    samples = list(pipe)
    assert {sample["mirror"] for sample in samples} == set(values)
    for sample in samples:
        flipped, (top, left) = sample["mirror"] == values[1], sample["did"]["offset"].tolist()
        assert sample["did"]["flipped"] is flipped
        assert torch.equal(sample["a"], scaled(sample["path"], flipped)[:, top : top + 8, left : left + 8])
        upright = np.array(ImageOps.exif_transpose(Image.open(sample["path"])))
        assert np.array_equal(sample["whole"].permute(1, 2, 0), upright[:, ::-1] if flipped else upright)
        assert sample["did"]["original_size"].tolist() == list(upright.shape[:2])


@pytest.mark.parametrize("value", [None, 0.5, "left"])
def test_a_flip_column_holds_true_or_false(files, value):
    with pytest.raises(lp.SampleError, match=f"'mirror' is {value!r}"):
        files.variants({"mirror": [value]}).load_image("path", flip="mirror")[0]
