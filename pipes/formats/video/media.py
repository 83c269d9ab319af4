"""Opens a video or audio file with PyAV, seeks in it, and notices if it is cut off."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, dropwhile
from typing import Any, TypeAlias

import av
from av.container import InputContainer

from ...errors import SampleError
from ...storage import File
from . import mp4
from .animation import gif_end, png_end

Packet: TypeAlias = "av.Packet[Any]"

TIMED_FORMATS = ("mov", "matroska", "mpegts", "flv", "ivf", "nut")  # these store when each packet is played

# Before release 19, PyAV raises by default for a file whose tags are not UTF-8.
_TAG_OPTIONS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}

_IMAGE_CODECS = ("mjpeg", "png", "bmp", "gif", "tiff", "webp")
# In these containers, FFmpeg gives other codecs, such as ADPCM in WAV and FLAC in Ogg, wrong timestamps after a seek.
_SEEKABLE_CODECS = {"wav": ("pcm",), "w64": ("pcm",), "ogg": ("vorbis", "opus"), "mpeg": ()}
_UNKNOWN_WAV_SIZE = 0x7FFF0000  # programs that write to a pipe declare various sizes above this
_MAX_OGG_PAGE = 27 + 255 * 256


class DamageError(SampleError):
    """The file is cut off or damaged. `reading` turns the detail into a whole message."""


class Reader:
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


class Media:
    """A file that FFmpeg has opened. Streams are given by index, because reopening replaces their objects."""

    def __init__(self, file: File) -> None:
        self.reader = Reader(file)
        self.format = ""  # empty until the file has been opened
        self.track: mp4.Track | None = None  # an MP4's tables, once `check_complete` has read them

    @property
    def file(self) -> File:
        return self.reader.file

    def open(self) -> None:
        """Open the file, or open it again, which is the only exact way back to its start."""
        self.close()
        self.reader.seek(0)
        options = {"protocol_whitelist": "none"}  # a playlist may not open other files or URLs
        if self.reader.read(12)[8:] == b"WAVE":  # FFmpeg would search many packets for DTS, which takes 30 ms
            options["max_probe_packets"] = "4"
        self.reader.seek(0)
        # No `options`: with any, older PyAV crashes on a file whose streams appear as it is read, such as MPEG-PS.
        self.container: InputContainer = av.open(
            self.reader,
            "r",
            container_options=options,
            buffer_size=1 << 20 if self.file.remote else 1 << 16,
            **_TAG_OPTIONS,
        )
        self.format, self._is_at_start = self.container.format.name.partition(",")[0], True
        if not self.container.streams:
            raise DamageError("it has no streams")

    def close(self) -> None:
        if self.format:
            self.container.close()

    def video_index(self) -> int | None:
        """Return the video stream that FFmpeg ranks best, unless it is cover art."""
        stream = self.container.streams.best("video")
        return stream.index if isinstance(stream, av.VideoStream) and not _is_cover(stream) else None

    def packets(self, index: int) -> Iterator[Packet]:
        """Return all packets of a stream."""
        if not self._is_at_start:
            self.open()
        return self._demux(index)

    def packets_from(self, index: int, seconds: float) -> Iterator[Packet]:
        """Return a stream's packets from a keyframe that is played at or before `seconds`, or else from the start.

        FFmpeg's seek may land too late or between keyframes, so this checks the result and steps further back.
        """
        stream, margin = self.container.streams[index], 0.0
        # Most containers index only their video, and would read from the start to seek in the sound.
        video = None if self.format in ("mov", "mpegts") else self.video_index()
        indexed = stream if video is None else self.container.streams[video]
        can_seek = stream.codec_context.name.removeprefix("lib").startswith(_SEEKABLE_CODECS.get(self.format, ""))
        while can_seek and seconds - margin > (stream.start_time or 0) * tick_of(stream):
            with suppress(av.FFmpegError):
                self._demux(indexed.index)
                self.container.seek(int((seconds - margin) / tick_of(indexed)), stream=indexed)
                limit = seconds / tick_of(stream)
                packets = dropwhile(
                    lambda x, limit=limit: x.pts is None or (not x.is_keyframe and x.pts <= limit),  # type: ignore[misc]
                    self._demux(index),
                )
                if (first := next(packets, None)) is not None and (first.pts or 0) <= limit and self._is_timed(first):
                    return chain([first], packets)
            margin = max(2 * margin, 1)
        return self.packets(index)

    def _is_timed(self, first: Packet) -> bool:
        """Return False after a seek into the last page of an Ogg stream, whose packets FFmpeg then stamps wrongly."""
        return self.format != "ogg" or not self.file.read((first.pos or 0) + 5, 1)[0] & 4

    def _demux(self, index: int) -> Iterator[Packet]:
        self._is_at_start = False
        if hasattr(av.stream, "Discard"):  # Older PyAV reads the other streams' packets, and drops them.
            for stream in self.container.streams:
                stream.discard = av.stream.Discard.default if stream.index == index else av.stream.Discard.all
        return (packet for packet in self.container.demux(self.container.streams[index]) if packet.size)

    def check_complete(self, index: int) -> None:
        """Raise if the file is smaller than it declares, because FFmpeg reads a truncated file as a shorter one."""
        size, head = self.file.size, self.file.read(0, min(self.file.size, 256))
        declared, stream = 0, self.container.streams[index]
        if self.format == "mov":
            if stream.type == "video" or mp4.data_end(self.file) > size:  # the tables of sound can be huge
                self.track = mp4.Track(self.file, stream.id)
                declared = self.track.end()
        elif self.format in ("gif", "apng"):
            declared = (gif_end if self.format == "gif" else png_end)(self.file.read())
        elif self.format == "matroska":
            declared = _segment_end(head)
        elif self.format == "avi" and head[4:8] != b"\xff" * 4:  # all ones: written to a pipe
            declared = 8 + int.from_bytes(head[4:8], "little")
        elif self.format == "aiff":
            declared = 7 + int.from_bytes(head[4:8], "big")  # some writers leave out a last byte of padding
        elif self.format == "wav":
            declared = _wav_end(self.file)
        elif self.format == "ogg" and stream.type == "audio":
            declared = _ogg_end(self.file)
        elif self.format == "mpegts" and all(size % packet for packet in (188, 192, 204)):
            raise DamageError("it ends inside a packet")
        if declared > size:
            raise DamageError(f"it has {size:,} bytes of at least {declared:,}")


def tick_of(stream: "av.stream.Stream") -> float:
    """Return the seconds that one unit of the stream's timestamps lasts."""
    return float(stream.time_base or 1)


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


