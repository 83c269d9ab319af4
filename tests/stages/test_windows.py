"""`windows`, and `decode_frames` from a start, on clips whose frames show their number."""

import random

import numpy as np
import pytest
import torch

import latentpipes as lp
from latentpipes.formats.video import container
from tests.formats.clips import X265, both_backends, encode, numbered, numbers, remux
from tests.helpers import assert_same
from tests.stages.tools import metered

pytestmark = pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")

ENCODINGS = {
    "a.mp4": {},
    "a.mkv": {},
    "a.ts": {},
    "open.mp4": {"codec": "libx265", "options": {"x265-params": X265}},
    "refresh.mp4": {"options": {"x264-params": "keyint=12:intra-refresh=1"}},
    "vp8.webm": {"codec": "libvpx", "options": {"g": "12", "b": "1M"}},
    "intra.mov": {"codec": "mjpeg", "layout": "yuvj420p"},
    "a.avi": {"codec": "mpeg4", "options": {"g": "12", "bf": "2", "b": "1M"}},
}


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """Clips of 120 frames at 24 fps."""
    root = tmp_path_factory.mktemp("clips")
    for name, arguments in ENCODINGS.items():
        encode(root / name, numbered(120), **arguments)
    return root


def frames_of(pipe, fps=24, **arguments):
    return pipe.decode_frames("path", "length", to="video", start="start", fps=fps, **arguments)


def spans(pipe, fps=24):
    return [(round(row["start"] * fps), row["length"]) for row in pipe]


@pytest.mark.parametrize(
    ("arguments", "wanted"),
    [
        ({"frames": 40}, [(0, 40), (40, 40), (80, 40)]),
        ({"frames": [9, 49]}, [(0, 49), (49, 49), (98, 9), (107, 9)]),
        ({"frames": 50, "hop": 30}, [(0, 50), (30, 50), (60, 50)]),
        ({"frames": 10, "max_per_file": 3}, [(20, 10), (60, 10), (100, 10)]),
        ({"frames": 24, "start": 1, "end": "00:03.5"}, [(24, 24), (48, 24)]),
    ],
)
def test_the_longest_length_that_fits_is_taken_again_and_again(clips, arguments, wanted):
    for name in ENCODINGS:
        assert spans(lp.list_files(clips, name).windows("path", **arguments)) == wanted, name


@pytest.mark.parametrize("name", ENCODINGS)
@pytest.mark.parametrize(("fps", "hop"), [(24, None), (24, 5), (8, None), (16, 7), (48, None)])
def test_windows_have_the_frames_of_one_pass_in_any_order(clips, name, fps, hop):
    files = lp.list_files(clips, name)
    whole = files.decode_frames("path", 5 * fps, fps=fps)[0]["path"]
    assert numbers(whole) == [int(index * 24 / fps + 0.49 * min(24 / fps, 1)) for index in range(5 * fps)]
    pipe = frames_of(files.windows("path", 10, fps=fps, hop=hop), fps)
    assert len(pipe) == (5 * fps - 10) // (hop or 10) + 1
    for index in [*range(len(pipe)), *random.Random(0).sample(range(len(pipe)), 4)]:
        assert torch.equal(pipe[index]["video"], whole[index * (hop or 10) :][:10]), index


def test_windows_of_a_clip_that_is_stamped_in_the_order_of_decoding(clips, tmp_path):
    def restamped(packets):
        for index, packet in enumerate(packets):
            packet.pts = packet.dts = index * packet.duration
            yield packet

    remux(clips / "a.mp4", tmp_path / "a.mp4", restamped)
    pipe = frames_of(lp.list_files(tmp_path).windows("path", 1, fps=24, hop=7))
    assert [numbers(row["video"])[0] for row in pipe] == list(range(0, 120, 7))


def test_windows_whose_packets_are_too_large_to_keep(clips, monkeypatch):
    monkeypatch.setattr(container, "KEEP_BYTES", 2000)
    for name in ("a.mp4", "a.ts"):
        pipe = frames_of(lp.list_files(clips, name).windows("path", 17, fps=24))
        assert [number for row in pipe for number in numbers(row["video"])] == list(range(119))


