"""Gives the packets and frames of a file's video stream, for both backends."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from itertools import chain, dropwhile
from typing import NamedTuple, cast

import av
from av.video.codeccontext import VideoCodecContext

from ...errors import SampleError
from ...storage import File
from ...storage.threads import fork_safe_lock
from ..pixels import MAX_PIXELS, check_size
from .media import DamageError, Media, Packet, reading, tick_of

KEEP_BYTES = 64 << 20  # Packets up to this total are cached between passes, so most clips are read once.
MAX_KEPT = 2  # clips that stay open in a process after a window has been read: a target and its control video

_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's native decoders ignore a WebM's alpha.


class Pause(NamedTuple):
    """Records where the decoder stopped after a window, so that the next window can go on from there."""

    packet: int  # the timestamp of the last packet that the decoder got
    time: int  # the timestamp of the window's last frame; no later frame has been skipped
    frames: list[av.VideoFrame]  # those from `time` on that the decoder has given already


class Clip:
    """The video stream that FFmpeg ranks best in an open file. `height` and `width` are before any rotation."""

    def __init__(self, media: Media, alpha: bool = False) -> None:
        if (index := media.video_index()) is None:
            raise SampleError(
                "this file has no video stream: it is audio only, or cut off. Leave it out, or for its sound use "
                "decode_audio or probe(format='audio')."
            )
        if media.container.streams[index].codec_context is None:
            raise SampleError("FFmpeg has no decoder for this video's codec. Encode it as H.264.")
        self.media, self.format, self._index, self._alpha = media, media.format, index, alpha
        self.origin: int | None = None  # after a seek, the timestamp of the keyframe that `packets` starts with
        self._attach(media.packets(index))
        self.height, self.width = self.stream.codec_context.height, self.stream.codec_context.width
        self.pixel_aspect = float(self.stream.sample_aspect_ratio or 1)  # the container's, else the codec's
        self._first_aspect = self.stream.codec_context.sample_aspect_ratio or 1
        self.primaries, self.transfer = self.stream.codec_context.color_primaries, self.stream.codec_context.color_trc
        self.rate = float(self.stream.guessed_rate or 0) or None
        self.tick = tick_of(self.stream)
        self.codec = self.stream.codec_context.name  # the decoder's name
        self.zero: int | None = None  # the timestamp of the first frame, once it is known

    @property
    def file(self) -> File:
        return self.media.file

    def _attach(self, packets: Iterator[Packet]) -> None:
        """Go on with `packets`, for which the file may have been opened again."""
        self.stream = cast(av.VideoStream, self.media.container.streams[self._index])
        self.context: VideoCodecContext = self.stream.codec_context
        tags = {name.lower(): value for name, value in self.stream.metadata.items()}
        if self._alpha and tags.get("alpha_mode") == "1" and self.context.name in _ALPHA_DECODERS:
            self.context = cast(VideoCodecContext, av.CodecContext.create(_ALPHA_DECODERS[self.context.name], "r"))
        self._demuxed = packets
        self._cached: list[Packet] | None = []
        self._cached_bytes = 0
        self._aspect: Fraction | None = None  # the codec's pixel aspect ratio, since the last keyframe
        self._aspects: dict[int | None, Fraction | None] = {}  # the same, by timestamp
        self.pause: Pause | None = None

    def packets(self) -> Iterator[Packet]:
        """Yield the packets from the start or `origin`, in decoding order. A new call invalidates the last iterator.

        Packets are identified by their index in this order. That is exact in every container, unlike FFmpeg's seeking
        by time.
        """
        if self._cached is None and self.origin is None:
            self._attach(self.media.packets(self._index))
        elif self._cached is None:
            self._attach(dropwhile(lambda x: x.pts != self.origin, self._packets_from(self.origin or 0)))
        for packet in chain(self._cached or (), map(self._cache, self._demuxed)):
            if packet.is_corrupt:
                raise DamageError("a packet is incomplete")
            yield packet

    def _cache(self, packet: Packet) -> Packet:
        self._cached_bytes += packet.size
        if self._cached is not None and self._cached_bytes <= KEEP_BYTES:
            self._cached.append(packet)
        else:
            self._cached = None
        return packet

    def _packets_from(self, time: int) -> Iterator[Packet]:
        return self.media.packets_from(self._index, (time + 0.5) * self.tick)

    def seek(self, time: int) -> bool:
        """Make `packets` start with the last keyframe at or before `time`, and return whether there is one.

        If that is among the cached packets, as it is for the next window, the decoder is left as it is.
        """
        times = [packet.pts or 0 for packet in self._cached or ()]
        if not times or not times[0] <= time <= max(times):
            self._attach(self._packets_from(time))
        cached = iter(self._cached or ())
        kept: list[Packet] = []
        for packet in chain(cached, self._demuxed):
            is_late = packet.pts is None or packet.pts > time
            if packet.is_keyframe and not is_late:
                kept.clear()
            kept.append(packet)
            if is_late:
                break
        self._cached = kept = [*kept, *cached]
        self._cached_bytes, self.origin = sum(packet.size for packet in kept), kept[0].pts if kept else time
        return bool(kept) and kept[0].is_keyframe and self.origin is not None and self.origin <= time

    def rewind(self) -> None:
        """Make `packets` start at the start of the file again."""
        if self.origin is not None:
            self.origin = self._cached = self.pause = None

    def reset_decoder(self) -> None:
        """Prepare the decoder for a keyframe. Call it after `packets` has started, since that may reopen the file."""
        decoder, self.pause = self.context, None
        if decoder.is_open:
            decoder.flush_buffers()
            decoder.skip_frame = "DEFAULT"
        else:
            decoder.thread_count = 1
            decoder.options = {"max_pixels": str(MAX_PIXELS)}
            if self.codec == "hevc":  # By default it skips a bad slice without marking the frame as corrupt.
                decoder.options["err_detect"] = "explode"

    def decode(self, packet: "Packet | None") -> list[av.VideoFrame]:
        """Return the frames that are ready after this packet. None flushes the frames held back for reordering."""
        frames = self.context.decode(packet)
        if packet is not None:
            if packet.is_keyframe:
                self._aspect = self.context.sample_aspect_ratio
            if packet.pts is not None:
                self._aspects[packet.pts] = self._aspect
        return frames

    def pixel_aspect_of(self, frame: av.VideoFrame) -> float:
        """Return a frame's pixel aspect ratio. It can change mid-clip, and the decoder's value is some frames ahead."""
        aspect = self._aspects.get(frame.pts, self._aspect)
        return self.pixel_aspect if aspect in (None, self._first_aspect) else float(aspect or 1)

    def frames(self) -> Iterator[av.VideoFrame]:
        """Yield every frame, and raise if there is none."""
        started, empty = False, True
        for packet in self.packets():
            if not started:
                self.reset_decoder()
                started = True
            for frame in self.decode(packet):
                empty = False
                yield checked(frame)
        rest = self.decode(None) if started else []
        if empty and not rest:
            raise DamageError("no frame can be decoded")
        yield from map(checked, rest)


def checked(frame: av.VideoFrame) -> av.VideoFrame:
    if frame.is_corrupt:
        raise DamageError("a frame has errors")
    return frame


_kept: dict[tuple[str, bool], Clip] = {}  # by the file's version, oldest first
_lock = fork_safe_lock()


@contextmanager
def open_clip(file: File, alpha: bool = False, keep: bool = False) -> Iterator[Clip]:
    """Open a video, and convert FFmpeg's errors inside the block to a `SampleError` that names the file.

    With `keep`, the clip stays open afterwards, and the next call with `keep` gets it as it was left. So consecutive
    windows do not decode the frames since their keyframe twice.
    """
    key, keep = (file.identity, alpha), keep and bool(file.stamp)  # bytes from a column have no identity
    with _lock:
        clip = _kept.pop(key, None) if keep else None
    media = clip.media if clip else Media(file)
    media.reader.file, unused = file, [media]
    try:
        with reading(media, "video"):
            if clip is None:
                media.open()
                clip = Clip(media, alpha)
                media.check_complete(clip.stream.index)
                if not clip.height * clip.width:
                    raise DamageError("its size is unknown")
                check_size(clip.height, clip.width, "the video")
            yield clip
        if keep:
            with _lock:
                unused = [_kept.pop(old).media for old in list(_kept) if old == key or len(_kept) >= MAX_KEPT]
                _kept[key] = clip
    finally:
        for other in unused:
            other.close()
