"""Load both forms of YAML: a recipe by name, and a chain of stages that gives the same batches."""

import os
import tempfile
from pathlib import Path

import torch

import latentpipes as lp


def main() -> None:
    here = Path(__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        lp.synthesize("mochi_latents", folder, samples=16)
        os.environ["DATA"] = folder  # both files say ${oc.env:DATA}

        by_name = lp.load_recipe(here / "recipe.yaml", batch_size=8)  # keywords win over the file
        by_stages = lp.load_recipe(here / "stages.yaml", batch_size=8)
        for batch, other in zip(by_name, by_stages, strict=True):
            same = all(torch.equal(batch[name], other[name]) for name in batch)
            print({name: list(tensor.shape) for name, tensor in batch.items()}, f"the same from both: {same}")


if __name__ == "__main__":
    main()
