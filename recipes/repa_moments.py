from collections.abc import Iterable
from dataclasses import dataclass

import torch

from .. import LayoutPattern, Location, Pipe, RecipeError, SampleWriter, list_files, register_recipe
from ._common import Dtypes, Path, Patterns, working_dtype
from ._missing_files import RequireFiles, RequireNoGaps

_IMAGES = ["*.png", "*.jpg", "*.jpeg", "*.webp", "*.npy"]


def repa_moments(
    data_dir: Path, latent_scale: float = 1.0, dtype: Dtypes = None, trainer_batch: bool = False, ignore: Patterns = ()
) -> Pipe:
    """Stable Diffusion VAE moments, as REPA and EDM2 write them.

    Compared with sihyun-yu/REPA at 67f7145.

    Layout:
        vae-sd/00000/img-mean-std-00000000.npy  [8, H, W]: the mean, then the std (not a log-variance), unscaled
        vae-sd/dataset.json                     labels: [name, label] pairs, or null; to do without it, `ignore` it
        images/                                 optional: paired with the moments in sorted order

    Batch:
        latents [B, 4, H, W], sampled; labels [B], unless they are null
        with trainer_batch: (images [B, 3, H, W] uint8, moments as stored, labels)

    Params:
        data_dir: the folder with vae-sd, or that folder itself
        latent_scale: multiplies the sampled latents; REPA trains with 0.18215
        dtype: of latents and embeddings; null keeps the stored ones
        trainer_batch: give what REPA's trainer unpacks, which samples and scales by itself
        ignore: names or globs of the files and folders in vae-sd to leave out
    """
    root = Location(data_dir)
    root = Location(root / "vae-sd" if (root / "vae-sd").is_dir() else root, ignore)
    labels = root / "dataset.json"
    if not labels.is_file() and not labels.is_ignored():
        root.find("*.npy", recursive=True, required=True)  # a wrong data_dir gets its own error
        raise RecipeError(
            f"there is no {labels}, which holds the labels. It is written last, so the moments may be incomplete too. "
            "Restore it, or pass ignore=['dataset.json'] to train without labels."
        )
    stated = labels.read_json() if labels.is_file() else {}
    if not isinstance(stated, dict):
        raise RecipeError(f'{labels}: it must be an object, such as {{"labels": null}}.')
    labelled = stated.get("labels") is not None
    pipe = list_files(root, "*.npy", to="moments").account_for(root, ignore, raw=False)
    pipe = pipe.then(_RequireLabelled(labels) if labelled else RequireNoGaps([r"-(\d{8})\.npy$"]))
    if trainer_batch:
        if latent_scale != 1 or not labelled:
            raise RecipeError(f"trainer_batch needs the labels in {labels}, and takes no latent_scale.")
        pipe = pipe.join(list_files(root.parent / "images", _IMAGES, to="image"))
    if labelled:
        pipe = pipe.join(labels, on="moments", other_on="name", records="labels", names=["name", "labels"])
    if trainer_batch:
        pipe = pipe.load_file(["image", "moments"]).check_finite("moments", automatic=True)
        return pipe.cast(dtype).select(("image", "moments", "labels"))
    rounded = working_dtype(dtype, "latents")
    pipe = pipe.load_numpy("moments").sample_latent(moments="moments", std=True, dtype=rounded)
    if latent_scale != 1:
        pipe = pipe.normalize("latents", scale=latent_scale, dtype=rounded)
    return pipe.select("latents", *["labels"] * labelled).cast(dtype)


@dataclass(frozen=True)
class _RequireLabelled(RequireFiles):
    """Expects each file that has a label."""

    labels: Location

    evidence = "dataset.json has its label"

    def expected(self, names: list[str]) -> Iterable[str]:
        records = self.labels.read_json()["labels"]
        records = records if isinstance(records, list) else ()  # `join` raises for what is malformed
        return (str(pair[0]).replace("\\", "/") for pair in records if pair and isinstance(pair, list))


def _write_sample_data(writer: SampleWriter) -> None:
    side = writer.size(16, 32)
    names = [f"{number // 1000:05}/img-mean-std-{number:08}.npy" for number in range(writer.samples)]
    for name in names:
        moments = torch.cat([writer.latent(4, side, side) * 5, writer.noise(4, side, side).abs() * 0.1])
        writer.save(f"vae-sd/{name}", moments.numpy())
    labels = list(zip(names, writer.integers(1000, writer.samples).tolist(), strict=True))
    writer.save("vae-sd/dataset.json", {"labels": labels})


_LAYOUTS = [
    LayoutPattern(r"(vae-sd/)?(\d+/)?img-mean-std-\d+\.npy"),
    LayoutPattern(r"vae-sd/.*\.npy"),
    LayoutPattern(r"images/\d{5}/img\d{8}\.\w+", subfolder="vae-sd", weak=True),
]
register_recipe(repa_moments, layouts=_LAYOUTS, sample_data=_write_sample_data)
