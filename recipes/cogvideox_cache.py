from .. import Location, Pipe, RecipeError, read_manifest
from ._common import Path, first_file


def cogvideox_cache(
    data_dir: Path, model: str | None = None, resolution: str | None = None, images: bool = False
) -> Pipe:
    """The latent cache of CogVideoX's fine-tuning scripts.

    Layout:
        videos.txt, prompts.txt                                      paired by line
        cache/video_latent/<model>/<FxHxW>/<video stem>.safetensors  encoded_video [C, F, H, W]
        cache/prompt_embeddings/<sha256 of the prompt>.safetensors   prompt_embedding [L, D]
        first_frames/<video stem>.png                                optional

    Batch:
        encoded_videos [B, C, F, H, W], prompt_embedding [B, L, D]; if asked, images [B, 3, H, W] in [-1, 1]

    Params:
        data_dir: the folder with videos.txt
        model: the cache's folder for it; needed if there are several
        resolution: such as 49x480x720; needed if there are several
        images: also give the first frames, at the resolution's height and width
    """
    root = Location(data_dir)
    cache = root / "cache/video_latent"
    if model is None or resolution is None:
        files = cache.find(f"{model or '*'}/{resolution or '*'}/*.safetensors", required=True)
        if len(folders := sorted({name.rpartition("/")[0] for name in files})) > 1:
            raise RecipeError(f"{cache} has {', '.join(folders)}. Say which with model and resolution.")
        model, resolution = folders[0].split("/")
    pipe = (
        read_manifest(first_file(root, "videos.txt"), names=["video"], key="video")
        .join(first_file(root, "prompts.txt"), names=["prompt"])
        .derive("stem", field="video", stem=True)
        .derive("hash", field="prompt", hash="sha256")
        .pair("stem", root=cache / model / resolution, suffix=".safetensors", to="latent")
        .pair("hash", root=root / "cache/prompt_embeddings", suffix=".safetensors", to="embedding")
    )
    if images:
        sizes = resolution.split("x")
        if len(sizes) != 3 or not all(size.isdecimal() for size in sizes):
            raise RecipeError(f"images needs a resolution such as 49x480x720, not {resolution!r}.")
        pipe = (
            pipe.pair("stem", root=root / "first_frames", suffix=".png", to="frame")
            .load_image("frame", to="images", size=(int(sizes[1]), int(sizes[2])))
            .normalize("images", mean=127.5, std=127.5)
        )
    return (
        pipe.load_safetensors("latent", keys={"encoded_videos": "encoded_video"})
        .load_safetensors("embedding", keys=["prompt_embedding"])
        .select("encoded_videos", "prompt_embedding", *["images"] * images)
    )
