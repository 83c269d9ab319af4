"""`latentpipes recipes`"""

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
from .source import split
from .text import say, say_json, table

_RUNNING = {
    "num_workers": "processes that load batches",
    "seed": "of the order and the noise",
    "on_error": "for a bad sample: raise, or replace it by another",
    "max_errors": "the most distinct samples that are replaced",
    "fixed_epoch": "give every pass this epoch's order and noise, for validation",
    "prefetch_factor": "batches that each worker has under way",
    "persistent_workers": "keep the workers between epochs",
    "timeout": "seconds to wait for a worker; 0 is forever",
    "multiprocessing_context": "fork, spawn or forkserver",
}


def main(args: Namespace) -> int:
    name, values = split(args.words)
    if name is None:
        if args.yaml or values:
            raise RecipeError("name a recipe: `latentpipes recipes NAME --yaml`.")
        listed = [_facts(name, spec.function) for name, spec in all_recipes().items()]
        if args.json:
            say_json(listed)
        else:
            table(["recipe", "data"], [(facts["name"], facts["summary"]) for facts in listed])
            say("", "`latentpipes recipes NAME` shows one's layout, batch and params.")
    elif is_yaml_path(name):
        pipe = load_pipe(name, **{"trust_remote_code": args.trust_remote_code} | values)
        if args.json:
            say_json({"name": name, "stages": [stage.describe() for stage in pipe.stages]})
        else:
            say(*str(pipe).splitlines())
    else:
        facts = _facts(name, find_recipe(name).function)
        known = [param["name"] for param in facts["params"] + facts["options"]]
        for key in values.keys() - known:
            raise RecipeError(f"the recipe {name} has no param {key!r}. {suggest(key, known)}")
        if args.json:
            say_json(facts)
        elif args.yaml:
            _say_yaml(facts, values)
        else:
            _show(facts)
    return 0


def _facts(name: str, recipe: Recipe) -> dict[str, Any]:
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
    options += [
        _param(key, inspect.signature(Loader.__init__).parameters[key].default, x) for key, x in _RUNNING.items()
    ]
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


def _show(facts: dict[str, Any]) -> None:
    say(f"{facts['name']}: {facts['summary']}")
    for title in ("layout", "batch"):
        if facts[title]:
            say("", title.capitalize(), *textwrap.indent(facts[title], "  ").splitlines())
    say("")
    rows = [
        (x["name"], "(required)" if x["required"] else yaml_file.dump(x["default"]), x["help"]) for x in facts["params"]
    ]
    table(["param", "default", "meaning"], rows)
    say("", f"`latentpipes recipes {facts['name']} --yaml` adds the options that every recipe takes.")


def _say_yaml(facts: dict[str, Any], values: dict[str, Any]) -> None:
    say(f"# {facts['summary']}", f"recipe: {yaml_file.dump(facts['name'])}")
    for heading, params in (([], facts["params"]), (["", "# Options of every recipe"], facts["options"])):
        say(*heading)
        for param in params:
            name = param["name"]
            value = (
                "???"
                if param["required"] and name not in values
                else yaml_file.dump(values.get(name, param["default"]))
            )
            say(f"{f'{name}: {value}':34}  # {param['help']}".removesuffix("# ").rstrip())
