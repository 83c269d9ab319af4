"""Makes the encoder's batches, and watches for files that no fingerprint covers and for functions that draw."""

import os
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import count
from typing import Any

import numpy as np
import torch

from ...core.functions import around_calls
from ...core.rows import ABSENT, Rows, SampleIndices
from ...core.stage import RowsStage
from ...errors import RecipeError
from ...execute.runner import BatchResult, Runner, first_rows, run_stages
from ...execute.shared_memory import Allocate, allocate_unshared
from ...storage import paths
from ...storage.file import split_member
from ...storage.storage import opened_files
from ...stored.fingerprints import compressed_suffixes, version_of
from .inputs import FROZEN_DRAWS, InputSource

_SYSTEM = (
    "/proc/",
    "/sys/",
    "/dev/",
    "/etc/",
    "/var/run/",
    "/usr/lib/",
    "/usr/share/",
    f"{os.path.dirname(os.__file__)}/",
)
_opened_by_function: ContextVar[dict[str, str] | None] = ContextVar("latentpipes_function_files", default=None)


@dataclass
class SampleExtras:
    """What is stored with a result and does not pass through the encoder."""

    files: dict[str, str]  # the version of each file that was opened and differs from the fingerprint's
    kept: dict[str, Any]


@dataclass(frozen=True)
class WatchedRunner(Runner):
    """A runner that also returns each sample's `SampleExtras`.

    Stages open files for a whole batch. So while batches open further files, it runs the stages sample by sample.
    """

    inputs: Sequence[InputSource | None] = ()
    keep: Sequence[str] = ()
    _extras: dict[int, SampleExtras] = field(default_factory=dict)  # by position
    _opens_more: set[int] = field(default_factory=set)  # the sources whose last batch did
    # For each source, the latest files that were not opened a second time. Any later sample may be made from them.
    _remembered: dict[int, dict[str, str]] = field(default_factory=dict)

    def batch(self, picks: SampleIndices, allocate: Allocate = allocate_unshared) -> BatchResult:
        result = super().batch(picks, allocate)
        extras = dict(self._extras)
        self._extras.clear()
        return result._replace(extras=extras)

    def source_rows(self, number: int, picks: SampleIndices) -> Rows:
        rows = self._watched_rows(number, picks)
        for position in picks.positions.tolist():
            self._extras[position].files |= self._remembered.get(number, {})
        return rows

    def _watched_rows(self, number: int, picks: SampleIndices) -> Rows:
        files: dict[str, str] = {}
        if number not in self._opens_more:
            rows, files = self._watched(number, picks)
            if not files:
                return rows
        singles = [picks.only([place]) for place in range(len(picks))]
        parts, found = zip(*self.sources[number].storage.each(partial(self._watched, number), singles), strict=True)
        (self._opens_more.add if any(found) else self._opens_more.discard)(number)
        again = set().union(*found)
        if once := {x: files[x] for x in files if x not in again and "/." not in x}:  # not such as ~/.aws/credentials
            self._remembered[number] = once
        names = dict.fromkeys(name for part in parts for name in part.columns)
        columns = {name: [part.columns.get(name, [ABSENT])[0] for part in parts] for name in names}
        first: Rows = parts[0]
        return replace(first, columns={**columns}, picks=picks)

    def _watched(self, number: int, picks: SampleIndices) -> tuple[Rows, dict[str, str]]:
        """Run the stages. Return the samples, and the further files that were opened for them."""
        given, source, opened = self.inputs[number], self.sources[number], dict[str, str]()
        assert given is not None
        rows, numbers, dropped = first_rows(source, picks), count(), dict[str, Sequence[Any]]()

        def run(stage: RowsStage) -> None:
            dropped.update(rows.columns if self.keep else {})  # all of them, for the suggestion after a misspelt name
            if (place := next(numbers)) not in given.used.stages:
                with _setting(around_calls, nullcontext):
                    return stage.run(rows)
            picked, draws = rows.picks.picked, given.draw_axes
            if is_early := place in given.used.drawing and not picked.keys() & set(draws):  # before `variants(n)`
                rows.picks = replace(rows.picks, picked={x: y for x, y in (picks.variants or {}).items() if x in draws})
            may_draw = place in given.used.drawing or given.has_one_draw
            with _setting(opened_files, opened), _setting(around_calls, partial(_watch_call, opened, may_draw)):
                stage.run(rows)
            if is_early:
                rows.picks = replace(rows.picks, picked=picked)
            return None

        run_stages(source.stages, rows, run)
        files = _further_files(given, picks, opened)
        kept = {name: _kept(replace(rows, columns=dropped | rows.columns), name) for name in self.keep}
        for place, position in enumerate(picks.positions.tolist()):
            self._extras[position] = SampleExtras(dict(files), {name: column[place] for name, column in kept.items()})
        return rows, files


