import re

from .. import LayoutPattern, Location, Pipe, RecipeError, SampleWriter, register_recipe, safetensors_rows
from ._common import Dtypes, Path, Patterns, working_dtype
from ._missing_files import RequireNoGaps

_FEATURES = "encoder_*_features"
_NUMBERED = re.compile(r"(.*_shard)(\d+)(_of_(\d+).*)")


def latent_shards(
    data_dir: Path,
    use_encoder_features: bool = True,
    use_all_shards: bool = True,
    label_dropout: float = 0.0,
    num_classes: int | None = None,
    flip: bool = False,
    latent_norm: bool = False,
    stats_file: Path | None = None,
    latent_multiplier: float = 1.0,
    as_pair: bool = False,
    dtype: Dtypes = None,
    ignore: Patterns = (),
) -> Pipe:
    """Class-labelled image latents in safetensors shards, as ERW and LightningDiT write them.

    Compared with LINs-lab/ERW at adf125d and hustvl/LightningDiT at 2725fed.

    Layout:
        latents_shard00_of_08.safetensors, latents_rank00_shard000.safetensors, or any with `latents` in its name:
            latents [N, C, H, W], labels [N]; optional encoder_0_features, ... [N, T, D] and latents_flip
        dataset_index.json  optional: num_shards, total_samples
        latents_stats.pt    optional: mean, std [1, C, 1, 1]

    Batch:
        (latents [B, C, H, W], labels [B], [features [B, T, D], ...])

    Params:
        data_dir: the folder of shards
        use_encoder_features: read the features, if there are any
        use_all_shards: false keeps only shard00_*, else the first file
        label_dropout: the chance that a label becomes num_classes
        num_classes: needed for label_dropout
        flip: take latents_flip half the time; not with encoder features
        latent_norm: subtract the mean and divide by the std of each channel
        stats_file: where those are; by default latents_stats.pt
        latent_multiplier: scales the latents, after latent_norm
        as_pair: give (latents, labels), with no list of features
        dtype: of latents and embeddings; null keeps the stored ones
        ignore: names or globs of the files and folders to leave out, such as shards that were not downloaded
    """
    root = Location(data_dir, ignore)
    index = root / "dataset_index.json"
    stated = index.read_json() if use_all_shards and index.is_file() else None
    files = _shards(root, use_all_shards, stated is not None)
    features = [_FEATURES] if use_encoder_features and not as_pair else []
    keys = ["latents", "labels", *(["latents_flip"] if flip else []), *features]
    pipe = safetensors_rows(root, files=files, keys=keys, length_key="total_size")
    unneeded = ["*stats*.pt", str(stats_file), *["*latents*.safetensors"] * (not use_all_shards)]
    pipe = pipe.account_for(root, ignore, unneeded=unneeded, raw=False)
    if stated is not None:
        if not isinstance(stated, dict):
            raise RecipeError(f"{index}: it must be an object with num_shards and total_samples.")
        shards = stated.get("num_shards")
        pipe = pipe.expect(index, stated.get("total_samples"), slack=len(files) - 1, shards=shards)
    elif use_all_shards:
        counters = [r"_shard_?(\d+)\.", r"_rank(\d+)_shard0+\."]
        pipe = pipe.then(RequireNoGaps(counters, first=0 if "_rank" in files[0] else None))
    pipe = pipe.load_safetensors("shard", keys=keys)
    if flip:
        if features and (found := (root / files[0]).tensor_names(_FEATURES)):
            raise RecipeError(
                f"flip cannot be used with {', '.join(found)}, which belong to the unflipped image. "
                "Set use_encoder_features=false."
            )
        pipe = pipe.choose(["latents", "latents_flip"], to="latents")
    if latent_norm or latent_multiplier != 1:
        stats = Location(stats_file or root / "latents_stats.pt") if latent_norm else None
        if stats is not None and not stats.is_file():
            raise RecipeError(f"latent_norm needs {stats}. Give stats_file; `latentpipes check` can write one.")
        pipe = pipe.normalize(
            "latents", stats_file=stats, scale=latent_multiplier, dtype=working_dtype(dtype, "latents")
        )
    else:
        pipe = pipe.check_finite("latents", automatic=True)
    if label_dropout:
        if num_classes is None:
            raise RecipeError("label_dropout needs num_classes, which is the label that a dropped sample gets.")
        pipe = pipe.dropout("labels", label_dropout, value=num_classes)
    return pipe.cast(dtype).select(("latents", "labels") if as_pair else ("latents", "labels", features))


def _shards(root: Location, use_all: bool, indexed: bool) -> list[str]:
    """Return the names of the shards to read, and raise if they are ambiguous or incomplete."""
    every = root.find("*.safetensors", required=True)
    names = [name for name in every if "latents" in name and "latents_flip" not in name]
    if not names:
        raise RecipeError(f"{root}: no shard has `latents` in its name, among {', '.join(every[:8])}.")
    by_rank = [name for name in names if "_rank" in name]  # these have _shard in their names too
    names = [name for name in names if "_shard" in name and "_rank" not in name] or by_rank or names
    numbered = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    if len(runs := {int(match[4]): match for match in numbered}) > 1:
        sets = " and ".join(f"_of_{match[4]} (such as {match[0]})" for match in runs.values())
        raise RecipeError(f"{root}: it holds shards of different runs: {sets}. List the leftovers in ignore=[...].")
    if not use_all:
        return [name for name in names if "shard00_" in name] or names[:1]
    absent: set[str] = set()
    for start, width, end, count in {(m[1], len(m[2]), m[3], int(m[4])) for m in numbered}:
        first = int(f"{start}{count:0{width}}{end}" in names)  # some writers count from 1
        absent |= {f"{start}{number + first:0{width}}{end}" for number in range(count)} - set(names)
    missing = [name for name in sorted(absent) if not (root / name).is_ignored()]
    if missing and not indexed:
        raise RecipeError(
            f"{root}: the shards {', '.join(missing)} are missing. Add them, or list them in ignore=[...]."
        )
    return sorted([*names, *missing])  # with an index, the source raises an error that names the missing shard


def _write_sample_data(writer: SampleWriter) -> None:
    side, features, count = writer.size(16, 32), writer.size((16, 48), (256, 768)), len(writer.shards())
    for number, rows in enumerate(writer.shards()):
        latents = writer.latent(len(rows), 4, side, side)
        tensors = {"latents": latents, "latents_flip": latents.flip(-1), "labels": writer.integers(1000, len(rows))}
        tensors["encoder_0_features"] = writer.noise(len(rows), *features)
        metadata = {"total_size": str(len(rows)), "shard": str(number), "num_shards": str(count)}
        writer.save(f"latents_shard{number:02}_of_{count:02}.safetensors", tensors, metadata=metadata)
    index = {"num_shards": count, "total_samples": writer.samples, "encoder_types": ["dinov2-vit-b"]}
    writer.save("dataset_index.json", index)
    stats = {"mean": 0.1 * writer.noise(1, 4, 1, 1), "std": 1 + 0.1 * writer.noise(1, 4, 1, 1).abs()}
    writer.save("latents_stats.pt", stats)


_LAYOUTS = [LayoutPattern(r"[^/]*latents[^/]*\.safetensors", keys=["latents", "labels"])]
register_recipe(latent_shards, layouts=_LAYOUTS, sample_data=_write_sample_data, priority=-1)
