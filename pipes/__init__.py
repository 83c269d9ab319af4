"""Chainable, exactly resumable data pipes for training diffusion models on precomputed latents."""

import importlib
from typing import TYPE_CHECKING

from .errors import (
    MissingPackageError,
    PipeError,
    PipeWarning,
    RecipeError,
    SampleError,
    StateError,
    StorageError,
    WorkerError,
)
from .messages import suggest

if TYPE_CHECKING:
    from . import extend, integrations, recipes
    from .config.load import load_pipe, load_recipe
    from .config.registry import LayoutPattern, register_recipe, register_stage
    from .core.aspect_buckets import aspect_buckets
    from .core.rng import Rng
    from .core.stage import BatchStage, Sample, SampleStage
    from .loader import Loader, SampleKey, Stats
    from .location import Location
    from .pipe import (
        Pipe,
        arrow_rows,
        file_rows,
        from_dataset,
        from_table,
        list_files,
        mds_rows,
        mix,
        numpy_rows,
        parquet_rows,
        precomputed_rows,
        read_manifest,
        safetensors_rows,
        tar_rows,
    )
    from .storage import Storage
    from .synth import SampleWriter, synthesize
    from .tools.check import Problem, Report, check
    from .tools.precompute import PrecomputeReport, precompute
    from .tools.preview import preview

__version__ = "0.3.0"

__all__ = [
    "BatchStage",
    "LayoutPattern",
    "Loader",
    "Location",
    "MissingPackageError",
    "Pipe",
    "PipeError",
    "PipeWarning",
    "PrecomputeReport",
    "Problem",
    "RecipeError",
    "Report",
    "Rng",
    "Sample",
    "SampleError",
    "SampleKey",
    "SampleStage",
    "SampleWriter",
    "StateError",
    "Stats",
    "Storage",
    "StorageError",
    "WorkerError",
    "arrow_rows",
    "aspect_buckets",
    "check",
    "extend",
    "file_rows",
    "from_dataset",
    "from_table",
    "integrations",
    "list_files",
    "load_pipe",
    "load_recipe",
    "mds_rows",
    "mix",
    "numpy_rows",
    "parquet_rows",
    "precompute",
    "precomputed_rows",
    "preview",
    "read_manifest",
    "recipes",
    "register_recipe",
    "register_stage",
    "safetensors_rows",
    "synthesize",
    "tar_rows",
]

# Imported on first use, so that `latentpipes --help` does not wait for torch.
_MODULES = (
    "storage",
    "core.aspect_buckets",
    "core.rng",
    "core.stage",
    "location",
    "pipe",
    "config.registry",
    "synth",
    "loader",
    "config.load",
    "tools.check",
    "tools.preview",
    "tools.precompute",
)


if not TYPE_CHECKING:  # a type checker that saw this would accept any misspelt name

    def __getattr__(name):
        if name in ("extend", "integrations", "recipes"):
            return importlib.import_module(f".{name}", __name__)
        for source in _MODULES if name in __all__ else ():
            if hasattr(module := importlib.import_module(f".{source}", __name__), name):
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}. {suggest(name, __all__)}")


def __dir__() -> list[str]:
    return list(__all__)
