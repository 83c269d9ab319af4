"""Turns a command's positional arguments into the pipes that they name."""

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
class PipeSpec:
    """The configuration of one pipe: a recipe, a YAML file, or one flow of a trainer's config."""

    name: str
    config: dict[str, Any]
    where: str | None = None  # the file and flow, for error messages
    variables: Collection[str] = ()  # keys that are used only in `${...}`
    untrusted: UntrustedFile | None = None

    def parts(self) -> tuple[Pipe, dict[str, Any]]:
        """Build the pipe, and return it with the Loader's options."""
        if self.where is None:
            return build(self.config)
        with within(self.where), distrusting(self.untrusted):
            return build(self.config, variables=self.variables)


def split_words(words: Sequence[str]) -> tuple[str | None, dict[str, Any]]:
    """Return the recipe or file, and the overrides, whose values are parsed as YAML."""
    sources, overrides = [], {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals or not key.replace(".", "_").replace("-", "_").isidentifier():
            sources.append(word)
        elif key == "config":
            sources.append(text)
        else:
            overrides[key] = _parse_value(key, text)
    if len(sources) > 1:
        raise RecipeError(f"give one recipe or YAML file. Write {sources[1]!r} as key=value, such as data_dir=DIR.")
    return next(iter(sources), None), overrides


def _parse_value(key: str, text: str) -> Any:
    """Parse an override. Only brackets and quotes make structure, so a path with `#` or `: ` stays unchanged."""
    is_structured = text[:1] + text[-1:] in ("[]", "{}", '""', "''")
    is_scalar = not text or text.replace(".", "").removeprefix("-").isalnum()
    return yaml_file.parse(text, key) if is_structured or is_scalar else text


def as_word(key: str, value: Any) -> str:
    """Return the `key=value` argument that parses back to `value`, using only printable characters."""
    if isinstance(value, str) and value.isprintable():
        with suppress(RecipeError):
            if str(_parse_value(key, value)) == value:  # the argument's type turns a number into text again
                return f"{key}={value}"
    return f"{key}={yaml_file.one_line(value)}"


def all_specs(args: Namespace) -> list[PipeSpec]:
    source, overrides = split_words(args.words)
    overrides |= {name: value for name in _FLAGS if (value := getattr(args, name, None)) is not None}
    consent = overrides.pop(remote.CONSENT, args.trust_remote_code)
    if source is None:
        advice = _to_inspect(str(overrides["data_dir"])) if "data_dir" in overrides else _LISTED
        raise RecipeError(f"name a recipe or a YAML file. {advice}")
    _check_not_data(source, with_dotted({}, overrides))
    if not is_yaml_path(source) and f"config={source}" not in args.words:
        if args.flows is not None:
            raise RecipeError("--flows needs a trainer's config. Give config=FILE.")
        return [PipeSpec(source, with_dotted({"recipe": source}, overrides))]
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
            return [PipeSpec(shown, config, shown, yaml_file.variables(content), untrusted(config))]
        flows = read_flows(content, [name.strip() for name in (args.flows or "all").split(",")], overrides)
        return [PipeSpec(name, flow, f"{shown}, flow {name}", (), untrusted(flow)) for name, flow in flows.items()]


def _check_not_data(source: str, overrides: dict[str, Any]) -> None:
    """Raise if `source` is a folder or a data file instead of a recipe. A folder may have its recipe's name."""
    if source in all_recipes() or source.lower().partition("?")[0].endswith((".yaml", ".yml", ".json")):
        return
    path = paths.normalize(source)
    storage = Storage.current(overrides.get("storage_options"))
    is_data = storage.is_file(path) if path.lower().endswith(_DATA) else storage.is_folder(path)
    if is_data:
        raise RecipeError(f"{paths.redact(source)} is data, not a recipe or a YAML file. {_to_inspect(source)}")


def _to_inspect(path: str) -> str:
    return f"`latentpipes inspect {shlex.quote(paths.redact(path))}` says how to load it."


def single_spec(args: Namespace) -> PipeSpec:
    first, *others = all_specs(args)
    if others:
        names = ", ".join(spec.name for spec in (first, *others))
        raise RecipeError(f"{args.command} takes one flow at a time. Give --flows with one of {names}.")
    return first
