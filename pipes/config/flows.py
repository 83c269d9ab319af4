"""A trainer's own config, whose `flows:` section names recipes and fills their params from the rest of it."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import RecipeError, warn
from ..messages import suggest
from . import yaml_file
from .options import LOADER_OPTIONS, PIPE_OPTIONS

Config = dict[str, Any]

_VIDEO = "dataset.params.video_speech_dataset"
# The built-in flow: each param of video_caption, and where OMaDA's config keeps it.
_V2T = {
    "data_dir": [f"{_VIDEO}.llavavid_path"],
    "batch_size": ["training.batch_size_v2t"],
    "resolution": ["dataset.preprocessing.resolution"],
    "num_workers": ["dataset.params.num_workers"],
    "pin_memory": ["dataset.params.pin_memory"],
    "persistent_workers": ["dataset.params.persistent_workers"],
    "num_frames": [f"{_VIDEO}.num_frames"],
    "max_seconds": [f"{_VIDEO}.llavavid_max_video_seconds"],
    "limit": [f"{_VIDEO}.llavavid_max_samples"],
    "skip_configs": [f"{_VIDEO}.llavavid_skip_configs"],
    "sample_method": [f"{_VIDEO}.sample_method", f"{_VIDEO}.v2t_sample_method"],
}


def read_flows(content: Mapping[str, Any], names: Sequence[str], overrides: Mapping[str, Any]) -> dict[str, Config]:
    """What `load_recipe` takes, for each of `names` or for "all". Keys that no such flow uses stay unresolved.

    An override that starts with a key of the file, dotted or not, changes the file. Any other is for each flow.
    """
    ours = {key: value for key, value in overrides.items() if key.partition(".")[0] in content}
    theirs = {key: value for key, value in overrides.items() if key not in ours or key in PIPE_OPTIONS + LOADER_OPTIONS}
    content = with_dotted(content, {key: yaml_file._quoted(value) for key, value in ours.items()})
    declared = content.get("flows") or {}
    if not isinstance(declared, Mapping):
        raise RecipeError("`flows:` must map each flow's name to its `recipe:` or `stages:` and options.")
    known = [*map(str, declared), *["v2t"] * ("v2t" not in declared and _value(content, _VIDEO, False) is not None)]
    if "all" in names and not known:
        raise RecipeError(f"it has none of `recipe:`, `stages:`, `flows:` and {_VIDEO}. Add one.")
    flows = {}
    for name in known if "all" in names else names:
        if name in declared:
            flow = _value(content, f"flows.{name}")
            if not isinstance(flow, dict):
                raise RecipeError(f"flows.{name} must be a mapping with `recipe:` or `stages:`.")
        elif name == "v2t":
            flow = _v2t(content)
        else:
            raise RecipeError(f"there is no flow {name!r}. {suggest(name, dict.fromkeys([*known, 'v2t']))}")
        flows[name] = with_dotted(flow, theirs)
        if name not in declared and "data_dir" not in flows[name]:
            raise RecipeError(f"the flow v2t needs {_V2T['data_dir'][0]}. Set it to the dataset's folder.")
    return flows


def with_dotted(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> Config:
    """A copy of `config`, where the override "a.b" sets the key b inside a."""
    result = copy.deepcopy(dict(config))
    for key, value in overrides.items():
        *outer, last = key.split(".")
        inner = result
        for part in outer:
            if not isinstance(inner.get(part), dict):
                inner[part] = {}
            inner = inner[part]
        inner[last] = value
    return result


def _value(content: Mapping[str, Any], dotted: str, resolved: bool = True) -> Any:
    """None if the key is not there."""
    value: Any = content
    parts = dotted.split(".")
    for depth, part in enumerate(parts):
        if isinstance(value, str):  # a whole section may be an interpolation
            value = _value(content, ".".join(parts[:depth]))
        value = value.get(part) if isinstance(value, Mapping) else None
    if value is None or not resolved:
        return value
    return yaml_file.resolve({**content, "_wanted": f"${{{dotted}}}"}, {}, only="_wanted")


def _v2t(content: Mapping[str, Any]) -> Config:
    flow: Config = {"recipe": "video_caption"}
    for param, keys in _V2T.items():
        if (value := next((x for key in keys if (x := _value(content, key)) is not None), None)) is not None:
            flow[param] = value
    if isinstance(flow.get("skip_configs"), str):
        flow["skip_configs"] = [name.strip() for name in flow["skip_configs"].split(",")]
    honoured, section = {key for keys in _V2T.values() for key in keys}, _value(content, _VIDEO, False)
    given = section if isinstance(section, Mapping) else {}
    if others := [key for key in map(str, given) if key.startswith("llavavid_") and f"{_VIDEO}.{key}" not in honoured]:
        warn(f"The flow v2t does not honour {', '.join(others)}.")
    return flow
