"""Clips that flash and beep at the same times, which the ffmpeg program writes and, as the oracle, reads."""

import re
import shutil
import subprocess

import numpy as np
import pytest

needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="the ffmpeg program is not installed")

RATE, SECONDS = 16000, 12
EVENTS = [0.6, 1.48, 2.72, 3.6, 5.2, 6.36, 7.52, 8.44, 9.8, 10.92]  # on the frames of 25 fps
_IS_ON = "+".join(f"between(t\\,{time - 1e-4}\\,{time + 0.19})" for time in EVENTS)


def ffmpeg(*arguments):
    return subprocess.run(["ffmpeg", "-y", "-nostdin", *map(str, arguments)], check=True, capture_output=True)


def write_beeps(path, options="", rate=44100):
    picture = f"testsrc2=s=64x64:r=25:d={SECONDS},lutyuv=y=val/4,drawbox=c=white:t=fill:enable={_IS_ON}"
    sound = f"aevalsrc=0.5*cos(2*PI*1000*t)*({_IS_ON}):s={rate}:d={SECONDS}"
    ffmpeg("-f", "lavfi", "-i", picture, "-f", "lavfi", "-i", sound, "-threads", 1, "-g", 45, *options.split(), path)
    return path


def flash_times(levels, times):
    is_bright = np.asarray(levels) > 128
    return np.asarray(times)[1:][is_bright[1:] & ~is_bright[:-1]]


def beep_times(samples):
    """Return the onsets that follow at least 5 ms of quiet."""
    loud = np.flatnonzero(np.abs(np.asarray(samples)) > 0.25)
    return loud[np.diff(loud, prepend=0) > RATE // 200] / RATE


def played(path):
    """Return the times of the flashes and of the beeps, and the picture's length, from the first frame on."""
    sound = f"aresample={RATE}:async=1:min_hard_comp=0.004:first_pts=0"
    picture = ["-map", "0:v", "-vf", "showinfo", "-vsync", "0", "-f", "null", "-"]
    result = ffmpeg("-i", path, *picture, "-map", "0:a", "-af", f"pan=mono|c0=c0,{sound}", "-f", "f32le", "-")
    times, levels = np.array(re.findall(r"pts_time:(\S+).*?mean:\[(\d+)", result.stderr.decode()), float).T
    beeps = beep_times(np.frombuffer(result.stdout, np.float32))
    return flash_times(levels, times) - times[0], beeps - times[0], times[-1] + 0.04 - times[0]


def decoded(path, *options):
    """Return all samples of an audio file, interleaved."""
    return np.frombuffer(ffmpeg("-i", path, *options, "-f", "f32le", "-").stdout, np.float32)
