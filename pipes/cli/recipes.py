"""Runs `latentpipes recipes`, which lists the recipes or describes one."""

import inspect
import re
import textwrap
from argparse import Namespace
from dataclasses import fields
from typing import Any

from ..config import yaml_file
from ..config.load import is_yaml_path, load_pipe
from ..config.options import Options
from ..config.registry import Recipe, all_recipes, find_recipe
from ..errors import RecipeError
from ..loader import Loader
from ..messages import suggest
from .source import split_words
from .text import print_json, print_lines, print_table

_LOADER_HELP = {
    "num_workers": "processes that load batches",
    "seed": "the seed of the order and the noise",
    "on_error": "for a bad sample: raise, or replace it by another",
    "max_errors": "the most distinct samples that are replaced",
    "fixed_epoch": "give every pass this epoch's order and noise, for validation",
    "prefetch_factor": "batches that each worker loads in advance",
    "persistent_workers": "keep the workers between epochs",
    "timeout": "seconds to wait for a worker; 0 is forever",
    "multiprocessing_context": "fork, spawn or forkserver",
}


def main(args: Namespace) -> int:
    name, values = split_words(args.words)
    if name is None:
        if args.yaml or values:
            raise RecipeError("name a recipe: `latentpipes recipes NAME --yaml`.")
        listed = [_describe(name, spec.function) for name, spec in all_recipes().items()]
        if args.json:
            print_json(listed)
        else:
            print_table(["recipe", "data"], [(info["name"], info["summary"]) for info in listed])
            print_lines("", "`latentpipes recipes NAME` shows one's layout, batch and params.")
    elif is_yaml_path(name):
        pipe = load_pipe(name, **{"trust_remote_code": args.trust_remote_code} | values)
        if args.json:
            print_json({"name": name, "stages": [stage.describe() for stage in pipe.stages]})
        else:
            print_lines(*str(pipe).splitlines())
    else:
        info = _describe(name, find_recipe(name).function)
        known = [param["name"] for param in info["params"] + info["options"]]
        for key in values.keys() - known:
            raise RecipeError(f"the recipe {name} has no param {key!r}. {suggest(key, known)}")
        if args.json:
            print_json(info)
        elif args.yaml:
            _say_yaml(info, values)
        else:
            _show(info)
    return 0


def _describe(name: str, recipe: Recipe) -> dict[str, Any]:
    summary, *parts = re.split(r"^(Layout|Batch|Params):\n", inspect.getdoc(recipe) or "", flags=re.M)
    sections = {title: textwrap.dedent(text).strip() for title, text in zip(parts[::2], parts[1::2], strict=True)}
    texts = dict(re.findall(r"^(\w+): (.*(?:\n +.*)*)", sections.get("Params", ""), re.M))
    declared = inspect.signature(recipe).parameters
    params = [
        _param(key, param.default, " ".join(texts.get(key, "").split()))
        for key, param in declared.items()
        if param.kind not in (param.VAR_KEYWORD, param.VAR_POSITIONAL)
    ]
    options = [_param(item.name, item.default, item.metadata["help"]) for item in fields(Options)]
    loader_params = inspect.signature(Loader.__init__).parameters
    options += [_param(key, loader_params[key].default, text) for key, text in _LOADER_HELP.items()]
    return {
        "name": name,
        "summary": summary.strip().partition("\n")[0],
        "layout": sections.get("Layout", ""),
        "batch": sections.get("Batch", ""),
        "params": params,
        "options": [option for option in options if option["name"] not in declared],
    }


def _param(name: str, default: Any, text: str) -> dict[str, Any]:
    required = default is inspect.Parameter.empty
    return {"name": name, "required": required, "default": None if required else default, "help": text}


def _default(param: dict[str, Any], if_required: str) -> str:
    return if_required if param["required"] else yaml_file.dump(param["default"])


def _show(info: dict[str, Any]) -> None:
    print_lines(f"{info['name']}: {info['summary']}")
    for title in ("layout", "batch"):
        if info[title]:
            print_lines("", title.capitalize(), *textwrap.indent(info[title], "  ").splitlines())
    print_lines("")
    rows = [(param["name"], _default(param, "(required)"), param["help"]) for param in info["params"]]
    print_table(["param", "default", "meaning"], rows)
    print_lines("", f"`latentpipes recipes {info['name']} --yaml` adds the options that every recipe takes.")


def _say_yaml(info: dict[str, Any], values: dict[str, Any]) -> None:
    print_lines(f"# {info['summary']}", f"recipe: {yaml_file.dump(info['name'])}")
    for heading, params in (([], info["params"]), (["", "# Options of every recipe"], info["options"])):
        print_lines(*heading)
        for param in params:
            name = param["name"]
            value = yaml_file.dump(values[name]) if name in values else _default(param, "???")
            line = f"{name}: {value}"
            print_lines(f"{line:34}  # {param['help']}" if param["help"] else line)