def _kept(rows: Rows, name: str) -> list[Any]:
    if name not in rows.columns and name in rows.table.names and name not in rows.table.roots:
        return rows.table.values(name, rows.picks.rows)
    return rows.loaded([None if value is ABSENT else value for value in rows[name]])


def _further_files(given: InputSource, picks: SampleIndices, opened: Mapping[str, str]) -> dict[str, str]:
    """Return the `opened` files that are not in the fingerprints, or that were read at another version."""
    table, storage, known = given.used.source.table, given.used.source.storage, {}
    for name, versions in zip(given.used.files, given.versions, strict=True) if opened else ():
        for path, version in zip(table.values(name, picks.rows), versions.take(picks.rows).to_pylist(), strict=True):
            if path and name in table.formats:  # the index of an MDS folder changes whenever a shard is added
                opened = {x: found for x, found in opened.items() if x != paths.join(paths.parent(path), "index.json")}
            for suffix in ("", *compressed_suffixes(table, name)) if path else ():
                known[_absolute((split_member(path) or [path])[0] + suffix)] = version
    found = {}
    for path, version in opened.items():
        if paths.is_url(path):  # a run reads one version of it, and a signed URL can be neither stored nor opened later
            if path not in known and paths.redact(path) == path:
                found[path.removeprefix(given.base)] = version_of(storage, path)
        elif known.get(path := _absolute(path)) != version and os.path.exists(path):  # or else it was temporary
            found[path.removeprefix(given.base)] = version
    return found


def _absolute(path: str) -> str:
    return path if paths.is_url(path) else os.path.abspath(path)


def watching_batch_functions(inputs: Sequence[InputSource | None]) -> AbstractContextManager[None]:
    """Return a context in which a function that runs after `collate` may draw only under `variants(1)`."""
    may_draw = all(given.has_one_draw for given in inputs if given)
    return _setting(around_calls, partial(_watch_call, {}, may_draw, "Move it before collate. "))


@contextmanager
def _watch_call(opened: dict[str, str], may_draw: bool, advice: str = "") -> Iterator[None]:
    _hook_into_open()
    before = None if may_draw else _generator_states()
    with _setting(_opened_by_function, opened):
        yield
    if before is not None and before != _generator_states():
        raise RecipeError(f"it draws random numbers. {FROZEN_DRAWS.format(advice)}")


def _generator_states() -> object:
    _, numpy_words, *numpy_rest = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), np.asarray(numpy_words).tobytes(), numpy_rest, random.getstate()


@cache
def _hook_into_open() -> None:
    """Record the files that users' functions read through Python. A library that opens a file in C is not seen."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or (opened := _opened_by_function.get()) is None or isinstance(arguments[0], int):
            return
        path = os.path.abspath(os.fsdecode(arguments[0]))
        is_code = path.endswith((".py", ".pyc")) or "-packages/" in path or "/models--" in path  # the Hub's cache
        is_system = path.startswith(_SYSTEM) and not path.startswith("/dev/shm/")
        if not (is_code or is_system or arguments[2] & (os.O_WRONLY | os.O_RDWR)) and os.path.isfile(path):
            with suppress(OSError):
                opened.setdefault(path, f"{(status := os.stat(path)).st_size}-{status.st_mtime_ns}")

    sys.addaudithook(hook)


@contextmanager
def _setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
