"""Frame rates, strides, short clips, and lengths and sizes from columns."""

import math
from fractions import Fraction

import pytest
import torch
from PIL import Image

import latentpipes as lp
from latentpipes.formats.video.writer import write_clip
from tests.formats.clips import both_backends, encode, numbered, numbers


def frames(pipe, *arguments, **options):
    return numbers(pipe.decode_frames("path", *arguments, **options)[0]["path"])


def nearest(count, rate, fps):
    """For each tick of `fps` the frame nearest in time, the earlier in a tie, while the clip lasts."""
    ticks = (math.ceil(Fraction(tick) * rate / fps - Fraction(1, 2)) for tick in range(10 * count))
    return [index for index in ticks if index < count]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return lp.list_files(encode(tmp_path_factory.mktemp("clip") / "a.mp4").parent)


@pytest.mark.parametrize(
    ("name", "codec", "rate"),
    [
        ("a.mp4", "libx264", 24),
        ("a.mp4", "libx264", Fraction(30000, 1001)),
        ("a.mkv", "libx264", 24),
        ("a.mkv", "libx264", 60),
        ("a.ts", "libx264", 25),
        ("a.avi", "mpeg4", 30),
        ("a.mpg", "mpeg2video", 25),
        ("a.webm", "libvpx", 24),
        ("a.h264", "libx264", 30),
    ],
)
def test_a_rate_gives_the_nearest_frames_and_probe_counts_them(name, codec, rate, tmp_path):
    write_clip(tmp_path / name, numbered(40), fps=float(rate), codec=codec)
    files = lp.list_files(tmp_path)
    facts = files.probe("path", columns=["frames", "fps", "seconds"])[0]
    assert (facts["frames"], facts["fps"], facts["seconds"]) == (40, round(float(rate), 6), round(float(40 / rate), 6))
    for fps in (8, 16, rate):
        expected = nearest(40, rate, fps)
        assert frames(files, 100, fps=float(fps), short="keep") == expected
        assert files.probe("path", fps=float(fps))[0]["shape"] == [len(expected), 64, 128]


@both_backends
def test_rates_strides_and_limits(clip, backend):
    assert frames(clip, 6, fps=48, backend=backend) == [0, 0, 1, 1, 2, 2]
    assert frames(clip, 4, stride=5, backend=backend) == [0, 5, 10, 15]
    assert frames(clip, indices=[1, -1], fps=8, backend=backend) == [3, 39]
    assert frames(clip, 9, fps=8, max_seconds=0.5, short="keep", backend=backend) == [0, 3, 6, 9]


@pytest.mark.parametrize("ending", ["mp4", "mkv"])
def test_a_variable_rate_holds_a_frame_as_long_as_a_player_does(ending, tmp_path):
    times = [*range(20), *range(44, 64)]  # frame 19 stays for a second
    encode(tmp_path / f"a.{ending}", times=times, options={"bf": "0"})
    files = lp.list_files(tmp_path)
    expected = [max(index for index, time in enumerate(times) if time <= tick) for tick in range(0, 64, 3)]
    assert frames(files, 100, fps=8, short="keep") == expected
    facts = files.probe("path", columns=["frames", "seconds", "fps"], fps=8)[0]
    assert (facts["frames"], facts["seconds"], facts["fps"]) == pytest.approx((22, 64 / 24, 15), abs=0.01)


@pytest.mark.parametrize("ending", ["gif", "webp", "png"])
def test_an_animation_has_times_too(ending, tmp_path):
    first, *rest = map(Image.fromarray, numbered(5))
    first.save(tmp_path / f"a.{ending}", save_all=True, append_images=rest, duration=[100, 100, 300, 100, 100])
    files = lp.list_files(tmp_path)
    assert frames(files, 100, fps=10, short="keep") == [0, 1, 2, 2, 2, 3, 4]
    assert files.probe("path", columns="seconds", format="video")[0]["seconds"] == 0.7


