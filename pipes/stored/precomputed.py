"""Defines the folder that `precompute` writes. docs/precompute.md describes it; every name here is a stored format."""

import fnmatch
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..core.listing import is_clutter
from ..core.table import KEY, TEXT
from ..errors import RecipeError, SampleError
from ..messages import format_list
from ..order.hashing import Ints
from ..output import PARTIAL, write_atomically
from ..storage import Storage, paths
from .report import Problem, encode_report, problem_in, read_report

MARKER, REPORT = "precomputed.v1", "bad.jsonl"
SAMPLES, SHARDS, BAD = "samples", "shards", "bad"  # folders
FINGERPRINT, GROUP, ROW, SHAPE = "__fingerprint__", "group", "row", "_shape"  # columns, and a column suffix

SHARD_NAME = re.compile(r"(\d{20}-[0-9a-f]{12})\.(safetensors|parquet)")  # nanoseconds, and a random part
_LIST_NAME = re.compile(r"\d{8}-[0-9a-f]{16}\.parquet")  # a serial number, and a digest
_PROBLEM_NAME = re.compile(r"[0-9a-f]{32}\.json")  # a fingerprint
_ABOUT = b"latentpipes"  # the key of our metadata in a Parquet file
_MARKER_TEXT = b"""This folder was written by latentpipes.precompute.
The last file in samples/ lists the samples and their fingerprints. Each Parquet file in shards/ says where in the
safetensors file of the same name the result for a fingerprint is: in the tensors "<group>/<field>", at `row`.
"""


def is_partial(name: str) -> bool:
    return fnmatch.fnmatchcase(name, PARTIAL.format("*"))


def tensor_name(group: int, field: str) -> str:
    return f"{group}/{field}"


def as_parquet(table: pa.Table, about: Mapping[str, Any]) -> bytes:
    import pyarrow.parquet as pq

    sink = pa.BufferOutputStream()
    table = table.replace_schema_metadata({_ABOUT: json.dumps(about)})
    pq.write_table(table, sink, compression="zstd", use_dictionary=False, write_page_checksum=True)
    data: bytes = sink.getvalue().to_pybytes()
    return data


def about(table: pa.Table) -> dict[str, Any]:
    """Return the metadata that `as_parquet` stored."""
    found: dict[str, Any] = json.loads(table.schema.metadata[_ABOUT])
    return found


def places_in(values: Any, others: Any) -> Ints:
    """Return the first index of each of `values` in `others`, or -1."""
    return np.asarray(pc.index_in(values, value_set=others).fill_null(-1), np.int64)


@dataclass(frozen=True)
class StoredResults:
    """The indexes of all complete shards, newest first."""

    names: Sequence[str]  # the shards' file names, without the extension
    indexes: Sequence[pa.Table]

    @cached_property
    def rows(self) -> pa.Table:
        if not self.indexes:
            return pa.table({FINGERPRINT: pa.array([], TEXT)})
        return pa.concat_tables(self.indexes, promote_options="default")

    @cached_property
    def shards(self) -> Ints:
        """The number of the shard that each row is in."""
        return np.repeat(np.arange(len(self.names)), [len(index) for index in self.indexes])

    def find(self, fingerprints: Any) -> Ints:
        """Return the row of each fingerprint's newest result, or -1."""
        return places_in(fingerprints, self.rows[FINGERPRINT])

    def fields(self, rows: Ints) -> list[dict[str, str]]:
        """Return each distinct set of fields that these rows have, with the form of each: "tensor" or "list"."""
        found = [about(self.indexes[shard])["fields"] for shard in np.unique(self.shards[rows]).tolist()]
        return list({frozenset(fields): fields for fields in found}.values())