@pytest.mark.parametrize("ending", ["mp4", "mkv", "ts"])
def test_a_late_window_reads_little_of_the_file(ending, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (60, 64, 128, 3), np.uint8)
    options = {"x264-params": "keyint=12:scenecut=0:qp=1", "preset": "ultrafast"}
    path = encode(tmp_path / f"a.{ending}", np.tile(noise, (20, 1, 1, 1)), options=options)
    with metered() as reading:
        assert len(lp.list_files(tmp_path).decode_frames("path", 9, start=45, fps=24)[0]["path"]) == 9
    assert reading.bytes < path.stat().st_size / 3


@both_backends
def test_a_list_of_scenes_in_any_spelling_of_time(clips, tmp_path, backend):
    text = "path;start;end\na.mp4;0;1,042\na.mp4;00:00:01.042;0:02.5\na.mp4;2,5;5\n"
    (tmp_path / "scenes.csv").write_text(text)
    scenes = lp.read_manifest(tmp_path / "scenes.csv", paths="path", root=clips)
    pipe = scenes.decode_frames("path", 2, start="start", end="end", backend=backend)
    assert [numbers(row["path"]) for row in pipe] == [[0, 24], [25, 59], [60, 119]]
    windows = frames_of(scenes.windows("path", 25, fps=24, start="start", end="end"), backend=backend)
    assert [numbers(row["video"]) for row in windows] == [list(range(n, n + 25)) for n in (0, 25, 60, 85)]
    with pytest.raises(lp.RecipeError, match="start=0"):
        len(scenes.windows("path", 25))


@pytest.mark.parametrize(
    ("columns", "cells", "arguments"),
    [
        ("Start Timecode,End Timecode", "0:00:01,0:00:03", {"start": "start timecode", "end": "end timecode"}),
        ("start_s,duration", "1,2", {"start": "start_s", "duration": "duration"}),
        ("timestamp", "\"['0:00:01.000', '0:00:03.000']\"", {"start": "timestamp", "end": "timestamp"}),
    ],
)
def test_windows_do_not_leave_their_scene_unnoticed(clips, tmp_path, columns, cells, arguments):
    (tmp_path / "scenes.csv").write_text(f"path,{columns}\na.mp4,{cells}\n")
    scenes = lp.read_manifest(tmp_path / "scenes.csv", paths="path", root=clips)
    assert [row["start"] for row in scenes.windows("path", 24, **arguments)] == [1, 2]
    assert len(scenes.windows("path", 24, start=0)) == 5
    for partial in ({}, {"start": arguments["start"]}):
        with pytest.raises(lp.PipeError, match="timestamp" if "," not in columns else "start=0"):
            len(scenes.windows("path", 24, **partial))


def test_a_date_is_not_the_time_of_a_scene(clips):
    table = lp.from_table({"path": [str(clips / "a.mp4")], "timestamp": ["2024-05-01"], "duration": [5]})
    assert len(table.windows("path", 24)) == 5


def test_rates_and_indices_come_from_columns(clips):
    rows = [{"fps": 12, "which": "[0, 3]"}, {"fps": "8", "which": "[1, 1]"}]
    pipe = lp.from_table([row | {"path": str(clips / "a.mkv"), "fps": str(row["fps"])} for row in rows])
    pipe = pipe.decode_frames("path", start=1, fps="fps", indices="which", report={"t": "start"})
    assert [(numbers(row["path"]), row["t"]) for row in pipe] == [([24, 30], 1), ([27, 27], 1.125)]
    own = frames_of(lp.list_files(clips, "a.mp4").windows("path", 60), "fps")
    assert numbers(own[1]["video"]) == list(range(60, 120))


def test_several_fields_share_their_frames_crop_and_flip(clips, tmp_path):
    table = {"path": [str(clips / "a.mp4")] * 6, "control": [str(clips / "a.mp4")] * 6}
    arguments = {"method": "clip", "size": 32, "crop": "random", "flip": 0.5, "report": {"t": "start"}}
    pipe = lp.from_table(table).decode_frames(["path", "control"], 5, to=["a", "b"], **arguments)
    assert all(torch.equal(row["a"], row["b"]) for row in pipe) and len({row["t"] for row in pipe}) > 3
    slower = encode(tmp_path / "slow.mp4", numbered(120), times=list(range(0, 240, 2)))
    mixed = lp.from_table(table | {"control": [str(slower)] * 6})
    with pytest.raises(lp.SampleError, match=r"slow\.mp4.*fps"):
        mixed.decode_frames(["path", "control"], 5)[0]
    row = mixed.decode_frames(["path", "control"], 5, start=1, fps=12)[0]
    assert (numbers(row["path"]), numbers(row["control"])) == ([24, 26, 28, 30, 32], [12, 13, 14, 15, 16])


