"""Defines the source for rows of NumPy arrays."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ...core.arguments import as_list
from ...core.context import TableContext
from ...core.names import Keys, select_keys
from ...core.shards import ShardRows, shard_columns
from ...core.stage import Fields
from ...core.table import Table
from ...errors import RecipeError, SampleError, warn
from ...formats.numpy import inflated_size, read_numpy
from ...messages import format_list
from ...storage import File, Storage, paths
from ...tensors.tree import TENSORS, materialize
from .shard_source import ShardIndex, with_small_columns
from .shards import TensorRows, row_count


@dataclass(frozen=True)
class NumpyRows(TensorRows):
    """Make one sample of each row of .npy or .npz files, for `load_numpy`.

        lp.numpy_rows("data", "latents.npy", to="latent", beside={"label": "labels.npy"}).load_numpy("latent")

    Args:
        root, pattern, to, keys, files: as for `safetensors_rows`
        beside: columns, each with a .npy file that has the same rows. A `*` there is replaced by what it matched in
            `pattern`. Those with one value a row enter the table, and `load_numpy` loads the others.
        columns: the arrays of a .npz file that enter the table, as names or a mapping; by default all that have one
            value a row
    """

    pattern: Fields = ("*.npy", "*.npz")
    _: KW_ONLY
    beside: Mapping[str, str] | None = None
    columns: Keys = None

    unpacks = True

    def __post_init__(self) -> None:
        super().__post_init__()
        one_star = [glob.count("*") for glob in as_list(self.pattern)] == [1]
        self.require(one_star or "*" not in "".join((self.beside or {}).values()), "pattern needs one * too")

    def _content(self, file: File) -> Any:
        content = read_numpy(file, inflate=False)
        arrays = content.values() if isinstance(content, dict) else [content]
        if any(isinstance(array, torch.Tensor) and array.dim() > 1 for array in arrays):
            warn(f"{file.path} is big-endian, so each batch reads all of it. Save it little-endian.")
        return content

    def _from_header(self, storage: Storage, file: File) -> ShardIndex:
        index = super()._from_header(storage, file)
        size = file.parsed(inflated_size)
        return index._replace(cached_bytes=[size]) if size else index

    def table(self, context: TableContext) -> Table:
        table, storage = super().table(context), context.storage
        assert isinstance(table.data, ShardRows)
        root, counts = table.origin, dict(zip(table.data.shards, np.diff(table.data.edges).tolist(), strict=True))
        found = dict(zip(counts, storage.each(partial(self._small_columns, storage, root), list(counts)), strict=True))
        ranks = {rank: name for name, (rank, _) in found.items() if rank}
        self.require(
            1 not in ranks or len(ranks) == 1,
            f"{format_list(sorted(ranks.values()))} are not shards of one array. Give one as `pattern`, and others "
            "in `beside`",
        )
        table = with_small_columns(table, {name: columns for name, (_, columns) in found.items()}, counts)
        for column, pattern in (self.beside or {}).items():
            table = self._with_sidecars(table, context, counts, column, pattern)
        return table

    def _small_columns(self, storage: Storage, root: str, name: str) -> tuple[int, pa.Table]:
        """Return the number of dimensions of a .npy file, and the table columns of a .npz file."""
        content = None
        with suppress(SampleError):  # a bad shard can stay in the table; its samples are replaced later
            content = read_numpy(file := storage.open(paths.join(root, name)), inflate=False)
        if not isinstance(content, dict):
            return _rank(content), pa.table({})
        if self.columns is None:
            arrays = select_keys(content, self.keys, file.path)
            return 0, pa.table({key: _values(array) for key, array in arrays.items() if _is_column(array)})
        picked, count = select_keys(content, self.columns, file.path), self._from_header(storage, file).counts[0]
        for column, array in picked.items():
            self.require(
                _is_column(array) and row_count(array) == count,
                f"{column!r} of {name} needs exactly one value for each row",
            )
        return 0, pa.table({column: _values(array) for column, array in picked.items()})

    def _with_sidecars(
        self, table: Table, context: TableContext, counts: Mapping[str, int], column: str, pattern: str
    ) -> Table:
        if column in table.names:
            raise RecipeError(f"{self.stage_name()}: the table has a column {column!r} already. Rename it in `beside`.")
        sidecars = {name: self._sidecar_name(name, pattern) for name in counts}
        if len(set(sidecars.values())) < len(sidecars):
            raise RecipeError(
                f"{self.stage_name()}: several files would share {pattern}. Give it a *, as in `pattern`."
            )

        def read(name: str) -> Any:
            array = read_numpy(file := context.storage.open(paths.join(table.origin, sidecars[name])), inflate=False)
            if isinstance(array, dict) or row_count(array) != counts[name]:
                cause = f"it must be one array with the {counts[name]:,} rows of {name}. Write it again."
                raise SampleError(cause, file=file.path, kind="index")
            return pa.table({column: _values(array)}) if _is_column(array) else None

        found = context.readable(list(counts), read, lambda _: None)
        if all(values is not None for values in found.values()):
            table = with_small_columns(table, {name: found.get(name, pa.table({})) for name in counts}, counts)
        else:
            files, _ = shard_columns(list(sidecars.values()), list(counts.values()))
            table = table.with_column(column, files, table.origin)
            table = replace(table, row_columns={**table.row_columns, column: "row"})
        if len(found) == len(counts):
            return table
        return table.mark_dropped(np.repeat([name not in found for name in counts], list(counts.values())))

    def _sidecar_name(self, name: str, pattern: str) -> str:
        """Return the sidecar file of the shard `name`. It is in the same folder, unless the patterns name folders."""
        shard_pattern = as_list(self.pattern)[0]
        folder = "" if "/" in shard_pattern else name[: name.rfind("/") + 1]
        if "*" not in pattern:
            return folder + pattern
        before, after = shard_pattern.split("*")
        match = re.fullmatch(f"{re.escape(before)}(.*){re.escape(after)}", name.removeprefix(folder))
        self.require(match, "with a * in `beside`, pattern may have no other wildcard")
        return folder + pattern.replace("*", match[1] if match else "")


def _rank(array: Any) -> int:
    if isinstance(array, TENSORS):
        return len(array.shape)
    return np.ndim(array[:1]) if isinstance(array, list) else 0


def _is_column(array: Any) -> bool:
    return _rank(array) == 1 and not (isinstance(array, TENSORS) and array.dtype.is_complex)


def _values(array: Any) -> pa.Array:
    return pa.array(array, pa.string()) if isinstance(array, list) else pa.array(materialize(array).numpy())
