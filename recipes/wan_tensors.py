from .. import Location, Pipe, read_manifest
from ._common import SOURCE_VIDEO, Path, first_file


def wan_tensors(data_dir: Path, manifest: Path = "metadata.csv", encoding: str | None = None) -> Pipe:
    """The tensors that DiffSynth-Studio precomputes for Wan.

    Layout:
        metadata.csv                   file_name, text
        train/<file_name>.tensors.pth  latents [C, F, H, W], prompt_emb {context}, image_emb {} or {clip_feature, y}

    Batch:
        latents, prompt_emb {context}, image_emb {} or {clip_feature, y}, and any other key of the files, each stacked

    Params:
        data_dir: the folder with train/
        manifest: in data_dir, or absolute
        encoding: of the manifest, if it is not UTF-8
    """
    root = Location(data_dir)
    return (
        read_manifest(first_file(root, manifest), columns=["file_name"], key="file_name", encoding=encoding)
        .derive("__group__", field="file_name", pattern=SOURCE_VIDEO)
        .pair("file_name", root=root / "train", suffix=".tensors.pth", to="tensors")
        .select("tensors")
        .load_torch("tensors", keys=["latents", "prompt_emb", "*"])  # early files have no image_emb
        .check_finite(["latents", "image_emb*"], automatic=True)
        .drop("tensors")
    )
