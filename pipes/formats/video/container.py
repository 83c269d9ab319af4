"""Opens a video file with PyAV, for both backends, and gives the packets and frames of its video stream."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Any, cast

import av
from av.container import InputContainer
from av.video.codeccontext import VideoCodecContext

from ...errors import SampleError
from ...storage import File
from ..pixels import MAX_PIXELS, check_size
from . import mp4
from .animation import gif_end, png_end

KEEP_BYTES = 64 << 20  # Packets up to this total are cached between passes, so most clips are read once.

# Before release 19, PyAV raises by default for a clip whose tags are not UTF-8.
_TAG_OPTIONS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}

_IMAGE_CODECS = ("mjpeg", "png", "bmp", "gif", "tiff", "webp")
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's native decoders ignore a WebM's alpha.


class _Reader:
    """A file object for FFmpeg, which treats a failed read as the end of the file. It keeps the error for later."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.position = 0
        self.failure: BaseException | None = None

    def read(self, length: int) -> bytes:
        length = min(length, self.file.size - self.position)
        if self.failure is not None or length <= 0:
            return b""
        try:
            data = self.file.read(self.position, length)
        except BaseException as error:  # Ctrl-C too, which PyAV's callback would print and swallow
            self.failure = error
            return b""
        self.position += length
        return data

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self.position, self.file.size)[whence]
        if position < 0:
            return -1
        self.position = position
        return position

    def tell(self) -> int:
        return self.position


class Clip:
    """The video stream that FFmpeg ranks best in an open file. `height` and `width` are before any rotation."""

    def __init__(self, source: _Reader, alpha: bool) -> None:
        self.file = source.file
        self._source, self._alpha = source, alpha
        self._open()
        self.height, self.width = self.stream.codec_context.height, self.stream.codec_context.width
        self.pixel_aspect = float(self.stream.sample_aspect_ratio or 1)  # the container's, else the codec's
        self._first_aspect = self.stream.codec_context.sample_aspect_ratio or 1
        self._aspect: Fraction | None = None  # the codec's, since the last keyframe
        self._aspects: dict[int | None, Fraction | None] = {}  # the same, by timestamp
        self.primaries, self.transfer = self.stream.codec_context.color_primaries, self.stream.codec_context.color_trc
        self.rate = float(self.stream.guessed_rate or 0) or None
        self.codec = self.stream.codec_context.name  # the decoder's name
        self.format = self.container.format.name.partition(",")[0]
        self.track = mp4.Track(self.file, self.stream.id) if self.format == "mov" else None

    def _open(self) -> None:
        self._source.seek(0)
        # No `options`: with any, older PyAV crashes on a file whose streams appear as it is read, such as MPEG-PS.
        self.container: InputContainer = av.open(
            self._source,
            "r",
            container_options={"protocol_whitelist": "none"},  # a playlist may not open other files or URLs
            buffer_size=1 << 20 if self.file.remote else 1 << 16,
            **_TAG_OPTIONS,
        )
        if not self.container.streams:
            raise damaged("it has no streams")
        stream = self.container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or _is_cover(stream):
            raise SampleError("this file has no video stream: it is audio only, or cut off. Leave it out.")
        if stream.codec_context is None:
            raise SampleError("FFmpeg has no decoder for this video's codec. Encode it as H.264.")
        for other in self.container.streams:
            if other is not stream and hasattr(av.stream, "Discard"):  # Older PyAV reads and drops them.
                other.discard = av.stream.Discard.all
        self.stream: av.VideoStream = stream
        self.context: VideoCodecContext = stream.codec_context
        tags = {name.lower(): value for name, value in stream.metadata.items()}
        if self._alpha and tags.get("alpha_mode") == "1" and self.context.name in _ALPHA_DECODERS:
            self.context = cast(VideoCodecContext, av.CodecContext.create(_ALPHA_DECODERS[self.context.name], "r"))
        self._demuxed = (packet for packet in self.container.demux(stream) if packet.size)
        self._cached: list[av.Packet[Any]] | None = []
        self._cached_bytes = 0

    def packets(self) -> Iterator["av.Packet[Any]"]:
        """Yield the packets from the start, in decoding order. A new call invalidates the previous iterator.

        Packets are identified by their index in this order. That is exact in every container, unlike FFmpeg's seeking
        by time.
        """
        if self._cached is None:
            self.container.close()
            self._open()
        yield from self._cached or ()
        for packet in self._demuxed:
            if packet.is_corrupt:
                raise damaged("a packet is incomplete")
            self._cached_bytes += packet.size
            if self._cached is not None and self._cached_bytes <= KEEP_BYTES:
                self._cached.append(packet)
            else:
                self._cached = None
            yield packet

    def reset_decoder(self) -> None:
        """Prepare the decoder for a keyframe. Call it after `packets` has started, since that may reopen the file."""
        decoder = self.context
        if decoder.is_open:
            decoder.flush_buffers()
            decoder.skip_frame = "DEFAULT"
        else:
            decoder.thread_count = 1
            decoder.options = {"max_pixels": str(MAX_PIXELS)}
            if self.codec == "hevc":  # By default it skips a bad slice without marking the frame as corrupt.
                decoder.options["err_detect"] = "explode"

    def decode(self, packet: "av.Packet[Any] | None") -> list[av.VideoFrame]:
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
            raise damaged("no frame can be decoded")
        yield from map(checked, rest)

    def check_complete(self) -> None:
        """Raise if the file is smaller than it declares, because FFmpeg reads a truncated file as a shorter clip."""
        size, head = self.file.size, self.file.read(0, min(self.file.size, 256))
        declared = 0
        if self.track:
            declared = self.track.end()
        elif self.format in ("gif", "apng"):
            declared = (gif_end if self.format == "gif" else png_end)(self.file.read())
        elif self.format == "matroska":
            declared = _segment_end(head)
        elif self.format == "avi" and head[4:8] != b"\xff" * 4:  # all ones: written to a pipe
            declared = 8 + int.from_bytes(head[4:8], "little")
        elif self.format == "mpegts" and all(size % packet for packet in (188, 192, 204)):
            raise damaged("it ends inside a packet")
        if declared > size:
            raise damaged(f"it has {size:,} bytes of at least {declared:,}")


