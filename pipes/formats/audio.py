"""Reads a part of a file's sound, at the times at which a player plays it.

Time zero is the first video frame that is shown or, without video, the first sample after the encoder's delay.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from itertools import chain, groupby, pairwise
from typing import NamedTuple, cast

import av
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ..errors import SampleError
from ..storage import File
from .video import playing_timing
from .video.animation import is_animated_webp
from .video.container import Clip
from .video.filters import linked_filters
from .video.media import DamageError, Media, Packet, reading, tick_of
from .video.timeline import first_time

Samples = NDArray[np.float32]  # [channels, time]

_MARGIN = 0.02  # seconds around a part, which the resampler's filter reads
_WARM_UP = {"mp3": 0.3, "opus": 0.3}  # seconds after a seek until the decoder's output is right
_SMALL_MP3_WARM_UP = 1.0  # below 32 kHz packets can be so small that a frame's bits lie many packets back
_USUAL_WARM_UP, _LOSSLESS = 0.1, ("pcm", "flac", "alac")
_JITTER = 0.012  # seconds that timestamps may stray without a gap; one packet lasts about twice as long
_MAX_SHORTFALL = 0.1  # seconds by which a whole file may be shorter than it declares
_MP3_PADDING = 2304  # samples of delay and padding, which older FFmpeg counts in the length
_MAX_GAP = 3600  # seconds; a longer one is a damaged timestamp
_UNSTAMPED_FORMATS = ("flac", "ogg", "wav", "mp3", "aac")  # these cannot hold a gap


class AudioInfo(NamedTuple):
    sample_rate: int
    channels: int
    seconds: float  # when the sound ends


class Piece(NamedTuple):
    """A stretch of sound without a gap."""

    first: int  # the number of its first sample at the requested rate, from time zero
    samples: Samples

    @property
    def end(self) -> int:
        return self.first + len(self.samples[0])


class Sound:
    """The audio stream that FFmpeg ranks best in an open file."""

    def __init__(self, media: Media, stream: av.AudioStream) -> None:
        if stream.codec_context is None:
            raise SampleError("FFmpeg has no decoder for this sound's codec. Encode it as AAC or FLAC.")
        self._media, self._index, self._tick = media, stream.index, tick_of(stream)
        media.check_complete(stream.index)
        codec = stream.codec_context.name.removeprefix("lib").removesuffix("float")
        self._warm_up = 0 if codec.startswith(_LOSSLESS) else _WARM_UP.get(codec, _USUAL_WARM_UP)
        if codec == "mp3" and stream.sample_rate < 32000:
            self._warm_up = _SMALL_MP3_WARM_UP
        self._begin = (stream.start_time or 0) * self._tick
        self._length = stream.duration * self._tick if stream.duration else (media.container.duration or 0) / 1e6
        self._shortfall = max(_MAX_SHORTFALL, _MP3_PADDING / (stream.sample_rate or math.inf))
        # Other lengths are estimates. An MP3 has a header with its length if it declares an encoder delay.
        self._is_length_exact = media.format == "flac" or (media.format == "mp3" and self._begin > 0)
        self._opened: Iterator[av.AudioFrame] | None = None  # the frames from the start, if only one has been decoded
        self._zero = self._begin
        if media.video_index() is not None:
            clip = Clip(media)
            self._zero = first_time(clip) * clip.tick
        elif self._warm_up and (first := next(frames := self._decode(media.packets(self._index)), None)):
            self._zero, self._opened = self._time(first), chain([first], frames)

    def info(self) -> AudioInfo | None:
        """Return the format and the end of the sound from its last packets, or None if it has no samples."""
        lead = 0.5
        while not (frames := self._frames(start := self._begin + self._length - lead, math.inf)):
            if start < self._begin:
                return None
            lead *= 4
        first, last = self._runs(frames)[-1]
        end = first + sum(frame.samples for frame in last) / last[0].sample_rate
        return AudioInfo(last[0].sample_rate, len(last[0].layout.channels), round(max(end, 0), 6))

    def read(self, start: float, end: float, rate: int, channels: int | None) -> tuple[list[Piece], bool]:
        """Return the sound from `start` to `end` and a little around that, and whether the track goes on after it."""
        frames = self._frames(self._zero + start - _MARGIN, self._zero + end + _MARGIN)
        pieces: list[Piece] = []
        for time, run in self._runs(frames):
            channels = channels or len(run[0].layout.channels)
            pieces.append(_resampled(_mixed(run, channels), time, run[0].sample_rate, rate))
        return pieces, bool(frames) and self._time(frames[-1]) >= self._zero + end

    def _time(self, frame: av.AudioFrame) -> float:
        return (frame.pts or 0) * self._tick

    def _frames(self, start: float, end: float) -> list[av.AudioFrame]:
        """Return the frames from `start` up to the first one after `end`. Both are times of the container."""
        opened, self._opened, seek = self._opened, None, start - self._warm_up
        source = opened if opened and seek <= self._begin else None
        frames: list[av.AudioFrame] = []
        reached = None  # the end of the last frame
        for frame in source or self._decode(self._media.packets_from(self._index, seek), seek):
            reached = self._time(frame) + frame.samples / frame.sample_rate
            if reached > start:
                frames.append(frame)
            if self._time(frame) >= end:
                return frames
        if self._is_length_exact and (reached or 0) - self._begin < self._length - self._shortfall:
            raise DamageError(f"it ends after {reached or 0:.1f} of its {self._length:.1f} seconds")
        return frames

    def _decode(self, packets: Iterator[Packet], start: float = -math.inf) -> Iterator[av.AudioFrame]:
        """Yield the frames of `packets`, and skip those that end before `start`.

        Streams that were cut between packets, and MP3 files with tags, begin or end with a packet that is not sound.
        So a packet that fails is damage only between good ones.
        """
        decoder = self._media.container.streams[self._index].codec_context
        if not decoder.is_open and decoder.name == "flac":
            decoder.options = {"err_detect": "crccheck+explode"}
        has_begun, has_hole, failure = False, False, None
        expected: int | None = None  # the timestamp at which the last frame ended
        for packet, following in pairwise(chain(packets, [None, None])):
            if following is not None and following.pts is not None and following.pts * self._tick <= start:
                continue
            try:
                frames = cast(av.AudioCodecContext, decoder).decode(packet)
            except av.InvalidDataError as error:
                failure = error
                continue
            if frames and has_begun and (failure or has_hole):
                raise DamageError(f"a packet at {self._time(frames[0]) - self._zero:.1f} s cannot be decoded")
            has_begun, failure = has_begun or bool(frames), None if frames else failure
            has_hole = packet is not None and packet.is_corrupt
            for frame in (frame for frame in frames if frame.samples and frame.sample_rate):
                if frame.pts is None:  # in ADPCM and WMA, only the first frame of a packet has one
                    frame.pts = expected
                if frame.pts is not None:
                    expected = frame.pts + round(frame.samples / frame.sample_rate / self._tick)
                yield frame
        if failure and not has_begun:
            raise failure
        if has_begun and not failure and self._media.format == "flac":
            self._is_length_exact = False  # It ends with a whole frame; `ffmpeg -c copy` leaves a cut the old length.

    def _runs(self, frames: Sequence[av.AudioFrame]) -> list[tuple[float, list[av.AudioFrame]]]:
        """Divide frames at gaps and at changes of format. Return each run with the time of its first sample.

        Timestamps are rounded, and single ones of Vorbis are far off, so a run takes its time from their median.
        """
        runs = []
        for (rate, _, _), group in groupby(frames, lambda x: (x.sample_rate, x.format.name, x.layout.name)):
            alike = list(group)
            before = np.cumsum([0, *(frame.samples for frame in alike[:-1])]) / rate
            offsets = np.array([self._time(frame) for frame in alike]) - before - self._zero
            if any(frame.pts is None for frame in alike) or np.ptp(offsets) > _MAX_GAP:
                raise DamageError("its timestamps are not usable")
            edges = self._edges(offsets) if np.ptp(offsets) > _JITTER else [0, len(alike)]
            runs += [
                (float(before[a] + np.sort(offsets[a:b])[(b - a - 1) // 2]), alike[a:b]) for a, b in pairwise(edges)
            ]
        return runs

    def _edges(self, offsets: NDArray[np.float64]) -> list[int]:
        """Return the frames at which the timestamps move for good against the count of samples, and both ends."""
        smooth = np.median(sliding_window_view(np.pad(offsets, 2, "edge"), 5), axis=1).tolist()
        is_stamped = self._media.format not in _UNSTAMPED_FORMATS
        limit = 0.1 if self._media.format == "ogg" else _JITTER
        edges = [0]
        for index, offset in enumerate(smooth):
            if abs(offset - smooth[edges[-1]]) > limit:
                if not is_stamped:
                    raise DamageError("a part of the sound is missing")
                edges.append(index)
        return [*edges, len(smooth)]


def _mixed(frames: Sequence[av.AudioFrame], channels: int) -> Samples:
    """Join frames of one format, with full scale at 1, and mix them to `channels`."""
    layout, stored = frames[0].layout, np.concatenate([frame.to_ndarray() for frame in frames], axis=1)
    names = tuple(channel.name for channel in layout.channels)
    samples = (stored if frames[0].format.is_planar else stored.reshape(-1, len(names)).T).astype(np.float32)
    if stored.dtype.kind != "f":
        samples *= np.float32(2.0 ** (1 - 8 * stored.itemsize))
        samples -= stored.dtype.kind == "u"
    if channels == len(names):
        return samples
    return cast(Samples, np.einsum("oi,it->ot", _mixing_matrix(names, channels), samples))


@lru_cache
def _mixing_matrix(names: tuple[str, ...], channels: int) -> Samples:
    """Return weights [channels, stored channels] that keep the level. FFmpeg's make mono louder, or stereo softer."""
    if channels > 2 and len(names) > 1:
        raise SampleError(f"its {len(names)} channels cannot become {channels}. Ask for 1 or 2.", kind="shape")
    known = {"FL": (1, 0), "FR": (0, 1), "FC": (0.5**0.5, 0.5**0.5), "LFE": (0, 0), "LFE2": (0, 0)}
    by_side = {"L": (0.5**0.5, 0), "R": (0, 0.5**0.5)}
    names = ("FL", "FR") if len(names) == 2 else ("FC",) if len(names) == 1 else names
    stereo = np.array([known.get(name) or by_side.get(name.rstrip("C")[-1:], (0.5, 0.5)) for name in names], float).T
    stereo /= stereo.sum(1).max()
    return (stereo if channels == 2 else stereo.mean(0, keepdims=True).repeat(channels, 0)).astype(np.float32)