@pytest.mark.parametrize(("pace", "step", "starts"), [({"stride": 12}, 12, range(4)), ({"fps": 2.4}, 10, [0])])
def test_a_random_start_reaches_every_place_that_fits(clip, pace, step, starts):
    loader = lp.Loader(lp.mix([clip], repeat=[24]).decode_frames("path", 4, method="clip", **pace).batch(24))
    found = {tuple(numbers(video)) for video in loader.peek()["path"]}
    assert found == {tuple(range(start, start + 4 * step, step)) for start in starts}


def test_short_clips(clip):
    sample = clip.decode_frames("path", 5, stride=15, short="repeat", report={"count": "frames"})[0]
    assert (numbers(sample["path"]), sample["count"]) == ([0, 15, 30, 30, 30], 3)
    assert frames(clip, 50, short="keep") == list(range(40)) == frames(clip, 40, short="error")
    batch = lp.Loader(clip.decode_frames("path", 5, stride=15, short="keep").collate({"path": "pad"})).peek()
    assert batch["path_mask"].tolist() == [[True] * 3]
    strict = clip.decode_frames("path", 28, fps=16, short="error")
    with pytest.raises(lp.SampleError, match=r"a\.mp4.* 27 frames at 16 fps.* 28 "):
        strict[0]
    assert not lp.check(strict, quick=True, num_workers=0).ok


def test_lengths_and_sizes_from_columns(tmp_path):
    for name, pixels in {"a": numbered(40), "b": numbered(38), "c": numbered(12).swapaxes(1, 2)}.items():
        write_clip(tmp_path / f"{name}.mp4", pixels)
    pipe = (
        lp.list_files(tmp_path)
        .probe("path", columns=["frames", "height", "width"], fps=16, size=[(32, 64), (64, 32)])
        .derive("length", fn=lambda row: (row["frames"] - 1) // 4 * 4 + 1)
        .batch(2, by=["length", "height", "width"])
        .decode_frames("path", "length", fps=16, size=("height", "width"), mode="cover", short="error")
    )
    wide, tall = sorted((batch["path"] for batch in lp.Loader(pipe)), key=len, reverse=True)
    assert (wide.shape, tall.shape) == ((2, 25, 3, 32, 64), (1, 5, 3, 64, 32))
    assert numbers(wide[1]) == nearest(38, 24, 16)[:25]
    assert lp.check(pipe, quick=True, num_workers=0).ok and lp.check(pipe, num_workers=0).ok


def test_numbers_in_text_stay_numbers_and_bad_cells_are_named(clip):
    assert clip.decode_frames("path", "2", size="16")[0]["path"].shape == (2, 3, 16, 16)
    assert len(frames(clip.derive("n", template="3"), "n")) == 3
    for value in (0, None, 2.5, "many"):
        with pytest.raises(lp.SampleError, match=r"'n' is .* whole number above 0"):
            frames(clip.derive("n", fn=lambda row, value=value: value), "n")


def test_a_random_crop_is_the_same_in_all_frames_and_reported(clip):
    whole = clip.decode_frames("path", 3, size=(32, 64))[0]["path"]
    pipe = lp.mix([clip], repeat=[6]).decode_frames(
        "path", 3, size=32, mode="cover", crop="random", flip=0.5, report="did"
    )
    for sample in pipe:
        did, left = sample["did"], sample["did"]["offset"][1]
        assert torch.equal(sample["path"], (whole.flip(-1) if did["flipped"] else whole)[..., left : left + 32])
        assert (did["original_size"].tolist(), did["frames"]) == ([64, 128], 3)
    assert len({int(sample["did"]["offset"][1]) for sample in pipe}) > 2


@pytest.mark.parametrize(
    "options", [{"fps": 0}, {"fps": 8, "stride": 2}, {"fps": 8, "method": "random"}, {"stride": 2, "indices": [0]}]
)
def test_arguments_that_cannot_work(clip, options):
    with pytest.raises(lp.RecipeError, match=r"fps|stride"):
        clip.decode_frames("path", **options)
