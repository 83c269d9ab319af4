"""Finds this process's rank, and checks that the ranks agree. Nothing here waits for another rank."""

import inspect
import json
import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch.distributed as dist

from ..errors import RecipeError, StateError
from ..order.hashing import key_of
from ..stored.state import differences

# SLURM_NTASKS is also set for the single process of an sbatch script, so the variable that srun sets is used.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_PRIVATE_LOADER = "For a loader that only some ranks use, pass world_size=1 or its process_group."


class World(NamedTuple):
    rank: int
    size: int


def _call_site() -> str:
    """Return the line outside this package that builds the loader."""
    frame, package = inspect.currentframe(), __name__.partition(".")[0]
    assert frame is not None
    while frame.f_back is not None and frame.f_globals.get("__name__", "").partition(".")[0] == package:
        frame = frame.f_back
    return f"{frame.f_code.co_name}:{frame.f_lineno}"


@dataclass(frozen=True)
class Ranks:
    """The rank arguments that a loader was given. Call it to get the current `World`."""

    rank: int | None
    world_size: int | None
    group: Any
    site: str = field(default_factory=_call_site)
    data_parallel: World | None = None  # from a training framework, whose other ranks share these ranks' batches

    def __post_init__(self) -> None:
        if self.group is not None and not isinstance(self.group, dist.ProcessGroup):
            raise RecipeError(  # new_group gives the other ranks a number
                f"process_group must be a group that this process belongs to, not {self.group!r}. "
                "Give each rank its data-parallel group; from a DeviceMesh, mesh.get_group(name)."
            )

    def __call__(self) -> World:
        """Find the rank and world size. They are not cached, so a loader may be built before its process group."""
        rank, size = self.rank, self.world_size
        if size == 1 and rank is None:
            rank = 0
        if rank is None or size is None:
            found = self._detect()
            if rank is None and found.size != size and size is not None:
                raise RecipeError(f"world_size={size} is not the launcher's {found.size}, so give rank as well.")
            rank, size = found.rank if rank is None else rank, found.size if size is None else size
        if not 0 <= rank < size:
            raise RecipeError(f"rank {rank} is not one of {size}. Give world_size, and a rank below it.")
        return World(rank, size)

    def __deepcopy__(self, _: object) -> "Ranks":
        return self

    def __getstate__(self) -> dict[str, Any]:
        if self.group is not None:
            raise RecipeError("a loader with a process_group cannot be pickled. Save loader.state_dict() instead.")
        return vars(self)

    def _detect(self) -> World:
        if self.group is not None:
            return World(self.group.rank(), self.group.size())
        if self.data_parallel is not None:
            return self.data_parallel
        if _initialized():
            return World(dist.get_rank(), dist.get_world_size())
        for rank, size in _LAUNCHERS:
            if os.environ.get(rank, "").isdecimal() and os.environ.get(size, "").isdecimal():
                return World(int(os.environ[rank]), int(os.environ[size]))
        return World(0, 1)

    def compare(self, kind: str, settings: dict[str, Any]) -> bool:
        """Raise if a rank that started earlier has other `settings` for the same loader.

        Return False if there is no process group yet, so that the caller tries again later.
        """
        rank, first = self._first_report(kind, settings)
        if changes := differences(first, settings):
            found = "; ".join(changes).replace(" and is now ", f" on rank {rank} and is ")
            raise StateError(
                f"rank {self().rank} and rank {rank} see different data: {found}. Every rank needs the same files, "
                f"pipe, batch size and seed; the loader splits the samples. {_PRIVATE_LOADER}"
            )
        return _initialized()

    def compare_positions(self, kind: object, epoch: int, step: int) -> None:
        """Raise if another rank has started the same pass of the same loader at another position."""
        position = {"epoch": epoch, "step": step}
        rank, first = self._first_report(kind, position)
        if first != position:
            raise StateError(
                f"the ranks are at different positions: rank {self().rank} started a pass at epoch {epoch}, step "
                f"{step}, and rank {rank} at epoch {first['epoch']}, step {first['step']}, so one would wait for the "
                "other forever. Call load_state_dict, seek and set_epoch on every rank. To inspect a batch on one "
                f"rank, call loader.peek(). {_PRIVATE_LOADER}"
            )

    def _first_report(self, kind: object, report: dict[str, Any]) -> tuple[int | None, dict[str, Any]]:
        """Leave `report` in the group's store, and return the first matching one and its rank, or else `report`.

        Reports are matched by their `kind`, by the line that built the loader, and by the order in which a rank makes
        distinct ones of that kind and line. So a loader that only some ranks have is compared with nothing.
        """
        if not _initialized() or (world := self()) != self._detect() or world.size == 1:
            return None, report
        group: Any = self.group or dist.group.WORLD
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # torchrun's store outlives a restart
        family = f"latentpipes/{key_of(kind, self.site, world.size, attempt):x}"
        try:
            store: Any = dist.distributed_c10d._get_process_group_store(group)  # noqa: SLF001  # torch 2.4 has no other way
            prefix = f"{family}/rank{group.rank()}"
            count = store.add(prefix, 0)
            place = int(store.compare_set(f"{prefix}/{key_of(report):x}", "", str(count)))
            store.add(prefix, int(place == count))
            rank, first = json.loads(store.compare_set(f"{family}/{place}", "", json.dumps([world.rank, report])))
        except dist.DistError:  # the rank that kept the store has finished
            return None, report
        return rank, first


def _initialized() -> bool:
    return dist.is_available() and dist.is_initialized()
