"""Which rank this is, and whether the ranks agree. Nothing here waits for another rank."""

import json
import os
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from ..errors import RecipeError, StateError
from ..order.hashing import key_of
from .plan import World
from .state import differences

# SLURM_NTASKS is also set for the single process of an sbatch script, so only srun's own variable counts.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)

_seen: dict[tuple[int, str], list[str]] = {}  # for each group and kind of pipe, the data met so far


@dataclass(frozen=True)
class Ranks:
    rank: int | None
    world_size: int | None
    group: Any

    def __call__(self) -> World:
        """Asked anew at each use, so that a loader may be older than its process group."""
        rank, size = self.rank, self.world_size
        if size == 1 and rank is None:
            rank = 0
        if rank is None or size is None:
            found = self._found()
            if rank is None and found.size != size and size is not None:
                raise RecipeError(f"world_size={size} is not the launcher's {found.size}, so give rank as well.")
            rank, size = found.rank if rank is None else rank, found.size if size is None else size
        if not 0 <= rank < size:
            raise RecipeError(
                f"rank {rank} is not one of {size}. Give a rank from 0 to world_size - 1, or a process group "
                "that this process belongs to."
            )
        return World(rank, size)

    def _found(self) -> World:
        if dist.is_available() and dist.is_initialized():
            return World(dist.get_rank(self.group), dist.get_world_size(self.group))
        for rank, size in _LAUNCHERS:
            if os.environ.get(rank, "").isdecimal() and os.environ.get(size, "").isdecimal():
                return World(int(os.environ[rank]), int(os.environ[size]))
        return World(0, 1)

    def compare(self, kind: str, facts: dict[str, Any]) -> None:
        """Raise if a rank that started earlier has other `facts` for the same loader.

        Loaders are matched by their `kind` and by the order in which distinct ones of that kind start.
        """
        if not (dist.is_available() and dist.is_initialized()) or self() != self._found() or self().size == 1:
            return
        group: Any = self.group or dist.group.WORLD
        text = json.dumps(facts)
        seen = _seen.setdefault((id(group), kind), [])
        if text not in seen:
            seen.append(text)
        key = f"latentpipes/{key_of(kind):x}/{seen.index(text)}"
        rank, first = json.loads(group.get_group_store().compare_set(key, "", json.dumps([self().rank, facts])))
        if changes := differences(first, facts):
            found = "; ".join(changes).replace(" and is now ", f" on rank {rank} and is ")
            raise StateError(
                f"rank {self().rank} and rank {rank} see different data: {found}. Every rank needs the same files, "
                "pipe, batch size and seed; the loader splits the samples. For a loader that only some ranks "
                "use, pass world_size=1 or its process_group."
            )
