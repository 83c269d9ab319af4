from .. import LayoutPattern, Location, Pipe, SampleWriter, list_files, register_recipe
from ._common import SOURCE_VIDEO, Path, Patterns

_SIZES = ["num_frames", "height", "width"]
_TEXT = ["prompt_embeds", "prompt_attention_mask"]


def ltx_precomputed(
    data_dir: Path, references: Path | None = None, trainer_keys: bool = False, ignore: Patterns = ()
) -> Pipe:
    """The latents and prompt embeddings of LTX-Video-Trainer, in buckets by their frames, height and width.

    Layout:
        .precomputed/latents/<path>.pt     latents [tokens, 128], num_frames, height, width, fps
        .precomputed/conditions/<path>.pt  prompt_embeds [L, D], prompt_attention_mask [L]
        or, in older caches, latents/latent_<n>.pt and conditions/condition_<n>.pt

    Batch:
        those keys; fps is 24 where a file has none, as in the trainer; if asked, ref_latents [B, tokens, 128]

    Params:
        data_dir: the folder .precomputed, or the one that holds it
        references: the folder beside latents/ that has the reference videos of an IC-LoRA, such as reference_latents
        trainer_keys: nest them in the dicts latents, conditions and ref_latents, as the trainer reads them
        ignore: names or globs of the files and folders in data_dir to leave out
    """
    root = Location(data_dir)
    root = root / ".precomputed" if (root / ".precomputed").is_dir() else root
    pipe = (
        list_files(root / "latents", "*.pt", to="latent_file")
        .derive("__group__", field="latent_file", pattern=SOURCE_VIDEO)
        .derive("number", field="latent_file", pattern=r"(?:^|/)latent_([^/]*)$|$")
        .derive("old_name", template="condition_{number}")
        .pair(["latent_file", "old_name"], root=root / "conditions", to="text_file")
    )
    extra = [] if references is None else ["ref_latents"]
    if references is not None:
        pipe = pipe.pair("latent_file", root=root / references, to="ref_file")
        pipe = pipe.probe("ref_file", "latents", to="ref_shape").load_torch("ref_file", {"ref_latents": "latents"})
    pipe = (
        pipe.account_for(root, ignore, unneeded=["conditions", "reference_latents", str(references)], raw=False)
        .probe("latent_file", columns=_SIZES)  # portrait and landscape have equally many tokens
        .batch(by=_SIZES + ["ref_shape"] * len(extra))
        .load_torch("latent_file", ["latents", "fps*"])
        .load_torch("text_file", _TEXT)
        .check_finite(["latents", *extra], automatic=True)
        .fill_missing("fps", 24.0)
    )
    video = ["latents", *_SIZES, "fps"]
    if not trainer_keys:
        return pipe.select(*video, *_TEXT, *extra)
    return pipe.select(
        latents={key: key for key in video},
        conditions={key: key for key in _TEXT},
        **{name: {"latents": name} for name in extra},
    )


def _write_sample_data(writer: SampleWriter) -> None:
    """Write landscape and portrait clips, which have equally many tokens."""
    (frames, short, long), text = writer.size((3, 8, 12), (7, 16, 24)), writer.size((16, 32), (256, 4096))
    for number in range(writer.samples):
        name, (height, width) = f"videos/clip_{number:05}.pt", (long, short) if number % 8 > 5 else (short, long)
        tokens = writer.latent(128, frames, height, width).bfloat16().flatten(1).T.contiguous()
        video = {"latents": tokens, "num_frames": frames, "height": height, "width": width, "fps": 24000 / 1001}
        writer.save(f".precomputed/latents/{name}", video)
        prompt = {"prompt_embeds": writer.noise(*text).bfloat16(), "prompt_attention_mask": writer.mask(text[0])}
        writer.save(f".precomputed/conditions/{name}", prompt)


_LAYOUTS = [
    LayoutPattern(r"\.precomputed/(latents|conditions)/.*\.pt"),
    LayoutPattern(r"latents/.*\.pt", keys=["latents", *_SIZES]),
]
register_recipe(ltx_precomputed, layouts=_LAYOUTS, sample_data=_write_sample_data)
