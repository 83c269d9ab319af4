from .. import LayoutPattern, Location, Pipe, SampleWriter, read_manifest, register_recipe
from ._common import HELD_OUT, SOURCE_VIDEO, Path, Patterns, first_file


def wan_tensors(
    data_dir: Path, manifest: Path = "metadata.csv", encoding: str | None = None, ignore: Patterns = ()
) -> Pipe:
    """The tensors that DiffSynth-Studio precomputes for Wan.

    Compared with modelscope/DiffSynth-Studio at 436a91e, the last commit with this layout. For later ones, use
    `diffsynth_cache`.

    Layout:
        metadata.csv                   file_name, text
        train/<file_name>.tensors.pth  latents [C, F, H, W], prompt_emb {context}, image_emb {} or {clip_feature, y}

    Batch:
        latents, prompt_emb {context}, image_emb {} or {clip_feature, y}, and any other key of the files, each stacked

    Params:
        data_dir: the folder with train/
        manifest: in data_dir, or absolute
        encoding: of the manifest, if it is not UTF-8
        ignore: names or globs of the files and folders in data_dir to leave out
    """
    root = Location(data_dir)
    return (
        read_manifest(first_file(root, manifest), columns=["file_name"], key="file_name", encoding=encoding)
        .derive("__group__", field="file_name", pattern=SOURCE_VIDEO)
        .pair("file_name", root=root / "train", suffix=".tensors.pth", to="tensors")
        .account_for(root, ignore, unneeded=["train/*.tensors.pth", *HELD_OUT], raw=False)
        .select("tensors")
        .load_torch("tensors", keys=["latents", "prompt_emb", "*"])  # early files have no image_emb
        .check_finite(["latents", "image_emb*"], automatic=True)
        .drop("tensors")
    )


def _write_sample_data(writer: SampleWriter) -> None:
    shape = writer.size((3, 8, 12), (21, 60, 104))
    rows = [(f"video_{number:05}.mp4", writer.caption(number)) for number in range(writer.samples)]
    writer.save("metadata.csv", [("file_name", "text"), *rows])
    for name, _ in rows:
        latents = writer.latent(16, *shape).bfloat16()
        text = {"context": writer.noise(1, *writer.size((12, 32), (512, 4096))).bfloat16()}
        clip_feature = writer.noise(1, *writer.size((5, 16), (257, 1280))).bfloat16()
        image = {"clip_feature": clip_feature, "y": writer.latent(1, 20, *shape).bfloat16()}
        writer.save(f"train/{name}.tensors.pth", {"latents": latents, "prompt_emb": text, "image_emb": image})


register_recipe(wan_tensors, layouts=[LayoutPattern(r"train/.*\.tensors\.pth")], sample_data=_write_sample_data)
