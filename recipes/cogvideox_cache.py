import codecs
import hashlib
from typing import Any

from .. import LayoutPattern, Location, Pipe, RecipeError, SampleWriter, read_manifest, register_recipe
from ._common import SOURCE_VIDEO, Path, Patterns, first_file

# The scripts read an image with cv2.imread and cv2.resize, and stretch the videos behind the latents in the same way.
AS_OPENCV: dict[str, Any] = {"mode": "stretch", "background": None, "icc": False, "tone_map": False}


def cogvideox_cache(
    data_dir: Path,
    model: str | None = None,
    resolution: str | None = None,
    images: bool = False,
    caption_column: Path | None = None,
    video_column: Path = "videos.txt",
    image_column: Path | None = None,
    encoding: str | None = None,
    ignore: Patterns = (),
    allow_shared: bool = False,
) -> Pipe:
    """The latent cache of CogVideoX's fine-tuning scripts.

    Compared with zai-org/CogVideo at 7a1af71.

    Layout:
        videos.txt, prompts.txt                                      paired by line
        cache/video_latent/<model>/<FxHxW>/<video stem>.safetensors  encoded_video [C, F, H, W]
        cache/prompt_embeddings/<sha256 of the prompt>.safetensors   prompt_embedding [L, D]
        first_frames/<video stem>.png                                optional

    Batch:
        encoded_videos [B, C, F, H, W], prompt_embedding [B, L, D]; if asked, images [B, 3, H, W] in [-1, 1]

    Params:
        data_dir: the folder with videos.txt
        model: the model's folder in the cache; needed if there are several
        resolution: such as 49x480x720; needed if there are several
        images: also give the first frames, stretched to the resolution's height and width as the videos were. Their
            alpha and colour profile are ignored, as in the scripts.
        caption_column: the list of prompts; by default prompts.txt, else prompt.txt
        video_column: the list of videos
        image_column: a list of images, such as images.txt, to use instead of the first frames
        encoding: of the lists, if they are not UTF-8
        ignore: names or globs of the files and folders in data_dir to leave out
        allow_shared: let videos with one stem share its latent, as in the scripts, even though their prompts differ
    """
    root = Location(data_dir, ignore)
    cache = root / "cache/video_latent"
    if model is None or resolution is None:
        files = cache.find(f"{model or '*'}/{resolution or '*'}/*.safetensors", required=True)
        if len(folders := sorted({name.rpartition("/")[0] for name in files})) > 1:
            raise RecipeError(f"{cache} has {', '.join(folders)}. Choose one with model and resolution.")
        model, resolution = folders[0].split("/")
    prompts = first_file(root, *[caption_column] if caption_column else ["prompts.txt", "prompt.txt"])
    pipe = read_manifest(first_file(root, video_column), names=["video"], key="video", encoding=encoding)
    pipe = pipe.join(prompts, names=["prompt"], by_line=True, encoding=encoding)
    hashes = ["hash"]
    if prompts.read_bytes().startswith(codecs.BOM_UTF8):  # the scripts hash it as part of the first prompt
        pipe, hashes = pipe.derive("marked", template="\ufeff{prompt}", hash="sha256"), ["hash", "marked"]
    if image_column is not None:
        pipe = pipe.join(first_file(root, image_column), names=["image"], by_line=True, encoding=encoding)
    owner = None if allow_shared else "video"
    pipe = (
        pipe.derive("stem", field="video", stem=True)
        .derive("__group__", field="video", pattern=SOURCE_VIDEO)
        .derive("hash", field="prompt", hash="sha256")
        .pair("stem", root=cache / model / resolution, suffix=".safetensors", to="latent", owner=owner)
        .pair(hashes, root=root / "cache/prompt_embeddings", suffix=".safetensors", to="embedding")
    )
    if images := images or image_column is not None:
        sizes = resolution.split("x")
        if len(sizes) != 3 or not all(size.isdecimal() for size in sizes):
            raise RecipeError(f"images needs a resolution such as 49x480x720, not {resolution!r}.")
        if image_column is None:
            pipe = pipe.pair("stem", root=root / "first_frames", suffix=".png", to="frame")
        else:
            pipe = pipe.pair("image", root=root, to="frame")
        pipe = pipe.load_image("frame", to="images", size=(int(sizes[1]), int(sizes[2])), **AS_OPENCV)
        pipe = pipe.normalize("images", mean=127.5, std=127.5)
    return (
        pipe.account_for(root, ignore, unneeded=["cache/video_latent", "cache/prompt_embeddings"], raw=False)
        .load_safetensors("latent", keys={"encoded_videos": "encoded_video"})
        .load_safetensors("embedding", keys=["prompt_embedding"])
        .check_finite("encoded_videos", automatic=True)
        .select("encoded_videos", "prompt_embedding", *["images"] * images)
    )


def _write_sample_data(writer: SampleWriter) -> None:
    frames, height, width = writer.size((9, 64, 96), (49, 480, 720))
    prompts = {f"clip.{number:05}": writer.caption(number) for number in range(writer.samples)}
    writer.save("videos.txt", [f"videos/{stem}.mp4" for stem in prompts])
    writer.save("prompts.txt", prompts.values())
    folder = f"cache/video_latent/cogvideox-i2v/{frames}x{height}x{width}"
    for stem, prompt in prompts.items():
        video = writer.latent(16, frames // 4 + 1, height // 8, width // 8).bfloat16()
        writer.save(f"{folder}/{stem}.safetensors", {"encoded_video": video})
        embedding = writer.noise(*writer.size((10, 32), (226, 4096))).bfloat16()
        name = hashlib.sha256(prompt.encode()).hexdigest()
        writer.save(f"cache/prompt_embeddings/{name}.safetensors", {"prompt_embedding": embedding})
        writer.save(f"first_frames/{stem}.png", writer.frames(1, height, width)[0])


_LAYOUTS = [
    LayoutPattern(r"cache/video_latent/(?P<model>[^/]+)/(?P<resolution>[^/]+)/[^/]*\.safetensors"),
    LayoutPattern(r"(cache/prompt_embeddings|first_frames)/[^/]*|videos\.txt", weak=True),
]
register_recipe(cogvideox_cache, layouts=_LAYOUTS, sample_data=_write_sample_data)
