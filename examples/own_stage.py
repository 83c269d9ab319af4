"""Write a stage of your own, and chain it on a recipe. Its randomness resumes exactly, like the library's."""

import tempfile
from dataclasses import dataclass

import torch

import latentpipes as lp


@dataclass(frozen=True)
class AddNoise(lp.SampleStage):
    """Add the input, time and target of flow matching for the latents in `field`."""

    field: str
    shift: float = 1.0

    def __call__(self, sample: lp.Sample, rng: lp.Rng) -> lp.Sample:
        clean, drawn = sample[self.field], rng.uniform()
        time = self.shift * drawn / (1 + (self.shift - 1) * drawn)
        noise = rng.normal(clean.shape)
        return sample | {"noisy": torch.lerp(clean, noise, time), "time": torch.tensor(time), "target": noise - clean}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        data_dir = lp.synthesize("repa_moments", folder, samples=16)
        pipe = lp.recipes.repa_moments(data_dir, latent_scale=0.18215).then(AddNoise("latents", shift=3.0))
        loader = lp.Loader(pipe.shuffle().batch(4), seed=0)
        for step, batch in enumerate(loader):
            same = torch.equal(loader.batch_at(epoch=0, step=step)["noisy"], batch["noisy"])
            print(f"step {step}: noisy {list(batch['noisy'].shape)}, time {batch['time'][0]:.2f}, replays: {same}")


if __name__ == "__main__":
    main()