def _resampled(samples: Samples, time: float, stored_rate: int, rate: int) -> Piece:
    """Resample sound that starts at `time`. The result does not depend on where in the file the reading began."""
    first, period = round(time * stored_rate), stored_rate // math.gcd(stored_rate, rate)
    if stored_rate == rate:
        return Piece(first, samples)
    lead = first % period  # the two rates share a sample in each period
    padded = np.zeros((samples.shape[1] + lead, len(samples)), np.float32)
    padded[lead:] = samples.T
    layout = {1: "mono", 2: "stereo"}.get(len(samples), f"{len(samples)}c")
    frame = av.AudioFrame.from_ndarray(padded.reshape(1, -1), "flt", layout)
    frame.sample_rate = stored_rate
    # av.AudioResampler leaves threads to the garbage collector, and a worker forked before it has run would hang.
    source = f"abuffer=sample_rate={stored_rate}:sample_fmt=flt:channel_layout={layout}"
    graph, _ = linked_filters(source, f"aresample={rate}", "abuffersink")
    graph.push(frame)
    graph.push(None)
    parts = []
    with suppress(av.EOFError):
        while True:
            parts.append(graph.pull().to_ndarray().reshape(-1, len(samples)))
    skipped = lead * rate // stored_rate
    result = np.concatenate([padded[:0], *parts])[skipped:].T
    return Piece((first - lead) * rate // stored_rate + skipped, cast(Samples, result))


@contextmanager
def open_sound(file: File) -> Iterator[Sound | None]:
    """Open a file's sound, or give None if it has none. Errors inside the block name the file."""
    if is_animated_webp(file):
        yield None
        return
    with closing(Media(file)) as media, reading(media, "audio"):
        media.open()
        stream = media.container.streams.best("audio")
        if not isinstance(stream, av.AudioStream):  # a file that is cut off may have lost its sound
            media.check_complete(media.video_index() or 0)
        yield Sound(media, stream) if isinstance(stream, av.AudioStream) else None


def audio_info(file: File) -> AudioInfo | None:
    with open_sound(file) as sound:
        return sound.info() if sound else None


def is_sound_only(file: File) -> bool:
    """Return whether a file has sound and no picture, as a WebM or an MP4 may."""
    with suppress(SampleError), closing(Media(file)) as media, reading(media, "audio"):
        media.open()
        return media.video_index() is None and bool(media.container.streams.audio)
    return False


def picture_seconds(file: File) -> float | None:
    """Return how long a file's picture lasts, or None if it has none."""
    with closing(Media(file)) as media, reading(media, "video"):
        media.open()
        has_video = media.video_index() is not None
    return playing_timing(file).seconds if has_video else None
