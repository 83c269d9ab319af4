"""Defines the folder that `precompute` writes. docs/stored.md describes it; every name here is a stored format."""

import fnmatch
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..core.listing import is_clutter
from ..core.table import KEY, TEXT
from ..errors import RecipeError, SampleError
from ..formats.safetensors import read_header
from ..messages import format_list
from ..order.hashing import Ints
from ..output import PARTIAL, remove, write_atomically
from ..storage import Storage, paths
from ..storage.file import FileChangedError
from .report import Problem, encode_report, problem_in, read_report
from .result_fields import FieldPath, Form, decode_forms, merged_forms, top_names

OLD_MARKER, MARKER, REPORT = "precomputed.v1", "precomputed.v2", "bad.jsonl"
SAMPLES, SHARDS, BAD, SIGNATURES = "samples", "shards", "bad", "signatures"  # folders
FINGERPRINT, GROUP, ROW, SHAPE = "__fingerprint__", "group", "row", "_shape"  # columns, and a column suffix
VALUES, FILES = "__values__", "__files__"  # an index's JSON columns: numbers and text, and further files' versions
OUTDATED = "__outdated__"  # in a sample list, the `FILES` of a result for which one of them has changed since
AXIS_INDEX, AXIS_VALUE = "__index_{}__", "__value_{}__"  # in a sample list, the columns of an axis of variants

SHARD_NAME = re.compile(r"(\d{20}-[0-9a-f]{12})\.(safetensors|parquet)")  # nanoseconds, and a random part
_LIST_NAME = re.compile(r"\d{8}-[0-9a-f]{16}\.parquet")  # a serial number, and a digest
_PROBLEM_NAME = re.compile(r"[0-9a-f]{32}\.json")  # a fingerprint
_READ_ATTEMPTS = 10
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

    def find_current(self, samples: pa.Table) -> Ints:
        """Return the row of the result for each row of a sample list, or -1 if it has none or an outdated one."""
        found = self.find(samples[FINGERPRINT])
        if OUTDATED in samples.column_names:
            is_outdated = pc.equal(samples[OUTDATED], self.texts(FILES, found)).fill_null(False)
            found = np.where(is_outdated.to_numpy(), -1, found)
        return found

    def texts(self, name: str, rows: Ints) -> pa.Array:
        """Return a text column that only some indexes have. The row -1 gives null."""
        if name not in self.rows.column_names:
            return pa.nulls(len(rows), TEXT)
        return self.rows[name].combine_chunks().take(pa.array(rows, mask=rows < 0))

    def fields(self, rows: Ints) -> list[dict[FieldPath, Form]]:
        """Return the forms of the fields of these rows, once for each distinct set of top-level names."""
        by_names: dict[frozenset[str], list[dict[FieldPath, Form]]] = {}
        for shard in np.unique(self.shards[rows]).tolist():
            forms = decode_forms(about(self.indexes[shard]))
            by_names.setdefault(frozenset(top_names(forms)), []).append(forms)
        return list(map(merged_forms, by_names.values()))


