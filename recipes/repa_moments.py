from .. import Location, Pipe, RecipeError, list_files
from ._common import Dtypes, Path, working_dtype

_IMAGES = ["*.png", "*.jpg", "*.jpeg", "*.webp", "*.npy"]


def repa_moments(data_dir: Path, latent_scale: float = 1.0, dtype: Dtypes = None, trainer_batch: bool = False) -> Pipe:
    """Stable Diffusion VAE moments, as REPA and EDM2 write them.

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
    """
    root = Location(data_dir)
    root = root / "vae-sd" if (root / "vae-sd").is_dir() else root
    labels = root / "dataset.json"
    stated = labels.read_json() if labels.is_file() else {}
    if not isinstance(stated, dict):
        raise RecipeError(f'{labels}: it must be an object, such as {{"labels": null}}.')
    labelled = stated.get("labels") is not None
    pipe = list_files(root, "*.npy", to="moments")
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