def _is_cover(stream: av.VideoStream) -> bool:
    """Detect cover art by its missing frame rate and FFmpeg's default clock. Older PyAV has no flag for it."""
    return not stream.average_rate and stream.base_rate == 90000 and getattr(stream, "name", None) in _IMAGE_CODECS


def _segment_end(head: bytes) -> int:
    """Return the size that a Matroska file declares, or 0 for a live recording, which declares none."""
    _, found, rest = head.partition(b"\x18\x53\x80\x67")
    if not found or not rest:
        return 0
    width = 9 - rest[0].bit_length()  # the first set bit gives how many bytes the number has
    unknown = (1 << 7 * width) - 1
    length = int.from_bytes(rest[:width], "big") & unknown
    return 0 if length == unknown else len(head) - len(rest) + width + length


def checked(frame: av.VideoFrame) -> av.VideoFrame:
    if frame.is_corrupt:
        raise damaged("a frame has errors")
    return frame


def damaged(detail: str) -> SampleError:
    return SampleError(f"the video is cut off or damaged ({detail}). Copy or encode it again.")


@contextmanager
def open_clip(file: File, alpha: bool = False) -> Iterator[Clip]:
    """Open a video, and convert FFmpeg's errors inside the block to a `SampleError` that names the file."""
    source, clip = _Reader(file), None
    try:
        clip = Clip(source, alpha)
        clip.check_complete()
        if not clip.height * clip.width:
            raise damaged("its size is unknown")
        check_size(clip.height, clip.width, "the video")
        yield clip
    except SampleError as error:
        error.file = error.file or file.path
        raise
    except av.FFmpegError as error:
        if isinstance(error, MemoryError) and clip is not None:  # While opening, it means a damaged size field.
            raise
        if source.failure is None:
            file.check_content("a video")
        raise file.bad(
            f"this is not a video, or it is cut off or damaged ({error.strerror}). Copy or encode it again."
        ) from error
    finally:
        if clip is not None:
            clip.container.close()
        if source.failure is not None:
            raise source.failure from None