class DamagedFileError(SampleError):
    """One of the folder's files can be read, but does not hold what was written."""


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

    def read(self, *names: str) -> bytes:
        """Read a file that other ranks may be replacing with an equal one."""
        for _ in range(_READ_ATTEMPTS - 1):
            with suppress(FileChangedError):
                return self.storage.open_whole(self.path(*names)).read()
        return self.storage.open_whole(self.path(*names)).read()

    def is_marked(self) -> bool:
        if any(self.storage.is_file(self.path(name)) for name in (OLD_MARKER, MARKER)):  # in the order of an upgrade
            return True
        if any(re.fullmatch(r"precomputed\.v\d+", name) and name not in (OLD_MARKER, MARKER) for name in self.names()):
            raise RecipeError(f"{self}: it was written by a newer latentpipes. Upgrade.")
        return False

    def mark(self) -> None:
        """Mark the folder as layout 2. Release 0.2 would misread variants, so its marker goes."""
        if not self.storage.is_file(self.path(MARKER)):
            write_atomically(self.storage, self.path(MARKER), [_MARKER_TEXT])
        if self.storage.is_file(self.path(OLD_MARKER)):
            remove(self.storage, self.path(OLD_MARKER))

    def require_empty_or_marked(self) -> None:
        if self.storage.is_file(self.root):
            raise RecipeError(f"{self} is a file. Give a folder for the results.")
        files, folders = self.storage.list_folder(self.root)
        others = [x for x in (*files, *folders) if not (is_clutter(x) or is_partial(x) or x == "lost+found")]
        now = self.refreshed()  # after the listing, because another rank may be starting
        if others and not (now.is_marked() or now.sample_lists):
            raise RecipeError(
                f"{self} holds other files ({format_list(sorted(others), 5)}). Give a new or empty folder."
            )

    def problem_path(self, fingerprint: str) -> str:
        return self.path(BAD, f"{fingerprint}.json")

    def write_problem(self, fingerprint: str, problem: Problem) -> None:
        if fingerprint not in self.bad or self.read_problem(fingerprint) is None:  # other ranks may be reading it
            write_atomically(self.storage, self.problem_path(fingerprint), [encode_report([problem])])

    def read_problem(self, fingerprint: str) -> Problem | None:
        """Return why an input failed, or None if that note is damaged."""
        with suppress(RecipeError, SampleError, ValueError):
            (line,) = read_report(self.storage, self.problem_path(fingerprint))
            return problem_in(line, line.get("source")) if "kind" in line else None
        return None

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

    def samples(self, version: str | None = None) -> pa.Table:
        """Read the newest sample list, or the newest one of the encoder `version`."""
        if not self.is_marked():
            inner = sorted(self.storage.list_folder(self.root)[1])
            found = [f"{self}/{x}" for x in inner[:20] if PrecomputedFolder(self.storage, self.path(x)).is_marked()]
            advice = f"Give these as a list: {format_list(found)}." if found else "Correct the path."
            raise RecipeError(f"{self}: this is not a folder that precompute has written. {advice}")
        if not self.sample_lists:
            raise RecipeError(f"{self}: it has no list of samples in {SAMPLES}/. Run its precompute again.")
        versions, newest = set(), self._list(self.sample_lists[-1])
        for samples in chain([newest], (older for _, older in self.intact_lists())):
            if version in (None, about(samples)["version"]):
                return samples
            versions.add(about(samples)["version"])
        raise RecipeError(
            f"{self}: it has no results of version {version!r}, only of {sorted(versions)}. "
            "Correct the version, or run precompute with it."
        )

    def intact_lists(self) -> Iterator[tuple[str, pa.Table]]:
        """Yield the name and content of each sample list that is not damaged, newest first."""
        for name in reversed(self.sample_lists):
            with suppress(DamagedFileError):
                yield name, self._list(name)

    @cached_property
    def last_list(self) -> pa.Table | None:
        """The newest sample list that is not damaged."""
        return next((samples for _, samples in self.intact_lists()), None)

    @cached_property
    def results(self) -> StoredResults:
        """The results in all shards that have both of their files."""
        names = self._shard_names()
        return StoredResults(names, self.storage.each(self._index, names))

    def skip_damaged_shards(self) -> list[str]:
        """Limit `results` to the shards with a sound index, header and size. Return the names of the others."""
        names = self._shard_names()
        indexes = dict(zip(names, self.storage.each(self._checked_index, names), strict=True))
        sound = {name: index for name, index in indexes.items() if index is not None}
        self.results = StoredResults(list(sound), list(sound.values()))
        return [name for name in names if name not in sound]

    def _shard_names(self) -> list[str]:
        files = set(self.shard_files)
        stems = [name.removesuffix(".parquet") for name in reversed(self.shard_files) if name.endswith(".parquet")]
        return [stem for stem in stems if f"{stem}.safetensors" in files]

    def _checked_index(self, name: str) -> pa.Table | None:
        try:
            index, file = self._index(name), self.storage.open(self.path(SHARDS, f"{name}.safetensors"))
        except SampleError as error:
            if isinstance(error, DamagedFileError) or error.kind == "missing":  # another rank may have removed it
                return None
            raise
        file.read(0, min(file.size, 8))  # raises for a lack of permission, which is no damage
        with suppress(SampleError):
            read_header(file)
            return index
        return None

    def _list(self, name: str) -> pa.Table:
        return self._parquet(SAMPLES, name, {KEY, FINGERPRINT})

    def _index(self, name: str) -> pa.Table:
        return self._parquet(SHARDS, f"{name}.parquet", {KEY, FINGERPRINT, GROUP, ROW})

    def _parquet(self, folder: str, name: str, needed: set[str]) -> pa.Table:
        import pyarrow.parquet as pq

        data = pa.BufferReader(self.read(folder, name))
        try:  # without threads, since the process forks later
            table = pq.ParquetFile(data, page_checksum_verification=True).read(use_threads=False)
            if not (about(table) and needed <= set(table.column_names)):
                raise ValueError("it lacks columns")
        except MemoryError:
            raise
        except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
            if (file := self.storage.open(self.path(folder, name))).size:
                file.check_content("a Parquet file")
            cause = f"it is damaged ({str(error).strip():.200}). Copy it again, or delete it and run precompute again."
            raise DamagedFileError(cause, file=file.path) from None
        return table
