import torch

from .. import LayoutPattern, Location, Pipe, RecipeError, SampleWriter, list_files, register_recipe
from ._common import Dtypes, Path, Patterns, working_dtype

_IMAGES = ["*.png", "*.jpg", "*.jpeg", "*.webp", "*.npy"]


def repa_moments(
    data_dir: Path, latent_scale: float = 1.0, dtype: Dtypes = None, trainer_batch: bool = False, ignore: Patterns = ()
) -> Pipe:
    """Stable Diffusion VAE moments, as REPA and EDM2 write them.

    Compared with sihyun-yu/REPA at 67f7145.

    Layout:
        vae-sd/00000/img-mean-std-00000000.npy  [8, H, W]: the mean, then the std (not a log-variance), unscaled
        vae-sd/dataset.json                     labels: [name, label] pairs, or null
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
    root = root / "vae-sd" if (root / "vae-sd").is_dir() else root
    labels = root / "dataset.json"
    stated = labels.read_json() if labels.is_file() else {}
    if not isinstance(stated, dict):
        raise RecipeError(f'{labels}: it must be an object, such as {{"labels": null}}.')
    labelled = stated.get("labels") is not None
    pipe = list_files(root, "*.npy", to="moments").account_for(root, ignore, raw=False)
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
