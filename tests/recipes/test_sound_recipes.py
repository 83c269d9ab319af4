"""video_caption with caption files, windows and sound, audio_caption, and what `check` and `inspect` say of sound."""

import shutil

import numpy as np
import pytest
import torch
import yaml

import latentpipes as lp
from latentpipes.cli import main
from latentpipes.formats.video.writer import write_clip
from tests.formats.beeps import ffmpeg, needs_ffmpeg
from tests.formats.clips import numbered, numbers
from tests.recipes.tools import in_order, whole

pytestmark = pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")

SMALL = {"resolution": (64, 128), "fps": 24, "audio_rate": 8000}


def rising(seconds):
    """A tone whose level is a quarter of the time."""
    time = np.arange(seconds * 8000) / 8000
    return (time / 4 * np.sin(2 * np.pi * 500 * time)).astype(np.float32)[None]


def times_in(audio):
    """Return the time of the middle of each sound of a batch."""
    return (audio[:, 0, audio.shape[2] // 2 - 160 :][:, :320].square().mean(1).mul(2).sqrt() * 4).tolist()


def frames_in(batch):
    return [numbers((video + 1) * 127.5) for video in batch["video"]]


@pytest.fixture
def clips(tmp_path):
    (root := tmp_path / "clips").mkdir()
    write_clip(root / "a.mp4", numbered(72), sound=rising(3))
    (root / "a.txt").write_text("first\n")
    (root / "a.json").write_text('{"url": "somewhere"}')
    return root


def test_windows_have_their_frames_sound_and_caption(clips):
    batches = in_order("video_caption", clips, windows=True, num_frames=[9, 30], batch_size=2, **SMALL)
    long, short = sorted(batches, key=lambda batch: -batch["video"].shape[1])
    assert frames_in(long) == [list(range(30)), list(range(30, 60))] and frames_in(short) == [list(range(60, 69))]
    assert times_in(long["audio"]) + times_in(short["audio"]) == pytest.approx([15 / 24, 45 / 24, 64.5 / 24], abs=0.03)
    assert long["audio"].shape == (2, 1, 10000) and long["captions"] == ["first"] * 2 and long["audio_mask"].all()


def test_the_sound_follows_a_random_start(clips):
    loader = lp.load_recipe("video_caption", data_dir=clips, num_frames=12, sample_method="clip", **SMALL)
    batches = [batch for _ in range(5) for batch in loader]
    middles = [frames_in(batch)[0][6] / 24 for batch in batches]
    assert len(set(middles)) > 2 and [times_in(x["audio"])[0] for x in batches] == pytest.approx(middles, abs=0.03)


def test_a_clip_without_sound(clips):
    write_clip(clips / "b.mp4", numbered(12))
    (clips / "b.txt").write_text("mute")
    with pytest.raises(lp.SampleError, match=r"b\.mp4"):
        whole("video_caption", clips, **SMALL)
    batch = whole("video_caption", clips, missing_audio="silence", missing="drop", **SMALL)
    assert batch["has_audio"].tolist() == [True, False] and not batch["audio_mask"][1].any()
    assert whole("video_caption", clips, missing_audio="drop", **SMALL)["captions"] == ["first"]


def test_a_manifest_with_times_is_not_read_as_whole_clips(clips):
    for name in ("a.txt", "a.json"):
        (clips / name).unlink()
    (clips / "scenes.csv").write_text("video,Start,End,caption\na.mp4,0,1,one\na.mp4,1.5,3,two\n")
    with pytest.raises(lp.RecipeError, match=r"scenes\.csv.*scenes=False"):
        whole("video_caption", clips)
    batch = whole("video_caption", clips, scenes=True, num_frames=2, resolution=(64, 128))
    assert frames_in(batch) == [[0, 23], [36, 71]]
    batch = whole("video_caption", clips, scenes=True, windows=True, num_frames=18, **SMALL)
    assert [frames[0] for frames in frames_in(batch)] == [0, 36, 54] and batch["captions"] == ["one", "two", "two"]
    columns = {"audio_column": "video", "caption_column": "caption", "rate": 8000}
    assert whole("audio_caption", clips, scenes=True, **columns)["audio_mask"].sum(1).tolist() == [8000, 12000]


def test_a_manifest_with_a_start_and_a_duration(clips):
    (clips / "a.json").unlink()
    (clips / "scenes.csv").write_text("video,offset,duration,caption\na.mp4,1.5,1,one\n")
    with pytest.raises(lp.RecipeError, match=r"scenes=\['offset', 'duration'\]"):
        whole("video_caption", clips, ignore="a.txt")
    params = {"scenes": ["offset", "duration"], "num_frames": 2, "resolution": (64, 128), "ignore": "a.txt"}
    assert frames_in(whole("video_caption", clips, **params)) == [[36, 59]]


def test_a_held_out_folder_is_not_trained_on(clips, tmp_path):
    for side in ("train", "val"):
        shutil.copytree(clips, tmp_path / "data" / side)
        (tmp_path / "data" / side / "a.txt").write_text(side)
    with pytest.raises(lp.RecipeError, match="split='train'"):
        whole("video_caption", tmp_path / "data")
    for side in ("train", "val"):
        assert whole("video_caption", tmp_path / "data", split=side)["captions"] == [side]


def test_audio_caption_takes_some_seconds_or_a_table(copy_of):
    root = copy_of("audio_caption")
    everything = whole("audio_caption", root)
    part = whole("audio_caption", root, seconds=0.55, random_start=False)
    assert torch.equal(part["audio"], everything["audio"][..., :8800])
    assert torch.equal(part["audio_mask"], everything["audio_mask"][:, :8800])
    rows = "".join(f"{path.name},{path.stem}\n" for path in sorted(root.glob("*.wav")))
    (root / "metadata.csv").write_text(f"file_name,text\n{rows}")
    listed = whole("audio_caption", root)
    assert torch.equal(listed["audio"], everything["audio"]) and listed["captions"][1] == "00001"


@needs_ffmpeg
def test_check_reports_missing_silent_and_mismatched_sound(tmp_path):
    write_clip(tmp_path / "good.mp4", numbered(72), sound=rising(3))
    write_clip(tmp_path / "mute.mp4", numbered(72))
    write_clip(tmp_path / "silent.mp4", numbered(72), sound=0 * rising(3))
    ffmpeg("-i", tmp_path / "good.mp4", "-af", "atrim=end=1.5", tmp_path / "short.mp4")
    ffmpeg("-i", tmp_path / "good.mp4", "-vf", "trim=end=1.5", tmp_path / "long.mp4")
    report = lp.check(lp.list_files(tmp_path).decode_audio("path", 8000, duration=1), num_workers=0)
    found = {problem.key: problem.message for problem in report.problems}
    wanted = {"mute.mp4": "no sound", "silent.mp4": "silent", "short.mp4": "lasts 1.5", "long.mp4": "picture 1.5"}
    assert found.keys() == wanted.keys() and all(wanted[key] in found[key] for key in found)
    assert report.counts == {"audio": 4}


@pytest.mark.parametrize("layout", ["captions", "labels"])
def test_inspect_prints_a_pipe_that_reads_the_sounds(layout, copy_of, capsys):
    root = copy_of("audio_caption")
    for number, path in enumerate(sorted(root.glob("*.txt")) if layout == "labels" else ()):
        path.rename(path.with_suffix(".cls")).write_text(str(number))
    assert main(["inspect", str(root), "--yaml"]) == 0
    batch = lp.load_recipe(yaml.safe_load(capsys.readouterr().out), batch_size=2, shuffle=False).peek()
    sound = batch["audio"]
    assert sound.shape[:2] == (2, 1) and sound.max() == pytest.approx(0.6, abs=0.02)
