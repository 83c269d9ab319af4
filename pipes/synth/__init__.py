"""Writes a synthetic dataset in a recipe's layout."""

from pathlib import Path

from ..config.registry import all_recipes, find_recipe
from ..errors import RecipeError
from ..messages import suggest
from ..storage import paths
from .writer import SampleWriter

__all__ = ["SampleWriter", "synthesize"]


def synthesize(recipe: str, folder: paths.PathLike, samples: int = 16, seed: int = 0, full_size: bool = False) -> Path:
    """Write a dataset into `folder`, which must be new or empty, and return the recipe's `data_dir`.

    `recipe` is a name or `module:function`. Tensors are small unless `full_size` asks for the shapes of real data.
    """
    spec = find_recipe(recipe) if ":" in recipe else all_recipes().get(recipe)
    if spec is None or spec.sample_data is None:
        known = [name for name, other in all_recipes().items() if other.sample_data]
        raise RecipeError(f"there is no sample data for {recipe!r}. {suggest(recipe, known)}")
    if samples < 1:
        raise RecipeError(f"a dataset needs at least one sample, not {samples}.")
    root = Path(folder).expanduser()
    if paths.is_url(str(folder)) or (root.exists() and (not root.is_dir() or any(root.iterdir()))):
        raise RecipeError(f"{paths.redact(str(folder))} is not an empty local folder. Give a new one.")
    return spec.sample_data(SampleWriter(root, samples, seed, full_size)) or root