def _wav_end(file: File) -> int:
    """Return the offset at which a WAV file's samples should end, or 0 if it does not say."""
    offset = 12
    while offset + 8 <= file.size and (head := file.read(offset, 8))[:4].isascii() and head[0]:
        length = int.from_bytes(head[4:], "little")
        if head[:4] == b"data":
            return offset + 8 + length if length < _UNKNOWN_WAV_SIZE else 0
        offset += 8 + length + length % 2
    return 0


def _ogg_end(file: File) -> int:
    """Return the offset at which an Ogg file's last page should end. Raise if that page is of a later stream."""
    start = max(file.size - _MAX_OGG_PAGE, 0)
    before, found, page = file.read(start).rpartition(b"OggS\0")
    if found and page[9:13] not in file.read(0, min(file.size, 1024)):  # the first pages have all serial numbers
        raise SampleError(
            "it is a chain of Ogg streams, as joined files and recordings of a radio are, and times start again in "
            "each. Convert it with `ffmpeg -i FILE FILE.flac`."
        )
    count = page[21] if len(page) > 21 else 0  # of the lengths that follow the header
    return start + len(before) + 27 + count + sum(page[22 : 22 + count]) if found else 0


@contextmanager
def reading(media: Media, noun: str) -> Iterator[None]:
    """Convert errors inside the block to a `SampleError` that names the file. `noun` is "video" or "audio"."""
    kind = "a video" if noun == "video" else "an audio file"
    try:
        yield
    except DamageError as error:
        raise media.file.bad(f"the {noun} is cut off or damaged ({error.cause}). Copy or encode it again.") from None
    except SampleError as error:
        error.file = error.file or media.file.path
        raise
    except av.FFmpegError as error:
        # Only pictures need much memory. Elsewhere the error means a damaged size field.
        if isinstance(error, MemoryError) and media.format and noun == "video":
            raise
        if media.reader.failure is None:
            media.file.check_content(kind)
        cause = f"this is not {kind}, or it is cut off or damaged ({error.strerror}). Copy or encode it again."
        raise media.file.bad(cause) from error
    finally:
        if media.reader.failure is not None:
            raise media.reader.failure from None
