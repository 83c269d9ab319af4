"""Parts of audio files against the whole file as the ffmpeg program decodes it."""

import gc
import tarfile
import wave

import numpy as np
import psutil
import pytest
import torch

import latentpipes as lp
from tests.formats.beeps import decoded, ffmpeg, needs_ffmpeg
from tests.formats.clips import encode
from tests.servers import http_server
from tests.stages.tools import metered

pytestmark = needs_ffmpeg

SWEEP = "aevalsrc=0.4*sin(2*PI*(200+150*t)*t)|0.2*sin(2*PI*(900-40*t)*t):d=6:s="
FILES = {
    "s16.wav": "",
    "u8.wav": "-c:a pcm_u8",
    "s24.wav": "-c:a pcm_s24le",
    "float.wav": "-c:a pcm_f32le",
    "a.flac": "",
    "a.aiff": "",
    "alac.m4a": "-c:a alac",
    "a.m4a": "-aac_pns 0",
    "a.mp3": "",
    "vbr.mp3": "-q:a 7",
    "bare.mp3": "-q:a 7 -write_xing 0",
    "a.ogg": "",
    "a.opus": "",
    "a.mka": "-c:a libopus",
    "a.webm": "",
    "a.mp4": "-aac_pns 0",
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("sounds")
    outputs = [part for name, options in FILES.items() for part in (*options.split(), root / name)]
    ffmpeg("-f", "lavfi", "-i", f"{SWEEP}44100", *outputs)
    return root


def read(path, rate=16000, **arguments):
    return lp.from_table({"path": [str(path)]}).decode_audio("path", rate, to="audio", **arguments)[0]


def write_wav(path, samples, rate=8000):
    with wave.open(str(path), "wb") as file:
        file.setparams((len(samples), 2, rate, 0, "NONE", ""))
        file.writeframes((np.asarray(samples).T * 32768).astype("<i2").tobytes())
    return path


@pytest.mark.parametrize("rate", [16000, 44100])
@pytest.mark.parametrize("name", FILES)
def test_a_part_is_that_slice_of_the_whole(files, name, rate):
    whole = decoded(files / name, "-af", f"aformat=flt,aresample={rate}").reshape(-1, 2).T
    tolerance = 0.4 if name in ("a.mka", "a.webm") else 2e-3  # Matroska rounds its times to a millisecond
    for start in (0, 0.01, 0.31, 2.3456, 4.9):
        got = read(files / name, rate, start=start, duration=1, channels=2)["audio"].numpy()
        wanted = whole[:, round(start * rate) :][:, :rate]
        assert got.shape == (2, rate) and got.dtype == np.float32
        if tolerance < 0.1:
            assert np.abs(got - wanted)[:, 40 * (start == 0) :].max() < tolerance, start
        else:
            lag = np.correlate(got[0], wanted[0, 400:-400], "valid").argmax() - 400
            assert abs(lag) <= rate / 1000
    everything = read(files / name, rate, channels=None)["audio"]
    assert everything.shape[0] == 2 and abs(everything.shape[1] - whole.shape[1]) <= rate * 0.025


@pytest.mark.parametrize("name", FILES)
def test_probe_gives_the_format_and_the_length(files, name):
    facts = ["has_audio", "sample_rate", "channels", "audio_seconds", "seconds"]
    pipe, is_like_a_clip = lp.list_files(files, name), name in ("a.webm", "a.mp4")
    row = pipe.probe("path", columns=facts).probe("path", format="audio" if is_like_a_clip else None)[0]
    assert pipe.probe("path", columns="seconds")[0]["seconds"] == row["seconds"]
    for arguments in [{}, {"columns": "frames"}, {"columns": "seconds", "format": "video"}] * is_like_a_clip:
        with pytest.raises(lp.SampleError, match=r"no video stream.*format='audio'"):
            len(pipe.probe("path", **arguments))
    rate = 48000 if name in ("a.opus", "a.mka", "a.webm") else 44100
    assert (row["has_audio"], row["sample_rate"], row["channels"]) == (True, rate, 2)
    assert row["seconds"] == row["audio_seconds"] == pytest.approx(len(decoded(files / name)) / 2 / rate, abs=0.025)
    assert row["shape"] == [2, round(row["seconds"] * rate)]


def test_resampling_leaves_no_thread_for_a_fork_to_find(files):
    read(files / "a.flac")
    gc.collect()
    threads = psutil.Process().num_threads()
    read(files / "a.flac")
    assert psutil.Process().num_threads() <= threads


def test_channels_are_mixed_at_their_level(tmp_path):
    stereo, mono = write_wav(tmp_path / "2.wav", [[0.5] * 99, [0.25] * 99]), write_wav(tmp_path / "1.wav", [[0.5] * 99])
    assert read(stereo, 8000)["audio"].unique().tolist() == [0.375]
    assert read(mono, 8000, channels=2)["audio"].tolist() == [[0.5] * 99] * 2
    for layout, count, rear_left in (("5.1", 6, 4), ("7.1", 8, 6)):
        levels = "|".join("0.5" if index in (3, rear_left) else "0" for index in range(count))  # 3 is the subwoofer
        ffmpeg("-f", "lavfi", "-i", f"aevalsrc={levels}:c={layout}:d=0.3", tmp_path / "n.flac")
        wanted = decoded(tmp_path / "n.flac", "-af", "aresample=ochl=stereo:rematrix_maxval=1")[:2]
        assert read(tmp_path / "n.flac", 44100, channels=2)["audio"][:, 9].tolist() == pytest.approx(wanted, abs=1e-4)
        kept = read(tmp_path / "n.flac", channels=None)["audio"][:, 999]
        assert kept.tolist() == pytest.approx(list(map(float, levels.split("|"))), abs=1e-3)


def test_short_sound(tmp_path):
    path = write_wav(tmp_path / "a.wav", [np.arange(1, 8001) / 32768])
    with pytest.raises(lp.SampleError, match=r"a\.wav.*1\.00 s.*short='pad'"):
        read(path, 8000, duration=1.5)
    stored = read(path, 8000)["audio"][0]
    padded = read(path, 8000, start=0.5, duration=1, short="pad")
    assert torch.equal(padded["audio"][0], torch.cat([stored[4000:], torch.zeros(4000)]))
    assert padded["audio_mask"].tolist() == [True] * 4000 + [False] * 4000
    assert torch.equal(read(path, 8000, duration=2.5, short="repeat")["audio"][0], stored.repeat(3)[:20000])
    assert torch.equal(read(path, 8000, duration=2.5, short="keep")["audio"][0], stored)
    assert torch.equal(read(path, 8000, duration=1.05)["audio"][0], torch.cat([stored, torch.zeros(400)]))


def test_a_clip_without_sound(tmp_path):
    path = encode(tmp_path / "mute.mp4")
    with pytest.raises(lp.SampleError, match=r"mute\.mp4.*missing='silence'"):
        read(path, duration=1)
    sample = read(path, duration=1, channels=2, missing="silence")
    assert sample["has_audio"] is False and torch.equal(sample["audio"], torch.zeros(2, 16000))
    assert read(write_wav(tmp_path / "a.wav", [[0.5] * 8000]), duration=1, missing="silence")["has_audio"] is True
    assert lp.list_files(tmp_path, "*.mp4").probe("path", columns=["has_audio", "frames"])[0]["has_audio"] is False


def test_a_random_start_is_reported_and_stays_inside(files):
    pipe = lp.from_table({"path": [str(files / "a.flac")] * 40})
    pipe = pipe.decode_audio("path", 44100, start="random", duration=2, channels=2, report={"began": "start"})
    whole = decoded(files / "a.flac").reshape(-1, 2).T
    starts = [sample["began"] for sample in pipe]
    assert 0 <= min(starts) < 0.5 and 3.5 < max(starts) <= 4
    assert np.array_equal(pipe[3]["path"], whole[:, round(starts[3] * 44100) :][:, :88200])


def test_members_of_a_tar_bytes_and_urls(files, tmp_path):
    wanted = read(files / "a.flac", start=3, duration=1)["audio"]
    with tarfile.open(tmp_path / "0.tar", "w") as tar:
        tar.add(files / "a.flac", "x.flac")
    with http_server(files) as server:
        pipes = [
            lp.tar_rows(tmp_path).rename("^flac$", "path"),
            lp.from_table({"path": [(files / "a.flac").read_bytes()]}),
            lp.from_table({"path": [f"{server.url}/a.flac"]}, paths="path"),
        ]
        for pipe in pipes:
            assert torch.equal(pipe.decode_audio("path", 16000, start=3, duration=1)[0]["path"], wanted)


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.m4a", "a.ogg"])
def test_a_late_part_reads_little_of_the_file(name, tmp_path):
    ffmpeg("-f", "lavfi", "-i", "anoisesrc=d=15:r=48000", "-b:a", "200k", tmp_path / f"0{name}")
    ffmpeg("-stream_loop", 15, "-i", tmp_path / f"0{name}", *["-c", "copy"] * (name != "a.flac"), tmp_path / name)
    with metered() as reading:
        read(tmp_path / name, start=200, duration=1)
    assert reading.bytes < (tmp_path / name).stat().st_size / 4


@pytest.mark.parametrize("name", [name for name in FILES if name != "bare.mp3"])  # which declares no length
def test_a_truncated_file_is_a_bad_sample_even_with_padding(files, name, tmp_path):
    data = (files / name).read_bytes()
    (tmp_path / name).write_bytes(data[: len(data) * 2 // 3])
    for attempt in (
        lambda: read(tmp_path / name),
        lambda: read(tmp_path / name, start=3, duration=3, short="pad", missing="silence"),
        lambda: len(lp.list_files(tmp_path).probe("path")),
    ):
        with pytest.raises(lp.SampleError, match="cut off") as raised:
            attempt()
        assert raised.value.file == str(tmp_path / name)


@pytest.mark.parametrize("name", ["a.flac", "a.m4a", "a.mp3", "a.ogg", "a.opus"])
def test_a_hole_in_the_middle_is_a_bad_sample(files, name, tmp_path):
    data = bytearray((files / name).read_bytes())
    data[len(data) // 2 : len(data) // 2 + 3000] = bytes(3000)
    (tmp_path / name).write_bytes(data)
    with pytest.raises(lp.SampleError, match="damaged"):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ima.wav", "-c:a adpcm_ima_wav"),
        ("ms.wav", "-c:a adpcm_ms"),
        ("mu.wav", "-c:a pcm_mulaw"),
        ("rf64.wav", "-rf64 always"),
        ("small.mp3", "-ar 8000 -b:a 8k"),
        ("flac.ogg", "-c:a flac"),
        ("theora.ogv", "-f lavfi -i color=s=16x16:d=6 -c:a libvorbis"),
        ("cut.flac", "-ss 1 -t 4 -c copy"),  # keeps the length of the whole file in its header
    ],
)
def test_rarer_encodings_are_right_up_to_their_end(files, name, options, tmp_path):
    ffmpeg("-i", files / "a.flac", *options.split(), path := tmp_path / name)
    whole = decoded(path, "-af", "aformat=flt,aresample=16000").reshape(-1, 2).T
    probed = lp.list_files(tmp_path).probe("path", columns="audio_seconds", format="audio")[0]
    assert probed["audio_seconds"] == pytest.approx(whole.shape[1] / 16000, abs=0.001)
    for first in range(whole.shape[1] - 2000, 0, -3500):
        got = read(path, start=first / 16000, duration=0.1, channels=2)["audio"].numpy()
        assert np.abs(got - whole[:, first : first + 1600]).max() < 2e-3, first


@pytest.mark.parametrize("name", ["a.wmv", "a.mpg"])
def test_parts_of_older_containers_agree_with_the_whole(files, name, tmp_path):
    ffmpeg("-i", files / "a.flac", "-f", "lavfi", "-i", "color=s=16x16:d=6", "-ar", 32000, path := tmp_path / name)
    whole = read(path)["audio"][0].numpy()
    for first in range(4000, 80000, 7000):
        got = read(path, start=first / 16000, duration=0.5)["audio"][0].numpy()
        assert abs(np.correlate(whole[first - 800 : first + 8800], got).argmax() - 800) <= 32, first


@pytest.mark.parametrize("ending", ["ogg", "opus"])
def test_a_chain_of_ogg_streams_does_not_lose_its_later_links(files, ending, tmp_path):
    ffmpeg("-i", files / "a.flac", "-t", 2, path := tmp_path / f"a.{ending}")
    path.write_bytes(path.read_bytes() + (files / path.name).read_bytes())
    with pytest.raises(lp.SampleError, match=rf"a\.{ending}.*chain"):
        read(path, start=3, duration=1, short="pad")


def test_ordinary_oddities_are_read(files, tmp_path):
    tags = b"APETAGEX" + bytes(900) + b"TAG" + b"x" * 125
    (tmp_path / "tagged.mp3").write_bytes((files / "a.mp3").read_bytes() + tags)
    (tmp_path / "piped.wav").write_bytes(ffmpeg("-i", files / "s16.wav", "-f", "wav", "-").stdout)
    (tmp_path / "piped.flac").write_bytes(ffmpeg("-i", files / "s16.wav", "-f", "flac", "-").stdout)
    ffmpeg("-f", "lavfi", "-i", "color=s=16x16", "-frames:v", 1, tmp_path / "cover.png")
    cover = ["-map", "0", "-map", "1", "-c", "copy", "-disposition:v", "attached_pic"]
    for name in ("a.mp3", "a.flac", "a.m4a"):
        ffmpeg("-i", files / name, "-i", tmp_path / "cover.png", *cover, tmp_path / f"cover_{name}")
    for name in ("tagged.mp3", "piped.wav", "piped.flac", "cover_a.mp3", "cover_a.flac", "cover_a.m4a"):
        wanted = read(files / "s16.wav", start=4, duration=2)["audio"]
        assert (read(tmp_path / name, start=4, duration=2)["audio"] - wanted).abs().mean() < 0.02, name
        assert lp.list_files(tmp_path, name).probe("path", columns="seconds")[0]["seconds"] == pytest.approx(6, abs=0.1)
