import re
from collections.abc import Iterable
from dataclasses import dataclass

from .. import LayoutPattern, Location, Pipe, Sample, SampleWriter, list_files, register_recipe
from ._common import Path, Patterns
from ._missing_files import RequireFiles

_FRAMES = r"(?:_\d{5,}-\d{3,}(?:-\d+)?)?"
_SUFFIX = r"_\d{4,}x\d{4,}_([^_/]+)\.(?i:safetensors)$"
_DTYPE = r"_(?:b?float\d+(?:_e\dm\d[a-z]*)?|u?int\d+|bool)$"


def musubi_cache(
    data_dir: Path,
    architecture: str | None = None,
    trainer_keys: bool = False,
    ignore: Patterns = (),
    recursive: bool = False,
) -> Pipe:
    """The latent and text-encoder caches of Musubi Tuner, in buckets by the shapes of the latent and its controls.

    Compared with kohya-ss/musubi-tuner at 30c658c.

    Layout:
        <stem>[_<pos>-<frames>[-<section>]]_<WWWW>x<HHHH>_<arch>.safetensors  latents_<F>x<H>x<W>_<dtype>, ...
        <stem>_<arch>_te.safetensors                                          such as varlen_t5_<dtype>

    Batch:
        every key, without varlen_, shape and dtype; the varlen fields as lists. Kandinsky 5's text_embeds and
        attention_mask are padded on the right.

    Params:
        data_dir: the cache's folder
        architecture: such as wan or hv; by default all, in separate batches
        trainer_keys: add timesteps, as None, which Musubi's trainer reads; the pipe then ends with batches
        ignore: names or globs of the files and folders in data_dir to leave out
        recursive: also read the caches in subfolders, which Musubi does not
    """
    size = "[0-9][0-9][0-9][0-9]*"
    text_suffix = f"_{architecture}_te.safetensors" if architecture else "_te.safetensors"
    arch = "" if architecture else "_{arch}"
    cached = Location(data_dir).find("*.safetensors", recursive=recursive) if architecture else []
    others = {f"*_{x[1]}.safetensors" for name in cached if (x := re.search(_SUFFIX, name)) and x[1] != architecture}
    pipe = (
        list_files(
            data_dir, f"*_{size}x{size}_{architecture or '*'}.safetensors", to="latent_file", recursive=recursive
        )
        .filter({"latent_file": {"matches": _SUFFIX}})
        .derive("clip", field="latent_file", pattern=f"^(.+?){_FRAMES}{_SUFFIX}")
        .derive("__group__", field="clip")  # all chunks and resolutions of one video stay on one side of a split
        .derive("picture", field="latent_file", pattern=f"^(.+){_SUFFIX}")  # its stem may end like a clip's frames
        .derive("arch", field="latent_file", pattern=_SUFFIX)
        .derive("clip_text", template="{clip}" + arch)
        .derive("picture_text", template="{picture}" + arch)
        .pair(["clip_text", "picture_text"], root=data_dir, suffix=text_suffix, to="text_file")
        .account_for(data_dir, ignore, unneeded=["*_te.safetensors", *sorted(others)], raw=False)
        .then(_RequireImages(Location(data_dir), recursive))
        .probe("latent_file", "latents_[0-9]*")
        .probe("latent_file", "latents_control_*", to="controls", every=True)
        .batch(by=["arch", "shape"], apart="controls")
        .select("latent_file", "text_file")
        .load_safetensors("latent_file")
        .load_safetensors("text_file")
        .check_finite("latents*", automatic=True)
        .drop(["latent_file", "text_file"])
        .rename(rf"(_\d+(x\d+)+)?{_DTYPE}")
        .collate_as({"varlen_*": "list"})
        .rename("^varlen_")
        .collate_as({"text_embed[s]": "pad", "attention_mas[k]": "pad"}, automatic=True)  # only Kandinsky 5 has them
    )
    return pipe.collate().map(_with_timesteps, in_workers=True) if trainer_keys else pipe


@dataclass(frozen=True)
class _RequireImages(RequireFiles):
    """Expects a latent for each text in a cache of images. Musubi also caches the text of videos that it skips."""

    root: Location
    recursive: bool

    evidence = "its text is cached"

    def expected(self, names: list[str]) -> Iterable[str]:
        if any(re.search(_FRAMES.removesuffix("?") + _SUFFIX, name) for name in names):
            return ()
        architectures = {match[1] for name in names if (match := re.search(_SUFFIX, name))}
        files = self.root.find("*.safetensors", recursive=self.recursive)  # with those that `ignore` matches
        texts = set(files) - {
            re.sub(_SUFFIX, r"_\1_te.safetensors", name) for name in files if re.search(_SUFFIX, name)
        }
        orphans = filter(None, (re.fullmatch(r"(.+)_([^_/]+)_te\.safetensors", name) for name in texts))
        return (f"{x[1]}_<width>x<height>_{x[2]}.safetensors" for x in orphans if x[2] in architectures)


def _with_timesteps(batch: Sample) -> Sample:
    return {"timesteps": None} | batch


def _write_sample_data(writer: SampleWriter) -> None:
    """Write latents of two shapes. Each clip has two chunks, which share its text."""
    frames, short, long = writer.size((3, 8, 12), (21, 60, 104))
    for number in range(writer.samples):
        clip, part = divmod(number, 2)
        height, width = (long, short) if clip % 3 == 2 else (short, long)
        stem, length = f"my_clip_{clip:04}", 4 * frames - 3
        source = ("1280x0720", "1920x1080", "0720x1280")[clip % 3]
        latents = {f"latents_{frames}x{height}x{width}_bfloat16": writer.latent(16, frames, height, width).bfloat16()}
        writer.save(f"{stem}_{part * length:05}-{length:03}_{source}_wan.safetensors", latents)
        if not part:
            text = writer.noise(4 + int(writer.integers(writer.size(8, 200))), writer.size(32, 4096))
            writer.save(f"{stem}_wan_te.safetensors", {"varlen_t5_bfloat16": text.bfloat16()})


_LAYOUTS = [LayoutPattern(r"[^/]*_\d{4,}x\d{4,}_[^_/]+\.safetensors")]
register_recipe(musubi_cache, layouts=_LAYOUTS, sample_data=_write_sample_data)