def test_windows_stay_on_their_clips_side_and_can_be_excluded(clips, tmp_path):
    files = lp.list_files(clips)
    pipe = files.windows("path", 40, fps=24)
    held_out = [row["path"] for row in files.split("val", 0.4)]
    assert [row["path"] for row in pipe.split("val", 0.4)] == [path for path in held_out for _ in range(3)] != []
    (tmp_path / "bad.txt").write_text("a.mp4@1.667+40\na.mkv\n")
    keys = set(pipe.table["__key__"].to_pylist()) - set(pipe.exclude(tmp_path / "bad.txt").table["__key__"].to_pylist())
    assert keys == {"a.mp4@1.667+40", "a.mkv@0.000+40", "a.mkv@1.667+40", "a.mkv@3.333+40"}


def test_batches_do_not_depend_on_the_workers(clips):
    pipe = frames_of(lp.list_files(clips, "a.m*").windows("path", [9, 17], fps=16), 16).batch(2, by="length")
    assert_same(list(lp.Loader(pipe, num_workers=2)), list(lp.Loader(pipe)))


def test_too_little_of_a_clip_is_an_error_that_names_it(clips):
    files = lp.list_files(clips, "a.mp4")
    for attempt, advice in (
        (lambda: len(files.windows("path", 121)), "short='drop'"),
        (lambda: len(files.windows("path", 9, start=1000, end=3000)), "in seconds"),
        (lambda: files.decode_frames("path", 9, end=3000)[0], "in seconds"),
        (lambda: files.decode_frames("path", 9, start=5, fps=24)[0], "ends at 5 s"),
        (lambda: files.decode_frames("path", 25, start=4, fps=24)[0], "24 frames"),
    ):
        with pytest.raises(lp.SampleError, match=advice) as raised:
            attempt()
        assert raised.value.file == str(clips / "a.mp4")
    with pytest.warns(lp.PipeWarning, match="Dropped 1 of 1"):
        assert len(files.windows("path", 121, short="drop").table) == 0


@pytest.mark.parametrize(
    "build",
    [
        lambda x: x.windows("path", 9, fps=8).decode_frames("path", 9, fps=8),
        lambda x: x.windows("path", 9, fps=8).decode_frames("path", 9, start="start"),
        lambda x: x.windows("path", 9, fps=8).decode_frames("path", 9, start="start", fps=16),
        lambda x: x.windows("path", 9, fps=8).decode_frames("path", start="start", fps=8),
        lambda x: x.windows("path", 9, fps=8).decode_frames("path", 9, start="start", fps=8, method="clip"),
        lambda x: x.windows("path", 9, fps=8).decode_audio("path", 8000),
        lambda x: x.windows("path", 9, fps=8).decode_audio("path", 8000, start="start"),
        lambda x: lp.mix([x.windows("path", 9)]).decode_frames("path", 9),
        lambda x: x.decode_frames("path", to="v", method="clip").decode_audio("path", 8000, duration=1),
        lambda x: x.decode_frames("path", to="v", start=2).decode_audio("path", 8000),
        lambda x: x.decode_audio("path", 8000, to="a", start="random", duration=1).decode_frames("path"),
    ],
)
def test_a_pipe_that_would_decode_another_part_says_what_to_give(clips, build):
    with pytest.raises(lp.RecipeError, match="start='"):
        build(lp.list_files(clips))


def test_narrow_pads_a_short_tensor(tmp_path):
    for length in (3, 9):
        np.save(tmp_path / f"{length}.npy", np.arange(1, 2 * length + 1, dtype=np.float32).reshape(2, length))
    files = lp.list_files(tmp_path).load_numpy("path", to="z")
    batch = lp.Loader(files.narrow("z", dim=1, length=3, step=2, short="pad", pad_value=-1).batch(2)).peek()
    assert batch["z"].tolist() == [[[1, 3, -1], [4, 6, -1]], [[1, 3, 5], [10, 12, 14]]]
    assert batch["z_mask"].tolist() == [[True, True, False], [True] * 3]
    assert files.narrow("z", dim=-1, length=5, start="center", short="pad")[0]["z"][0].tolist() == [1, 2, 3, 0, 0]