class PrecomputedFolder:
    """A precomputed folder. It lists each subfolder once, on first use."""

    def __init__(self, storage: Storage, root: paths.PathLike) -> None:
        self.storage, self.root = storage, paths.normalize(root)

    def __str__(self) -> str:
        return paths.redact(self.root)

    def refreshed(self) -> "PrecomputedFolder":
        """Return the folder without cached listings, which the storage keeps too."""
        return PrecomputedFolder(self.storage.changed(None, None, None), self.root)

    def path(self, *names: str) -> str:
        return paths.join(self.root, "/".join(names))

    def names(self, *folder: str) -> list[str]:
        """Return the sorted file names of a subfolder."""
        return sorted(self.storage.list_folder(self.path(*folder).rstrip("/"))[0])

    def is_marked(self) -> bool:
        if self.storage.is_file(self.path(MARKER)):
            return True
        if any(re.fullmatch(r"precomputed\.v\d+", name) and name != MARKER for name in self.names()):
            raise RecipeError(f"{self}: it was written by a newer latentpipes. Upgrade.")
        return False

    def mark(self) -> None:
        if not self.is_marked():
            write_atomically(self.storage, self.path(MARKER), [_MARKER_TEXT])

    def require_empty_or_marked(self) -> None:
        if self.storage.is_file(self.root):
            raise RecipeError(f"{self} is a file. Give a folder for the results.")
        files, folders = self.storage.list_folder(self.root)
        others = [x for x in (*files, *folders) if not (is_clutter(x) or is_partial(x) or x == "lost+found")]
        if others and not self.refreshed().is_marked():  # after the listing, because another rank may be starting
            raise RecipeError(
                f"{self} holds other files ({format_list(sorted(others), 5)}). Give a new or empty folder."
            )

    def problem_path(self, fingerprint: str) -> str:
        return self.path(BAD, f"{fingerprint}.json")

    def write_problem(self, fingerprint: str, problem: Problem) -> None:
        if fingerprint not in self.bad:  # other ranks may be reading an existing file
            write_atomically(self.storage, self.problem_path(fingerprint), [encode_report([problem])])

    def read_problem(self, fingerprint: str) -> Problem:
        (line,) = read_report(self.storage, self.problem_path(fingerprint))
        return problem_in(line, line.get("source"))

    def update_report(self, problems: Sequence[Problem]) -> bool:
        """Write the report unless it is up to date, and return whether it was written."""
        data = encode_report(problems)
        with suppress(SampleError):  # it does not exist yet, or another rank is replacing it
            if self.storage.open(self.path(REPORT)).read() == data:
                return False
        write_atomically(self.storage, self.path(REPORT), [data])
        return True

    @cached_property
    def sample_lists(self) -> list[str]:
        """The file names of the sample lists, newest last."""
        return list(filter(_LIST_NAME.fullmatch, self.names(SAMPLES)))

    @cached_property
    def shard_files(self) -> list[str]:
        return list(filter(SHARD_NAME.fullmatch, self.names(SHARDS)))

    @cached_property
    def bad(self) -> list[str]:
        """The fingerprints that have failed at some time."""
        return [name.removesuffix(".json") for name in self.names(BAD) if _PROBLEM_NAME.fullmatch(name)]

    def samples(self) -> pa.Table:
        """Read the newest sample list."""
        if not self.is_marked():
            inner = sorted(self.storage.list_folder(self.root)[1])
            found = [f"{self}/{name}" for name in inner[:20] if self.storage.is_file(self.path(name, MARKER))]
            advice = f"Give these as a list: {format_list(found)}." if found else "Correct the path."
            raise RecipeError(f"{self}: this is not a folder that precompute has written. {advice}")
        if not self.sample_lists:
            raise RecipeError(f"{self}: it has no list of samples in {SAMPLES}/. Run its precompute again.")
        return self._parquet(self.path(SAMPLES, self.sample_lists[-1]), {KEY, FINGERPRINT})

    @cached_property
    def results(self) -> StoredResults:
        """The results in all shards that have both of their files."""
        files = set(self.shard_files)
        stems = [name.removesuffix(".parquet") for name in reversed(self.shard_files) if name.endswith(".parquet")]
        names = [stem for stem in stems if f"{stem}.safetensors" in files]
        needed = {KEY, FINGERPRINT, GROUP, ROW}
        indexes = self.storage.each(lambda name: self._parquet(self.path(SHARDS, f"{name}.parquet"), needed), names)
        return StoredResults(names, indexes)

    def _parquet(self, path: str, needed: set[str]) -> pa.Table:
        import pyarrow.parquet as pq

        file = self.storage.open_whole(path)
        data = pa.BufferReader(file.read())
        try:  # without threads, since the process forks later
            table = pq.ParquetFile(data, page_checksum_verification=True).read(use_threads=False)
            if not (about(table) and needed <= set(table.column_names)):
                raise ValueError("it lacks columns")
        except MemoryError:
            raise
        except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
            file.check_content("a Parquet file")
            cause = f"it is damaged ({str(error).strip():.200}). Copy it again, or delete it and run precompute again."
            raise SampleError(cause, file=file.path) from None
        return table
