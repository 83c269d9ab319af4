"""The options of `load_image` and `decode_frames` reach the decoders, and `check --quick` agrees on shapes."""

from fractions import Fraction

import pytest
from PIL import Image

import latentpipes as lp
from tests.formats.clips import encode, numbered
from tests.formats.test_image import SWAPPED


def test_background_and_icc(tmp_path):
    image = Image.new("RGBA", (2, 1), (255, 0, 0, 255))
    image.putpixel((1, 0), (9, 9, 9, 0))
    image.save(tmp_path / "a.png", icc_profile=SWAPPED)
    files = lp.list_files(tmp_path)
    assert files.load_image("path")[0]["path"][:, 0].T.tolist() == [[0, 0, 255], [255, 255, 255]]
    stored = files.load_image("path", background=None, icc=False)[0]["path"]
    assert stored[:, 0].T.tolist() == [[255, 0, 0], [9, 9, 9]]
    shown = files.load_image("path", background=(1, 2, 3), icc=True)[0]["path"]
    assert shown[:, 0].T.tolist() == [[0, 0, 255], [1, 2, 3]]
    assert files.decode_frames("path", 1)[0]["path"][0, :, 0].T.tolist() == [[0, 0, 255], [255, 255, 255]]
    with pytest.raises(lp.RecipeError, match="not a colour"):
        files.load_image("path", background="whit")


@pytest.mark.parametrize("quick", [False, True])
def test_square_pixels(tmp_path, quick):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    encode(tmp_path / "narrow.mp4", numbered(2)[:, :, :64], prepare=widen)
    encode(tmp_path / "square.mp4", numbered(2))
    files = lp.list_files(tmp_path)
    assert [sample["shape"] for sample in files.probe("path", square_pixels=False)] == [[2, 64, 64], [2, 64, 128]]
    assert [sample["shape"] for sample in files.probe("path")] == [[2, 64, 128]] * 2
    pipe = files.decode_frames("path", 2).batch(2)
    assert lp.Loader(pipe).peek()["path"].shape == (2, 2, 3, 64, 128)
    assert lp.check(pipe, quick=quick, num_workers=0).ok
