"""Reads one version of a remote object from the cache, from memory, or else from the network."""

import copy
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from ...errors import SampleError
from .. import prefetch
from ..cache.derived import DerivedFile
from ..cache.entry import CacheEntry
from ..cache.folder import Cache
from ..cache.range_index import Span
from ..file import SMALL, WHOLE, ArchiveMember, File, ReadAhead
from ..secrets import holds_secret
from ..threads import keyed_lock
from .byte_ranges import MAX_KEPT, ByteRanges, KeptRanges
from .client import Client
from .driver import FileInfo
from .network import NetworkFile, download

T = TypeVar("T")

HEAD = 64 << 10  # the first read fetches this much, because a header is read as a length and then the rest

_TEXT_FILE = re.compile(r"(?i)\.(csv|tsv|txt|jsonl?|ndjson|ya?ml)(\?|$)")


@dataclass(eq=False)
class RemoteContext:
    """The state that all remote files of one storage share."""

    client: Client
    cache: Cache
    caches_ranges: bool
    kept: KeptRanges = field(default_factory=KeptRanges)
    started: int = field(default_factory=time.time_ns)


class RemoteFile(File):
    remote = True

    def __init__(self, context: RemoteContext, url: str, shown: str, info: FileInfo) -> None:
        # Without a version a change cannot be detected, so cached bytes are valid only for this run.
        super().__init__(shown, info.size, f"{info.size}-{info.version or context.started}")
        self.network = NetworkFile(context.client, url, shown, info, self.stamp)
        self._context, self._key = context, self.network.identity
        self._entry = CacheEntry(context.cache, "ranges", self._key) if context.caches_ranges else None
        self._copy: File | None = None
        self._one_pass: File | None = None

    @property
    def identity(self) -> str:
        return self._key

    def parsed(self, parse: Callable[[File], T]) -> T:
        if parse in self._parsed:
            return super().parsed(parse)
        with keyed_lock((self, parse)):  # the rows of a batch all ask for their shard's header at once
            return super().parsed(parse)

    def read_into(self, offset: int, target: memoryview) -> None:
        self.scatter((offset,), len(target), target, (0,))

    def scatter(self, offsets: Sequence[int], length: int, target: memoryview, places: Sequence[int]) -> None:
        if self._copy:
            self._copy.scatter(offsets, length, target, places)
        elif not (self._entry and self._entry.scatter(offsets, length, target, places)):
            self._scatter_uncached(offsets, length, target, places)

    def _scatter_uncached(self, offsets: Sequence[int], length: int, target: memoryview, places: Sequence[int]) -> None:
        for offset in offsets:
            self.check_range(offset, length)
        parts = [(offset, target[at : at + length]) for offset, at in zip(offsets, places, strict=True) if length]
        if not (parts := self._fill(parts)):
            return
        if source := self._one_pass or (None if self.network.info.ranged else self._local_copy()):
            source.scatter(offsets, length, target, places)
            return
        _start_scopes()
        if (parts := self._fill(parts)) and (self.size <= SMALL or max(offsets) + length <= HEAD):
            self.fetch(0, self.size if self.size <= SMALL else HEAD)
            parts = self._fill(parts)
        if parts:
            pieces = self.network.download([(offset, offset + length) for offset, _ in parts])
            self.store(pieces)
            for offset, part in parts:
                _copy_out(pieces.find(offset, length), offset, part)

    def fetch(self, offset: int, length: int) -> None:
        if self._one_pass or not self.network.info.ranged or length > MAX_KEPT or self.has(offset, length):
            return
        self.check_range(offset, length)
        self.refresh()
        if not self.has(offset, length):
            _start_scopes()
        with keyed_lock((self._key, offset)), ExitStack() as stack:
            descriptor = -1
            if self._entry and length == self.size:  # other processes wait for this download
                with suppress(OSError):
                    descriptor = stack.enter_context(self._entry.locked())
            if not self.has(offset, length):
                self.keep(offset, self.network.download([(offset, offset + length)]).data[0], descriptor)

    def keep(self, start: int, data: memoryview, descriptor: int = -1) -> None:
        """Keep bytes that will be read soon, in the cache or else in memory. Pass `descriptor` if it is locked."""
        if self._entry and not self._is_secret(data):
            if descriptor < 0:
                self._entry.add([(start, data)])
            else:
                with suppress(OSError):
                    self._entry.add_locked(descriptor, [(start, data)])
        if not self.has(start, len(data)):
            self._context.kept.add(self._key, start, data)

    @contextmanager
    def read_once(self) -> Iterator[None]:
        step = WHOLE if self.network.info.ranged else self.size
        self._one_pass = ReadAhead(self.network, step)
        try:
            yield
        finally:
            self._one_pass = None

    def refresh(self) -> None:
        """Load what other processes have cached."""
        if self._entry:
            self._entry.refresh()

    def has(self, offset: int, length: int) -> bool:
        if self._entry and not self._entry.extents.holes(offset, offset + length):
            return True
        return not length or self._in_memory(offset, length) is not None

    def _in_memory(self, offset: int, length: int) -> tuple[int, memoryview] | None:
        for scope in prefetch.active.get():
            pieces: ByteRanges | SampleError | None = scope.fetched.get(self._key)
            if isinstance(pieces, SampleError):
                raise copy.copy(pieces)  # a copy, because each sample fills in its key
            if pieces and (found := pieces.find(offset, length)):
                return found
        return self._context.kept.find(self._key, offset, length)

    def _fill(self, parts: list[tuple[int, memoryview]]) -> list[tuple[int, memoryview]]:
        """Fill the parts that need no request, and return the rest."""
        rest = []
        for offset, part in parts:
            if found := self._in_memory(offset, len(part)):
                _copy_out(found, offset, part)
                if len(found[1]) > SMALL:  # a large file is not needed after its batch
                    for scope in prefetch.active.get()[-1:]:
                        scope.at_exit[self, found[0]] = partial(self._context.kept.drop, self._key, found[0])
            elif not (
                self._entry and self.has(offset, len(part)) and self._entry.scatter((offset,), len(part), part, (0,))
            ):
                rest.append((offset, part))
        return rest

    def _local_copy(self) -> File:
        self._copy = DerivedFile(self._context.cache, self.network, "download", self.network.download_to, self.size)
        return self._copy

    def store(self, pieces: ByteRanges) -> None:
        if self._entry and not any(map(self._is_secret, pieces.data)):
            self._entry.add(zip(pieces.starts, pieces.data, strict=True))

    def _is_secret(self, data: memoryview) -> bool:
        """Return whether `data` is part of a manifest with signed URLs."""
        return _TEXT_FILE.search(self.path) is not None and holds_secret(data)


