"""Rows of NumPy arrays."""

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
from ...core.content import Keys, select_keys
from ...core.context import TableContext
from ...core.shards import ShardRows, shard_columns
from ...core.stage import Fields
from ...core.table import Table
from ...errors import RecipeError, SampleError, warn
from ...formats.numpy import inflated_size, read_numpy
from ...messages import format_list
from ...storage import File, Storage, paths
from ...tensors.tree import TENSORS, materialize
from .shards import TensorRows, with_small_columns


@dataclass(frozen=True)
class NumpyRows(TensorRows):
    """Make one sample of each row of .npy or .npz files, for `load_numpy`.

        lp.numpy_rows("data", "latents.npy", to="latent", beside={"label": "labels.npy"}).load_numpy("latent")

    Args:
        root, pattern, to, keys, files: as for `safetensors_rows`
        beside: columns, each with a .npy file that has the same rows. A `*` there stands for what it matched in
            `pattern`. Those with one value a row enter the table, and `load_numpy` loads the others.
        columns: the arrays of a .npz file that enter the table, as names or a mapping; by default all that have one
            value a row
    """

    pattern: Fields = ("*.npy", "*.npz")
    _: KW_ONLY
    beside: Mapping[str, str] | None = None
    columns: Keys = None

    def __post_init__(self) -> None:
        super().__post_init__()
        one_star = [own.count("*") for own in as_list(self.pattern)] == [1]
        self.require(one_star or "*" not in "".join((self.beside or {}).values()), "pattern needs one * too")

    def _format(self) -> str:
        return "numpy"

    def _content(self, file: File) -> Any:
        content = read_numpy(file, inflate=False)
        arrays = content.values() if isinstance(content, dict) else [content]
        if any(isinstance(own, torch.Tensor) and own.dim() > 1 for own in arrays):
            warn(f"{file.path} is big-endian, so each batch reads all of it. Save it little-endian.")
        return content

    def _room(self, storage: Storage, file: File) -> int:
        return file.parsed(inflated_size) or storage.room_for(file)

    def table(self, context: TableContext) -> Table:
        table, storage = super().table(context), context.storage
        assert isinstance(table.data, ShardRows)
        root, counts = table.origin, dict(zip(table.data.shards, np.diff(table.data.edges).tolist(), strict=True))
        if any(table.cached_bytes):
            storage.check_outside(root)
        found = dict(zip(counts, storage.each(partial(self._small, storage, root), list(counts)), strict=True))
        ranks = {rank: name for name, (rank, _) in found.items() if rank}
        self.require(
            1 not in ranks or len(ranks) == 1,
            f"{format_list(sorted(ranks.values()))} are no shards of one array. Give one as `pattern`, and others "
            "in `beside`",
        )
        table = with_small_columns(table, {name: columns for name, (_, columns) in found.items()}, counts)
        for column, pattern in (self.beside or {}).items():
            table = self._with_partners(table, context, counts, column, pattern)
        return table

    def _small(self, storage: Storage, root: str, name: str) -> tuple[int, pa.Table]:
        """The dimensions of a .npy file, and the columns of a .npz file."""
        content = None
        with suppress(SampleError):  # then it was spared, and its samples will be replaced
            content = read_numpy(file := storage.open(paths.join(root, name)), inflate=False)
        if not isinstance(content, dict):
            return _rank(content), pa.table({})
        if self.columns is None:
            return 0, pa.table(
                {x: _values(own) for x, own in select_keys(content, self.keys, file.path).items() if _fits(own)}
            )
        picked, count = select_keys(content, self.columns, file.path), self._facts(storage, file).rows
        for column, own in picked.items():
            self.require(_fits(own) and _count(own) == count, f"{column!r} of {name} has not one value for each row")
        return 0, pa.table({column: _values(own) for column, own in picked.items()})

    def _with_partners(
        self, table: Table, context: TableContext, counts: Mapping[str, int], column: str, pattern: str
    ) -> Table:
        if column in table.names:
            raise RecipeError(f"{self.stage_name()}: the table has a column {column!r} already. Rename it in `beside`.")
        partners = {name: self._partner(name, pattern) for name in counts}
        if len(set(partners.values())) < len(partners):
            raise RecipeError(
                f"{self.stage_name()}: several files would share {pattern}. Give it a *, as in `pattern`."
            )

        def read(name: str) -> Any:
            array = read_numpy(file := context.storage.open(paths.join(table.origin, partners[name])), inflate=False)
            if isinstance(array, dict) or _count(array) != counts[name]:
                cause = f"it must be one array with the {counts[name]:,} rows of {name}. Write it again."
                raise SampleError(cause, file=file.path, kind="index")
            return pa.table({column: _values(array)}) if _fits(array) else None

        found = context.readable(list(counts), read, lambda _: None)
        if all(own is not None for own in found.values()):
            table = with_small_columns(table, {name: found.get(name, pa.table({})) for name in counts}, counts)
        else:
            files, _ = shard_columns(list(partners.values()), list(counts.values()))
            table = table.with_column(column, files, table.origin)
            table = replace(table, row_columns={**table.row_columns, column: "row"})
        if len(found) == len(counts):
            return table
        return table.marked(np.repeat([name not in found for name in counts], list(counts.values())))

    def _partner(self, name: str, pattern: str) -> str:
        """In the folder of `name`, unless the patterns have folders of their own."""
        own = as_list(self.pattern)[0]
        folder = "" if "/" in own else name[: name.rfind("/") + 1]
        if "*" not in pattern:
            return folder + pattern
        before, after = own.split("*")
        match = re.fullmatch(f"{re.escape(before)}(.*){re.escape(after)}", name.removeprefix(folder))
        self.require(match, "with a * in `beside`, pattern may have no other wildcard")
        return folder + pattern.replace("*", match[1] if match else "")


def _rank(array: Any) -> int:
    return len(array.shape) if isinstance(array, TENSORS) else np.ndim(array[:1]) if isinstance(array, list) else 0


def _count(array: Any) -> int | None:
    return None if not _rank(array) else len(array) if isinstance(array, list) else int(array.shape[0])


def _fits(array: Any) -> bool:
    return _rank(array) == 1 and not (isinstance(array, TENSORS) and array.dtype.is_complex)


def _values(array: Any) -> pa.Array:
    return pa.array(array, pa.string()) if isinstance(array, list) else pa.array(materialize(array).numpy())
