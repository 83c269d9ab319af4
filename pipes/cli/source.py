"""From the words of a command to the pipes that they name."""

import shlex
from argparse import Namespace
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ..config import yaml_file
from ..config.dotted import with_dotted
from ..config.flows import read_flows
from ..config.load import build, is_yaml_path, within
from ..config.registry import all_recipes
from ..errors import RecipeError
from ..pipe import Pipe
from ..storage import Storage, paths

_FLAGS = "num_workers", "persistent_workers", "seed"
_DATA = ".pt", ".pth", ".safetensors", ".npy", ".npz", ".tar", ".parquet", ".arrow", ".mds", ".csv", ".tsv", ".jsonl"
_LISTED = "`latentpipes recipes` lists the recipes."


@dataclass(frozen=True)
class Named:
    name: str
    config: dict[str, Any]
    where: str | None = None  # in a file
    variables: Collection[str] = ()  # keys that only serve `${...}`

    def parts(self) -> tuple[Pipe, dict[str, Any]]:
        """The pipe, and the Loader's options."""
        if self.where is None:
            return build(self.config)
        with within(self.where):
            return build(self.config, variables=self.variables)


def split(words: Sequence[str]) -> tuple[str | None, dict[str, Any]]:
    """The recipe or file, and the overrides, typed as YAML types them."""
    sources, overrides = [], {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals or not key.replace(".", "_").replace("-", "_").isidentifier():
            sources.append(word)
        elif key == "config":
            sources.append(text)
        else:
            overrides[key] = _typed(key, text)
    if len(sources) > 1:
        raise RecipeError(f"give one recipe or YAML file. Write {sources[1]!r} as key=value, such as data_dir=DIR.")
    return next(iter(sources), None), overrides


def _typed(key: str, text: str) -> Any:
    """Only brackets and quotes make structure, so a path with `#` or `: ` in it stays as it is."""
    if text[:1] + text[-1:] in ("[]", "{}", '""', "''"):
        return yaml_file.parse(text, key)
    return yaml_file.parse(text, key) if text.replace(".", "").removeprefix("-").isalnum() or not text else text


def all_named(args: Namespace) -> list[Named]:
    source, overrides = split(args.words)
    overrides |= {name: value for name in _FLAGS if (value := getattr(args, name, None)) is not None}
    if source is None:
        advice = _to_inspect(str(overrides["data_dir"])) if "data_dir" in overrides else _LISTED
        raise RecipeError(f"name a recipe or a YAML file. {advice}")
    _refuse_data(source, with_dotted({}, overrides))
    if not is_yaml_path(source) and f"config={source}" not in args.words:
        if args.flows is not None:
            raise RecipeError("--flows needs a trainer's config. Give config=FILE.")
        return [Named(source, with_dotted({"recipe": source}, overrides))]
    content, shown = yaml_file.read(source), paths.redact(source)
    with within(shown):
        if args.flows is None and content.keys() & {"recipe", "stages"}:
            dotted = {key: overrides.pop(key) for key in list(overrides) if "." in key}
            config = with_dotted(yaml_file.resolve(content, overrides), dotted)
            return [Named(shown, config, shown, yaml_file.variables(content))]
        flows = read_flows(content, [name.strip() for name in (args.flows or "all").split(",")], overrides)
    return [Named(name, config, f"{shown}, flow {name}") for name, config in flows.items()]


def _refuse_data(source: str, overrides: dict[str, Any]) -> None:
    """For a folder or a data file in place of a recipe. A folder may well have its recipe's name."""
    if source in all_recipes() or source.lower().partition("?")[0].endswith((".yaml", ".yml", ".json")):
        return
    path = paths.normalize(source)
    storage = Storage.current(overrides.get("storage_options"))
    if storage.is_file(path) if path.lower().endswith(_DATA) else storage.is_folder(path):
        raise RecipeError(f"{paths.redact(source)} is data, not a recipe or a YAML file. {_to_inspect(source)}")


def _to_inspect(path: str) -> str:
    return f"`latentpipes inspect {shlex.quote(paths.redact(path))}` says how to load it."


def one_named(args: Namespace) -> Named:
    first, *others = all_named(args)
    if others:
        names = ", ".join(named.name for named in (first, *others))
        raise RecipeError(f"{args.command} takes one flow at a time. Give --flows with one of {names}.")
    return first