def _copy_out(piece: tuple[int, memoryview] | None, offset: int, target: memoryview) -> None:
    assert piece is not None
    target[:] = piece[1][offset - piece[0] : offset - piece[0] + len(target)]


def _start_scopes() -> None:
    for scope in prefetch.active.get():
        with keyed_lock(scope):
            wanted = _missing(scope.take(remote=True))
            results = download({file.network: spans for file, spans in wanted.items()})
            for file in wanted:
                result = scope.fetched[file.identity] = results[file.network]
                if isinstance(result, ByteRanges):
                    file.store(result)


def _missing(ranges: Iterable[tuple[File, int, int]]) -> dict[RemoteFile, list[Span]]:
    wanted: dict[RemoteFile, list[Span]] = {}
    seen: dict[str, RemoteFile] = {}  # two handles on one version count as one
    for file, offset, length in ranges:
        if offset < 0 or length <= 0 or offset + length > file.size:
            continue  # reading a bad range raises the error later
        if file.size <= SMALL:
            offset, length = 0, file.size
        while isinstance(file, ArchiveMember):
            offset += file.start
            file = file.archive
        if isinstance(file, RemoteFile) and file.network.info.ranged:
            if file.identity not in seen:
                file.refresh()
            file = seen.setdefault(file.identity, file)
            with suppress(SampleError):
                if not file.has(offset, length):
                    wanted.setdefault(file, []).append((offset, offset + length))
    return wanted
