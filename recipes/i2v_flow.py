import hashlib

from .. import LayoutPattern, Location, Pipe, RecipeError, SampleWriter, read_manifest, register_recipe
from ._common import Path, Patterns, first_file
from .cogvideox_cache import AS_OPENCV

# The metadata chooses among the files of these folders.
_FOLDERS = "video_latent", "flow_direct_?_latent", "prompt_embeddings*", "valid_mask"


def i2v_flow(
    data_dir: Path,
    max_num_frames: int = 49,
    height: int = 480,
    width: int = 720,
    prompt_dir: Path | None = None,
    trainer_keys: bool = False,
    encoding: str | None = None,
    ignore: Patterns = (),
) -> Pipe:
    """First frames with video, flow and prompt latents, as FloVD keeps them for CogVideoX.

    Compared with the fork rajit906/FloVD at 731b51b.

    Layout:
        metadata_revised.jsonl, else metadata.jsonl: hash_code (H), video_path, prompt
        prompt_embeddings_revised/H.safetensors, or prompt_embeddings/  prompt_embedding [L, D]
        video_latent/49x480x720/H.safetensors                           encoded_video [C, F, H, W]
        flow_direct_f_latent/H.safetensors                              encoded_flow_f [C, F, H, W]
        first_frames/H.png

    Batch:
        image [B, 3, height, width] float32 in [-1, 1], prompt_embedding, encoded_video, encoded_flow,
        video_metadata {num_frames, height, width: int64 [B], of the latent}

    Params:
        data_dir: the folder with the metadata
        max_num_frames: with height and width, names the folder of video latents
        height: of the image, which is stretched as the video was, with its alpha and colour profile ignored
        width: of the image
        prompt_dir: a folder in data_dir, or an absolute path; by default the one that exists
        trainer_keys: name two fields images and encoded_videos, as FloVD's trainers do
        encoding: of the metadata, if it is not UTF-8
        ignore: names or globs of the files and folders in data_dir to leave out
    """
    root = Location(data_dir, ignore)
    manifest = first_file(root, "metadata_revised.jsonl", "metadata.jsonl")
    if prompt_dir is None:
        found = [name for name in ("prompt_embeddings_revised", "prompt_embeddings") if (root / name).is_dir()]
        if len(found) > 1:
            raise RecipeError(f"{root} has both {' and '.join(found)}. Choose one with prompt_dir.")
        prompt_dir = found[0] if found else "prompt_embeddings"
    latents = root / f"video_latent/{max_num_frames}x{height}x{width}"
    image, video = ("images", "encoded_videos") if trainer_keys else ("image", "encoded_video")
    return (
        read_manifest(manifest, columns=["hash_code"], key="hash_code", encoding=encoding)
        .pair("hash_code", root=root / prompt_dir, suffix=".safetensors", to="prompt")
        .pair("hash_code", root=latents, suffix=".safetensors", to="video")
        .pair("hash_code", root=root / "flow_direct_f_latent", suffix=".safetensors", to="flow")
        .pair("hash_code", root=root / "first_frames", suffix=".png", to="frame")
        .account_for(root, ignore, unneeded=[*_FOLDERS, str(prompt_dir)], raw=False)
        .load_safetensors("prompt", keys=["prompt_embedding"])
        .load_safetensors("video", keys={video: "encoded_video"})
        .load_safetensors("flow", keys={"encoded_flow": "encoded_flow_f"})
        .check_finite([video, "encoded_flow"], automatic=True)
        .load_image("frame", to=image, size=(height, width), **AS_OPENCV)
        .normalize(image, mean=127.5, std=127.5)
        .shape_of(video, to="video_metadata", dims={"num_frames": -3, "height": -2, "width": -1})
        .select(image, "prompt_embedding", video, "encoded_flow", "video_metadata")
    )


def _write_sample_data(writer: SampleWriter) -> None:
    """Write the latents into the folder with the default name, whatever their size."""
    shape, text = writer.size((16, 3, 8, 12), (16, 13, 60, 90)), writer.size((10, 32), (226, 4096))
    records = []
    for number in range(writer.samples):
        path = f"videos/{number:05}.mp4"
        code = hashlib.md5(path.encode(), usedforsecurity=False).hexdigest()
        records.append({"video_path": path, "hash_code": code, "prompt": writer.caption(number)})
        writer.save(f"prompt_embeddings/{code}.safetensors", {"prompt_embedding": writer.noise(*text).bfloat16()})
        writer.save(f"video_latent/49x480x720/{code}.safetensors", {"encoded_video": writer.latent(*shape).bfloat16()})
        writer.save(f"flow_direct_f_latent/{code}.safetensors", {"encoded_flow_f": writer.latent(*shape).bfloat16()})
        writer.save(f"first_frames/{code}.png", writer.frames(1, *writer.size((72, 96), (480, 720)))[0])
    writer.save("metadata.jsonl", records)


_LAYOUTS = [
    LayoutPattern(r"video_latent/(?P<max_num_frames>\d+)x(?P<height>\d+)x(?P<width>\d+)/[^/]*\.safetensors"),
    LayoutPattern(r"(flow_direct_f_latent|prompt_embeddings(_revised)?|first_frames)/[^/]*", weak=True),
]
register_recipe(i2v_flow, layouts=_LAYOUTS, sample_data=_write_sample_data)
