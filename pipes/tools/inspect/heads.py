"""Cuts a large manifest or tar down to its first records, so that an inspection never reads all of it."""

import codecs
import json
import re
from collections import Counter
from contextlib import suppress
from itertools import groupby

from ...formats import tar
from ...storage import File, MemoryFile

MAX_WHOLE = 16 << 20  # the most bytes that are read of a file without a header
HEAD = 1 << 18  # the bytes that are tried first
RECORDS = 16
LINES = 256  # the same number for every file, so that lists which pair by line still do


def is_list_of_objects(head: bytes) -> bool:
    return re.match(rb"(\xef\xbb\xbf)?\s*\[\s*\{", head) is not None


def first_records(file: File) -> File:
    """Return the start of a manifest as a file in the same format."""
    for size in (HEAD, MAX_WHOLE):
        if file.size <= size:
            return file
        head = file.read(0, size)
        if records := _first_objects(head) if is_list_of_objects(head) else _first_lines(head):
            return MemoryFile(file.path, records)
        if b"\0" in head:
            break
    raise file.bad(f"its first {len(head):,} bytes hold no whole record. It may be an unfinished copy.")


def first_samples(file: File) -> tuple[list[tar.Member], bool]:
    """Return the members of a tar's first samples, and whether those are all."""
    members, is_whole = tar.scan(file, MAX_WHOLE)
    if is_whole:
        return members, True
    samples = [re.sub(r"\.[^/]*$", "", name) for name, _, _ in members]
    counts, runs = Counter(samples), [sample for sample, _ in groupby(samples)]
    # The last sample may have more members later in the file. So may any other, if the tar is not sorted by sample.
    most, unsure = max(counts.values(), default=0), set(runs if len(runs) > len(counts) else runs[-1:])
    return [x for x, name in zip(members, samples, strict=True) if name not in unsure or counts[name] == most], False


def _first_lines(head: bytes) -> bytes:
    """Return the first lines, up to a line break outside quotes."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        head = head.decode("utf-16", errors="replace").encode()
    lines = head.splitlines(keepends=True)[:-1][:LINES]
    whole = list(lines)
    while whole and head[:1] != b"{" and sum(line.count(b'"') for line in whole) % 2:
        whole.pop()
    return b"".join(whole or lines)


def _first_objects(head: bytes) -> bytes:
    text, end = head.decode(errors="replace"), 0
    with suppress(ValueError, RecursionError):
        for _ in range(RECORDS):
            end = json.JSONDecoder().raw_decode(text, text.index("{", end))[1]
    return f"{text[:end]}]".encode() if end else b""
