"""Reads a trainer's config, whose `flows:` section names recipes and takes their params from other keys."""

import importlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ..errors import RecipeError
from ..messages import suggest
from . import yaml_file
from .dotted import value_at, with_dotted
from .options import LOADER_OPTIONS, PIPE_OPTIONS


def read_flows(content: Mapping[str, Any], names: Sequence[str], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config for `load_recipe` for each of `names`, or for "all". Unused keys stay unresolved.

    An override that starts with a key of the file, dotted or not, changes the file. Any other applies to each flow.
    """
    for_file = {key: value for key, value in overrides.items() if key.partition(".")[0] in content}
    for_flows = {key: x for key, x in overrides.items() if key not in for_file or key in PIPE_OPTIONS + LOADER_OPTIONS}
    content = with_dotted(content, yaml_file.quoted(for_file))
    declared = content.get("flows") or {}
    if not isinstance(declared, Mapping):
        raise RecipeError("`flows:` must map each flow's name to its `recipe:` or `stages:` and options.")
    v2t = importlib.import_module("..recipes._v2t", __package__)  # by name, because recipes are above this layer
    v2t_section = value_at(content, v2t.SECTION, resolved=False)
    known = [str(name) for name in declared]
    if "v2t" not in declared and v2t_section is not None:
        known.append("v2t")
    if "all" in names and not known:
        raise RecipeError(f"it has none of `recipe:`, `stages:`, `flows:` and {v2t.SECTION}. Add one.")
    flows = {}
    for name in known if "all" in names else names:
        if name in declared:
            flow = value_at(content, f"flows.{name}")
            if not isinstance(flow, dict):
                raise RecipeError(f"flows.{name} must be a mapping with `recipe:` or `stages:`.")
        elif name == "v2t":
            flow = v2t.read_flow(partial(value_at, content), v2t_section)
        else:
            raise RecipeError(f"there is no flow {name!r}. {suggest(name, dict.fromkeys([*known, 'v2t']))}")
        flows[name] = with_dotted(flow, for_flows)
        if name not in declared and "data_dir" not in flows[name]:
            raise RecipeError(f"the flow v2t needs {v2t.KEYS['data_dir'][0]}. Set it to the dataset's folder.")
    return flows
