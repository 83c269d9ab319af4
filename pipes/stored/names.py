"""The frozen name and defaults of each built-in stage, from which noise keys and fingerprints are computed.

Python names and defaults are free to change, because stored data refers only to this table:

- After renaming a class, change its key here. After renaming an argument, map it to its stored name in `renamed`.
- After changing a default, change nothing. The new default differs from the frozen one, so it enters the fingerprint.
- List a new argument with the value that gives the results of release 0.2, or in `ignored` if it changes no result.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ..core.stage import RowsStage, Stage

REQUIRED: Any = dataclasses.MISSING


class FrozenStage(NamedTuple):
    name: str
    defaults: Mapping[str, Any]  # by each argument's stored name
    renamed: Mapping[str, str] = {}  # from an argument's Python name to its stored name
    ignored: Collection[str] = ()


def _stage(name: str, required: str = "", none: str = "", /, **defaults: Any) -> FrozenStage:
    """Describe a stage. `required` and `none` name the arguments that have no default, and the default None."""
    return FrozenStage(name, dict.fromkeys(required.split(), REQUIRED) | dict.fromkeys(none.split()) | defaults)


_FRAMING = {"mode": "stretch", "crop": "center", "flip": 0.0, "to_range": None, "report": None}

STAGES: Mapping[str, FrozenStage] = {  # by the name of the class
    "Cast": _stage("cast", "dtype"),
    "CheckFinite": _stage("check_finite", fields="*", automatic=False),
    "Choose": _stage("choose", "fields to", "weights report"),
    "Collation": _stage("Collation", modes={}, pads={}),
    "CollateAs": _stage(
        "collate_as",
        "mode",
        "pad_to pad_multiple pad_side pad_cat",
        pad_dim=0,
        pad_value=0,
        truncate=False,
        automatic=False,
    ),
    "DecodeAudio": _stage(
        "decode_audio", "field rate", "to start end duration mask report", channels=1, missing="error", short="error"
    ),
    "DecodeFrames": _stage(
        "decode_frames",
        "field",
        "to size background indices max_seconds fps stride start end duration",
        **_FRAMING,
        num_frames=8,
        method="uniform",
        backend="av",
        square_pixels=False,
        short="repeat",
        tone_map=False,
        icc=False,
    ),
    "Drop": _stage("drop", "fields"),
    "Dropout": _stage("dropout", "fields p", "file constant keys mask report", value=0, pad_side="right"),
    "FillMissing": _stage("fill_missing", "fields", "like shape dtype file keys report", value=0),
    "Flip": _stage("flip", "fields", "report", p=0.5, dim=-1),
    "FromKohyaCache": _stage("from_kohya_cache", "sized_keys stride flip alpha_mask"),
    "GetItem": _stage("get_item", "dataset to seeded"),
    "LoadColumns": _stage("load_columns", "", "columns view shape", field="shard", raw=()),
    "LoadFile": _stage("load_file", "fields", "keys slice format encoding raw", allow_pickle=False),
    "_LoadKeys": _stage("load_file", "field stage", "keys to slice"),
    "LoadImage": _stage(
        "load_image", "field", "to size background", **_FRAMING, icc=False, tone_map=False, channels="RGB"
    ),
    "LoadMds": _stage(
        "load_mds", "", "columns view shape verify background", field="shard", allow_pickle=False, icc=False
    ),
    "LoadNumpy": _stage("load_numpy", "field", "keys to slice"),
    "LoadResults": _stage("load_results", "number"),
    "LoadSafetensors": _stage("load_safetensors", "field", "keys to slice row"),
    "LoadTorch": _stage("load_torch", "field", "keys to slice", allow_pickle=False),
    "Map": _stage("map", "fn", "field name", seeded=False)._replace(ignored=["in_workers"]),
    "Narrow": _stage("narrow", "fields dim length", "report", start=0, step=1, short="error", pad_value=0),
    "Normalize": _stage("normalize", "fields", "mean std stats_file dim", scale=1.0, dtype="float32"),
    "PickCaption": _stage("pick_caption", "field lines", "default"),
    "Rename": _stage("rename", "pattern", replacement=""),
    "Resize": _stage("resize", "fields size", **_FRAMING),
    "SampleLatent": _stage(
        "sample_latent",
        "",
        "moments dim clamp",
        mean="mean",
        logvar="logvar",
        to="latents",
        std=False,
        mode=False,
        dtype="float32",
    ),
    "Select": _stage("select", "fields named"),
    "ShapeOf": _stage("shape_of", "field to dims"),
    "Stratified": _stage("stratified", "to"),
    "Tags": _stage("tags", "fields", "keep_separator", shuffle=False, keep=0, dropout=0.0, separator=","),
    "Variants": _stage("variants", "options", "to"),
}


def frozen_stage(value: Any) -> FrozenStage:
    """Return the entry for a dataclass instance. A user's class has none, so its Python names and defaults are used."""
    kind = type(value)
    if kind.__module__.partition(".")[0] == __name__.partition(".")[0] and kind.__name__ in STAGES:
        return STAGES[kind.__name__]
    return FrozenStage(value.stage_name() if isinstance(value, Stage) else kind.__name__, {})


def noise_key(stage: RowsStage) -> Sequence[str]:
    """Return the stage's `noise_key()`, with its frozen name in place of its Python name."""
    key, name = list(stage.noise_key()), stage.stage_name()
    if key and key[0].startswith(name):  # `map` appends its function's name
        key[0] = frozen_stage(stage).name + key[0].removeprefix(name)
    return key
