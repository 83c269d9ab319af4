"""Gives LTX-2's trainer a latentpipes loader, whose state is saved with its checkpoints. See docs/video-trainers.md."""

import json
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

from ltx_trainer.trainer import LtxvTrainer

from ..config.load import Config
from ..output import write_file
from .configured import configured_loader, require_fields

_STATE = "loader_state_step_{:05}.json"


class Trainer(LtxvTrainer):  # type: ignore[misc]
    """Trains on `recipe`, a name or a YAML file. `options` are those of `load_recipe`."""

    def __init__(self, trainer_config: Any, recipe: Config = "ltx_precomputed", **options: Any) -> None:
        self._recipe, self._options, self._resumed_step = recipe, options, 0
        super().__init__(trainer_config)

    def _restore_training_state(self, training_state: Any) -> bool:
        is_restored: bool = super()._restore_training_state(training_state)  # otherwise the run starts at step 0
        self._resumed_step = training_state.global_step if is_restored else 0
        return is_restored

    def _init_dataloader(self) -> None:
        config, accelerator = self._config, self._accelerator
        folders = config.training_strategy.get_data_sources()
        self._dataloader = loader = configured_loader(
            self._recipe,
            self._options,
            required={
                "batch_size": config.optimization.batch_size,
                "accumulate": config.optimization.gradient_accumulation_steps,
                "rank": accelerator.process_index,
                "world_size": accelerator.num_processes,
            },
            defaults={
                "seed": config.seed,
                "num_workers": config.data.num_dataloader_workers,
                "device": accelerator.device,
                "data_dir": config.data.preprocessed_data_root,
                "trainer_keys": folders,
            },
            adapt=partial(_for_ltx, list(folders.values())),
        )
        if not self._resumed_step:
            return
        state = self._loaded_checkpoint_path.with_name(_STATE.format(self._resumed_step))
        if state.exists():
            loader.load_state_dict(json.loads(state.read_bytes()))
        else:  # the run began with LTX-2's own loader, which saves no state
            loader.seek(self._resumed_step * loader.accumulate)

    def _save_training_state(self, save_dir: Path) -> None:
        """Save the loader's state first, so that no training state lacks one. Only the main process gets here."""
        write_file(save_dir / _STATE.format(self._global_step), json.dumps(self._dataloader.state_dict()).encode())
        super()._save_training_state(save_dir)
        for state in save_dir.glob("loader_state_step_*.json"):  # follow `keep_last_n`
            if not state.with_name(state.stem.replace("loader", "training") + ".pt").exists():
                state.unlink()


def _for_ltx(keys: Collection[str], batch: Any) -> Any:
    require_fields(batch, keys, "LTX-2's training strategy")
    return batch
