import os
from collections.abc import Mapping, Sequence

from .. import LayoutPattern, Location, Pipe, RecipeError, SampleWriter, mds_rows, mix, register_recipe
from ._common import Dtypes, Path, Patterns


def mds_latents(
    data_dir: Path | Sequence[Path],
    proportion: float | Sequence[float] | Mapping[float, Sequence[float]] | None = None,
    repeat: float | Sequence[float | None] | None = None,
    choose: int | Sequence[int | None] | None = None,
    epoch_size: int | None = None,
    per_stream: bool = True,
    latents_key: str = "latents",
    latents_cond_key: str = "latents_cond",
    prompt_embeds_key: str = "prompt_embeds",
    pooled_prompt_embeds_key: str = "pooled_prompt_embeds",
    prompt_attention_mask_key: str = "prompt_attention_mask",
    caption_key: str | None = None,
    video_key: str | None = None,
    dtype: Dtypes = "bfloat16",
    ignore: Patterns = (),
) -> Pipe:
    """Video latents and prompt embeddings in MDS folders, as for HunyuanVideo keyframe control.

    Compared with dashtoon/hunyuan-video-keyframe-control-lora at 1670850.

    Layout:
        one or more folders of mosaicml-streaming, often one a shape, with the array columns latents,
        latents_cond [C, F, H, W], prompt_embeds [L, D], pooled_prompt_embeds [D], prompt_attention_mask [L]

    Batch:
        those columns under their stored names, the mask as bool

    Params:
        data_dir: one folder, or a list
        proportion: each folder's share of an epoch: a list, one number for all, or a schedule as for `mix`
        repeat: or its passes an epoch
        choose: or its samples an epoch
        epoch_size: the samples of an epoch, with proportion or no weights
        per_stream: each batch comes from one folder
        latents_key: the column's name
        latents_cond_key: the column's name
        prompt_embeds_key: the column's name
        pooled_prompt_embeds_key: the column's name
        prompt_attention_mask_key: the column's name
        caption_key: another column to read
        video_key: another column to read
        dtype: of latents and embeddings; null keeps the stored ones
        ignore: names or globs of the files and folders in each folder to leave out
    """
    folders = [data_dir] if isinstance(data_dir, str | os.PathLike) else data_dir
    keys = [latents_key, latents_cond_key, prompt_embeds_key, pooled_prompt_embeds_key, prompt_attention_mask_key]
    keys += [key for key in (caption_key, video_key) if key is not None]
    pipe = (
        mix(
            [mds_rows(_indexed(Location(folder))).account_for(folder, ignore, raw=False) for folder in folders],
            proportion=[proportion] * len(folders) if isinstance(proportion, int | float) else proportion,
            repeat=[repeat] * len(folders) if isinstance(repeat, int | float) else repeat,
            choose=[choose] * len(folders) if isinstance(choose, int) else choose,
            epoch_size=epoch_size,
        )
        .load_mds(columns=keys, icc=False, background=None)  # as StreamingDataset decodes an image
        .check_finite([latents_key, latents_cond_key], automatic=True)
        .cast({prompt_attention_mask_key: "bool"})
        .select(*keys)
        .cast(dtype)
    )
    return pipe.batch(by="stream") if per_stream else pipe


def _indexed(folder: Location) -> Location:
    if (folder / "index.json").is_file():
        return folder
    inner = ", ".join(name.removesuffix("/index.json") for name in folder.find("*/index.json"))
    advice = f"Give data_dir a list of the folders in it: {inner}" if inner else "Give the folder that MDSWriter wrote"
    raise RecipeError(f"there is no {folder / 'index.json'}. {advice}.")


def _write_sample_data(writer: SampleWriter) -> None:
    shape, (length, width) = writer.size((16, 3, 8, 12), (16, 9, 60, 104)), writer.size((16, 64), (256, 4096))
    arrays = ["latents", "latents_cond", "prompt_embeds", "pooled_prompt_embeds", "prompt_attention_mask"]

    def row(number: int) -> dict[str, object]:
        values = [writer.latent(*shape), writer.latent(*shape), writer.noise(length, width)]
        values += [writer.noise(writer.size(24, 768)), writer.mask(length).float()]
        return {"caption": writer.caption(number), **{name: x.numpy() for name, x in zip(arrays, values, strict=True)}}

    columns = dict.fromkeys(arrays, "ndarray") | {"caption": "str"}
    writer.save_mds(map(row, range(writer.samples)), columns=columns, size_limit=writer.size(1 << 18, 1 << 28))


_LAYOUTS = [LayoutPattern(r"[^/]*\.mds(\.\w+)?", keys=["latents", "latents_cond"])]
register_recipe(mds_latents, layouts=_LAYOUTS, sample_data=_write_sample_data, priority=-1, splits_are_folders=True)
