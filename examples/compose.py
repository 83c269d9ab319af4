"""Compose a pipe in Python, stop in the middle of an epoch, and resume exactly."""

import tempfile
from pathlib import Path

import torch

import latentpipes as lp


def make_pipe(root: Path) -> lp.Pipe:
    return (
        lp.list_files(root / "videos", "*.latent.pt", to="latent")
        .pair("latent", root=root / "captions", suffix=".embed.pt", to="caption")
        .shuffle()
        .load_torch("latent", keys=["mean", "logvar"])
        .load_torch("caption", keys={"y_feat": "y_feat.0", "y_mask": "y_mask.0"})
        .sample_latent(to="z_0")
        .select("z_0", "y_feat", "y_mask")
        .batch(4)
        .collate(mode="cat")  # the files' tensors have a leading 1
        .pin()
        .to_device("auto", dtype="bfloat16", keep="z_0")  # the sampled latents stay in float32
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        lp.synthesize("mochi_latents", folder, samples=16)
        pipe = make_pipe(Path(folder))
        print(pipe)

        loader = lp.Loader(pipe, seed=0)
        batches = iter(loader)
        print({name: list(tensor.shape) for name, tensor in next(batches).items()})
        checkpoint = {"data": loader.state_dict()}  # save it with the model
        uninterrupted = list(batches)

        resumed = lp.Loader(pipe, seed=0)
        resumed.load_state_dict(checkpoint["data"])
        same = all(torch.equal(a["z_0"], b["z_0"]) for a, b in zip(resumed, uninterrupted, strict=True))
        print(f"The {len(uninterrupted)} resumed batches have the same samples and noise: {same}")


if __name__ == "__main__":
    main()
