"""All windows of a 10-minute clip against one pass of PyAV, and 2 s of sound against a hand-written seek.

Everything runs on one thread of this process, and is timed in processor seconds. It needs the ffmpeg program, and
includes torchcodec if that is installed.
"""

import contextlib
import random
import subprocess
import time
from functools import partial

import av
import numpy as np
import torch

import latentpipes as lp

from .report import ratios, spread, table

torchcodec = None
with contextlib.suppress(ImportError, RuntimeError):
    import torchcodec.decoders

SECONDS, FPS, FRAMES, RATE = 600, 25, 81, 16000
SETTINGS = {"25 fps, 360 × 640 as stored": (25, (360, 640)), "16 fps, scaled to 252 × 448": (16, (252, 448))}
SOUNDS = "wav", "flac", "mp3", "opus", "m4a", "mp4"
STARTS = [random.Random(number).uniform(0, SECONDS - 2) for number in range(100)]


def make(folder):
    """Write a minute of H.264 with x264's defaults, which put a keyframe every 10 s, and repeat it."""

    def ffmpeg(arguments, name):
        if not (folder / name).exists():
            subprocess.run(f"ffmpeg -v error -y {arguments} new-{name}".split(), check=True, cwd=folder)
            (folder / f"new-{name}").rename(folder / name)

    folder.mkdir(exist_ok=True)
    picture = f"-f lavfi -i testsrc2=s=640x360:r={FPS}:d=60,noise=alls=6:allf=t"
    ffmpeg(f"{picture} -f lavfi -i anoisesrc=c=pink:r=44100:d=60 -ac 2 -pix_fmt yuv420p", "minute.mp4")
    ffmpeg(f"-stream_loop {SECONDS // 60 - 1} -i minute.mp4 -c:v copy", "long.mp4")
    for ending in SOUNDS[:-1]:
        ffmpeg(f"-i long.mp4 -vn {'-sample_fmt s16' * (ending == 'flac')}", f"long.{ending}")


def window_frames(fps):
    """Return the stored frames that each window shows."""
    return (np.arange(SECONDS * fps // FRAMES * FRAMES) * FPS / fps + 0.49).astype(int).reshape(-1, FRAMES).tolist()


def one_pass(path, fps, size, converts=True):
    wanted, frames = {index for window in window_frames(fps) for index in window}, []
    with av.open(str(path)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        for index, frame in enumerate(container.decode(video=0)):
            if converts and index in wanted:
                frames.append(frame.to_ndarray(format="rgb24", height=size[0], width=size[1], interpolation="BICUBIC"))
            if len(frames) == FRAMES:
                _, frames = np.stack(frames), []


def our_windows(path, fps, size, shuffles=False):
    pipe = lp.list_files(path.parent, path.name).windows("path", FRAMES, fps=fps)
    pipe = pipe.decode_frames("path", "length", start="start", fps=fps, size=size)
    order = random.Random(0).sample(range(len(pipe)), len(pipe)) if shuffles else range(len(pipe))
    assert sum(len(pipe[index]["path"]) for index in order) == FRAMES * len(window_frames(fps))


def torchcodec_windows(path, fps, size):
    """It keeps one decoder for all windows, and scales in FFmpeg."""
    from torchcodec.transforms import Resize

    scaling = [] if size == (360, 640) else [Resize(size)]
    decoder = torchcodec.decoders.VideoDecoder(path, num_ffmpeg_threads=1, transforms=scaling)
    for window in window_frames(fps):
        decoder.get_frames_at(window)


def seeks(path):
    """This is the shortest seek that gives the right samples from a lossless file. It warms no decoder up."""
    for start in STARTS:
        with av.open(str(path)) as container:
            stream, resampler = container.streams.audio[0], av.AudioResampler("flt", "mono", RATE)
            parts, first = [], None
            container.seek(int(start / stream.time_base), stream=stream)
            for frame in container.decode(stream):
                first = frame.time if first is None else first
                parts += [part.to_ndarray() for part in resampler.resample(frame)]
                if frame.time > start + 2:
                    break
        torch.from_numpy(np.concatenate(parts, 1)[:, max(round((start - first) * RATE), 0) :][:, : 2 * RATE])


def our_sounds(path):
    pipe = lp.from_table({"path": [str(path)] * len(STARTS), "start": STARTS})
    for sample in pipe.decode_audio("path", RATE, start="start", duration=2):
        assert sample["path"].shape == (1, 2 * RATE)


def torchcodec_sounds(path):
    for start in STARTS:
        decoder = torchcodec.decoders.AudioDecoder(path, sample_rate=RATE, num_channels=1)
        decoder.get_samples_played_in_range(start, start + 2)


def timed(sides, runs):
    times = {name: [] for name in sides}
    for _ in range(runs):
        for name, side in sides.items():
            start = time.process_time()
            side()
            times[name].append(time.process_time() - start)
    return times


def show_times(results, scale, unit):
    """Print the first side's time, and the others as multiples of it."""
    first, *others = next(iter(results.values()))
    rows = [
        [name, spread([x * scale for x in times[first]]), *(ratios(times[x], times[first], ".2f") for x in others)]
        for name, times in results.items()
    ]
    table(["", f"{first}, {unit}", *others], rows)


def run(options):
    make(folder := options.data / "clips")
    torch.set_num_threads(1)
    clips, sounds, path = {}, {}, folder / "long.mp4"
    for name, setting in SETTINGS.items() if "video" in (options.works or ["video"]) else ():
        sides = {"One pass": one_pass, "Decoding alone": partial(one_pass, converts=False), "In order": our_windows}
        sides["Shuffled"] = partial(our_windows, shuffles=True)
        sides |= {"torchcodec": torchcodec_windows} if torchcodec else {}
        clips[name] = timed({label: partial(side, path, *setting) for label, side in sides.items()}, options.runs)
    for ending in SOUNDS if "sound" in (options.works or ["sound"]) else ():
        sides = {"Seek": seeks, "latentpipes": our_sounds} | ({"torchcodec": torchcodec_sounds} if torchcodec else {})
        path = folder / f"long.{ending}"
        sounds[ending] = timed({label: partial(side, path) for label, side in sides.items()}, options.runs)
    for results, scale, unit in ((clips, 1, "s"), (sounds, 1000 / len(STARTS), "ms")):
        if results:
            show_times(results, scale, unit)
    return clips | sounds
