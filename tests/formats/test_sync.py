"""In every window, picture and sound agree with each other and with what the ffmpeg program plays."""

import numpy as np
import pytest

import latentpipes as lp
from tests.formats.beeps import RATE, beep_times, ffmpeg, flash_times, needs_ffmpeg, played, write_beeps

pytestmark = needs_ffmpeg

H264 = "-c:v libx264 -preset veryfast -b_strategy 0 -pix_fmt yuv420p"
CODECS = {
    "mp4": f"{H264} -c:a aac",
    "mov": f"{H264} -c:a pcm_s24le",
    "mkv": f"{H264} -c:a aac",
    "webm": "-c:v libvpx-vp9 -deadline realtime -c:a libopus",
    "ts": f"{H264} -c:a aac",
}
TIMINGS = {
    "plain": "",
    "late sound": "-af atrim=start=0.37",
    "late picture": "-vf trim=start=0.36 -vsync vfr",
    "gap": r"-af aselect=not(between(t\,4\,4.7))",
    "variable rate": r"-vf select=not(between(t\,3.9\,5.1)+between(t\,6.7\,7.3)*mod(n\,3)) -vsync vfr",
}
OTHERS = {
    "fragments.mp4": f"{H264} -c:a aac -movflags frag_keyframe+delay_moov",
    "mp3.mp4": f"{H264} -c:a libmp3lame -ac 2",
    "open_gop.mkv": "-c:v libx265 -preset ultrafast -x265-params pools=none:log-level=none -c:a flac",
    "vorbis.webm": "-c:v libvpx -auto-alt-ref 1 -lag-in-frames 8 -c:a libvorbis",
    "broadcast.ts": "-c:v mpeg2video -bf 2 -c:a ac3 -ac 2",
    "wrapping.ts": f"{H264} -c:a mp2 -output_ts_offset 95437",  # its 33-bit clock runs over
    "pcm.avi": "-c:v mpeg4 -c:a pcm_s16le",
    "program.mpg": "-c:v mpeg2video -bf 2 -c:a mp2",
}


def assert_in_sync(path):
    flashes, beeps, seconds = played(path)
    pipe = lp.list_files(path.parent, path.name).windows("path", 50, fps=25, hop=19)
    pipe = pipe.decode_frames("path", "length", to="video", start="start", fps=25)
    pipe = pipe.decode_audio("path", RATE, to="audio", start="start", duration="duration")
    assert len(pipe) == (round(seconds * 25) - 50) // 19 + 1
    compared = 0
    for window in pipe:
        start = window["start"]
        assert window["audio"].shape == (1, 2 * RATE)
        seen = start + flash_times(window["video"].float().mean((1, 2, 3)), np.arange(50) / 25)
        heard = start + beep_times(window["audio"][0])
        found = [times[(times > start + 0.1) & (times < start + 1.9)] for times in (seen, heard, flashes, beeps)]
        assert len({*map(len, found)}) == 1, (start, found)
        for ours, theirs, seconds in ((0, 1, 0.015), (0, 2, 0.002), (1, 3, 0.008)):
            assert np.abs(found[ours] - found[theirs]).max(initial=0) <= seconds, (start, found)
        compared += len(found[0])
    assert compared > 10


@pytest.mark.parametrize("timing", TIMINGS)
@pytest.mark.parametrize("container", CODECS)
def test_streams_with_their_own_starts_gaps_and_rates(container, timing, tmp_path):
    codecs = CODECS[container].replace("pcm_s24le", "alac") if timing == "gap" else CODECS[container]  # PCM has no gaps
    assert_in_sync(write_beeps(tmp_path / f"a.{container}", f"{codecs} {TIMINGS[timing]}"))


@pytest.mark.parametrize("name", OTHERS)
def test_other_codecs_and_containers(name, tmp_path):
    assert_in_sync(write_beeps(tmp_path / name, OTHERS[name], 48000))


@pytest.mark.parametrize("container", ["mp4", "mov", "mkv"])
def test_a_clip_that_was_cut_between_keyframes_without_encoding(container, tmp_path):
    """MP4 and MOV get an edit list that hides the start."""
    whole = write_beeps(tmp_path / "whole.mp4", CODECS["mp4"])
    ffmpeg("-ss", 2.36, "-i", whole, "-c", "copy", tmp_path / f"a.{container}")
    assert_in_sync(tmp_path / f"a.{container}")


def test_a_recording_that_starts_within_a_gop(tmp_path):
    data = write_beeps(tmp_path / "whole.ts", CODECS["ts"]).read_bytes()
    (tmp_path / "a.ts").write_bytes(data[len(data) // 188 // 20 * 188 :])
    assert_in_sync(tmp_path / "a.ts")


def test_joined_recordings_cannot_be_cut_by_time(tmp_path):
    path = write_beeps(tmp_path / "a.ts", f"{CODECS['ts']} -mpegts_flags initial_discontinuity")
    path.write_bytes(2 * path.read_bytes())
    with pytest.raises(lp.SampleError, match=r"a\.ts.*-c copy"):
        len(lp.list_files(tmp_path).windows("path", 50))


def test_the_sound_follows_a_start_that_the_frames_drew_and_the_other_way_round(tmp_path):
    files = lp.from_table({"path": [str(write_beeps(tmp_path / "a.mp4", CODECS["mp4"]))] * 8})
    report = {"began": "start", "lasts": "duration"}
    frames_first = files.decode_frames("path", 75, to="video", method="clip", report=report)
    frames_first = frames_first.decode_audio("path", RATE, to="audio", start="began", duration="lasts")
    sound_first = files.decode_audio("path", RATE, to="audio", start="random", duration=3, report={"began": "start"})
    sound_first = sound_first.decode_frames("path", 75, to="video", start="began", fps=25)
    for pipe, tolerance in ((frames_first, 0.002), (sound_first, 0.021)):  # a drawn time lies between two frames
        assert len({sample["began"] for sample in pipe}) > 4
        for sample in pipe:
            seen = flash_times(sample["video"].float().mean((1, 2, 3)), np.arange(75) / 25)
            heard = beep_times(sample["audio"][0])
            assert sample["audio"].shape == (1, 3 * RATE)
            assert np.abs(heard - seen[(seen > 0.05) & (seen < 2.95)][:, None]).min(1).max() <= tolerance
