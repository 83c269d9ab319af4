"""From the words of a command to the pipes that they name."""

import shlex
from argparse import Namespace
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..config import remote, yaml_file
from ..config.dotted import with_dotted
from ..config.flows import read_flows
from ..config.load import build, is_yaml_path, within
from ..config.registry import all_recipes
from ..core.trust import UntrustedFile, distrusting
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
    untrusted: UntrustedFile | None = None

    def parts(self) -> tuple[Pipe, dict[str, Any]]:
        """The pipe, and the Loader's options."""
        if self.where is None:
            return build(self.config)
        with within(self.where), distrusting(self.untrusted):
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


def as_word(key: str, value: Any) -> str:
    """Return the override that `split` reads as `value`, in characters that a terminal shows as they are."""
    if isinstance(value, str) and value.isprintable():
        with suppress(RecipeError):
            if str(_typed(key, value)) == value:  # the argument's type turns a number into text again
                return f"{key}={value}"
    return f"{key}={yaml_file.one_line(value)}"


def all_named(args: Namespace) -> list[Named]:
    source, overrides = split(args.words)
    overrides |= {name: value for name in _FLAGS if (value := getattr(args, name, None)) is not None}
    consent = overrides.pop(remote.CONSENT, args.trust_remote_code)
    if source is None:
        advice = _to_inspect(str(overrides["data_dir"])) if "data_dir" in overrides else _LISTED
        raise RecipeError(f"name a recipe or a YAML file. {advice}")
    _refuse_data(source, with_dotted({}, overrides))
    if not is_yaml_path(source) and f"config={source}" not in args.words:
        if args.flows is not None:
            raise RecipeError("--flows needs a trainer's config. Give config=FILE.")
        return [Named(source, with_dotted({"recipe": source}, overrides))]
    content, shown = yaml_file.read(source), paths.redact(source)
    is_trusted = remote.is_trusted(source, consent)

    def untrusted(config: dict[str, Any]) -> UntrustedFile | None:
        return None if is_trusted else remote.untrusted_file(source, config, overrides)

    with within(shown):
        is_pipe = args.flows is None and content.keys() & {"recipe", "stages"}
        if not is_trusted:
            remote.check_interpolations(content, overrides)
        if is_pipe:
            dotted = {key: value for key, value in overrides.items() if "." in key}
            whole = {key: value for key, value in overrides.items() if key not in dotted}
            config = with_dotted(yaml_file.resolve(content, whole), whole | dotted)
            return [Named(shown, config, shown, yaml_file.variables(content), untrusted(config))]
        flows = read_flows(content, [name.strip() for name in (args.flows or "all").split(",")], overrides)
        return [Named(name, flow, f"{shown}, flow {name}", (), untrusted(flow)) for name, flow in flows.items()]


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
