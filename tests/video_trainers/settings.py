"""What the runs of all three trainers have in common."""

import os
from dataclasses import dataclass, field

import yaml

RANKS, BATCH, ACCUMULATE, STEPS, SAMPLES = 2, 2, 2, 9, 24


@dataclass
class Scenario:
    epoch_steps: int  # the optimizer steps in an epoch
    save_every: int  # the run is killed one and a half optimizer steps after its first checkpoint
    ranks_share_batches: bool = False
    from_yaml: bool = False
    lost_file: str | None = None  # a file that is deleted from the checkpoint before the resume
    settings: dict = field(default_factory=dict)  # for the trainer


def watch(owner, method, record, batch_of):
    """Give `record` the batch of each call of a training step."""
    original = getattr(owner, method)

    def watched(*args, **kwargs):
        record(batch_of(*args, **kwargs))
        return original(*args, **kwargs)

    setattr(owner, method, watched)


def write_config(folder, config):
    path = folder / f"config{os.environ['RANK']}.yaml"
    path.write_text(yaml.safe_dump(config))
    return str(path)
