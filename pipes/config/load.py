"""Builds a pipe and its Loader from a recipe or a YAML file, and options."""

import inspect
import os
import typing
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from omegaconf import DictConfig, OmegaConf

from ..core.arguments import as_list, call, conform, hints, suggest_argument, with_arguments
from ..core.stage import AnyPipe, Stage
from ..core.trust import distrusting
from ..errors import RecipeError
from ..loader import Loader
from ..location import Location
from ..messages import suggest
from ..pipe import STAGES, Pipe
from ..storage import Storage, paths
from ..tracebacks import short_tracebacks
from . import remote, yaml_file
from .options import LOADER_OPTIONS, PIPE_OPTIONS, SOURCE_OPTIONS, Options, split_folders
from .registry import Recipe, RecipeSpec, find_recipe, find_stage

Config = paths.PathLike | Recipe | Mapping[str, Any]


@short_tracebacks
def load_recipe(source: Config, /, *, trust_remote_code: bool = False, **overrides: Any) -> Loader:
    """Return a Loader for a recipe (a name, `module:function` or a function) or YAML (its path or content).

    `overrides` are the recipe's params, the common options and the Loader's options, and override the file.
    A file from a URL needs `trust_remote_code=True` to import code, allow pickles or read the environment.
    """
    pipe, options = load_parts(source, overrides, trust_remote_code)
    return Loader(pipe, **options)


@short_tracebacks
def load_pipe(source: Config, /, *, trust_remote_code: bool = False, **overrides: Any) -> Pipe:
    """Return the pipe that `load_recipe` would run. It opens no sample."""
    return load_parts(source, overrides, trust_remote_code)[0]


def load_parts(
    source: Config, overrides: Mapping[str, Any], consent: Any, defaults: Mapping[str, Any] | None = None
) -> tuple[Pipe, dict[str, Any]]:
    """Return the pipe and the Loader's options. `consent` is the user's `trust_remote_code`."""
    if isinstance(source, Mapping):
        content: Any = OmegaConf.to_container(source, resolve=True) if isinstance(source, DictConfig) else source
        return build({**content, **overrides}, defaults=defaults)
    if callable(source) or not is_yaml_path(source):
        return build({**overrides, "recipe": source}, defaults=defaults)
    content, is_trusted = yaml_file.read(source), remote.is_trusted(source, consent)
    with within(paths.redact(os.fspath(source))):
        if not is_trusted:
            remote.check_interpolations(content, overrides)
        config = yaml_file.resolve(content, overrides)
        with distrusting(None if is_trusted else remote.untrusted_file(source, config, overrides)):
            return build(config, variables=yaml_file.variables(content), defaults=defaults)


def pipe_and_options(
    source: Pipe | Config, overrides: Mapping[str, Any], for_pipes: Collection[str]
) -> tuple[Pipe, Mapping[str, Any]]:
    """Return a pipe and the Loader's options. If `source` is a pipe, only the options `for_pipes` are allowed."""
    if not isinstance(source, Pipe):
        overrides = dict(overrides)
        consent = overrides.pop(remote.CONSENT, False)
        return load_parts(source, overrides, consent)
    if unknown := sorted(set(overrides) - set(for_pipes)):
        raise RecipeError(f"{', '.join(unknown)}: these options are for recipes. Chain their stages on the pipe.")
    return source, overrides


def is_yaml_path(source: paths.PathLike) -> bool:
    return not isinstance(source, str) or "/" in source or source.lower().endswith((".yaml", ".yml", ".json"))


@contextmanager
def within(where: str) -> Iterator[None]:
    """Put `where` in front of the message of any RecipeError."""
    try:
        yield
    except RecipeError as error:
        raise RecipeError(f"{where}: {error}").with_traceback(error.__traceback__) from None


def build(
    config: Mapping[str, Any],
    is_source: bool = False,
    variables: Collection[str] = (),
    defaults: Mapping[str, Any] | None = None,
) -> tuple[Pipe, dict[str, Any]]:
    """Return the pipe and the Loader's options for a resolved config.

    `is_source` builds one source of a mix. Keys in `variables` serve `${...}`, and need not be options.
    `defaults` are for the options and the recipe's params that the config leaves out.
    """
    config = {str(key): value for key, value in config.items() if key != "precompute"}  # only that command reads it
    if remote.CONSENT in config:
        raise RecipeError(f"a config cannot set {remote.CONSENT}. Remove it, and pass it when you load the file.")
    forms = {key: config.pop(key) for key in ("recipe", "stages") if key in config}
    if len(forms) != 1:
        for key in () if forms else config:
            if (advice := suggest(key.lower(), ("recipe", "stages"))).startswith("Did"):
                raise RecipeError(f"there is no option {key!r}. {advice}")
        raise RecipeError("give either `recipe:` or `stages:`.")
    recipe = None
    if "recipe" in forms:
        given = forms["recipe"]
        recipe = find_recipe(given if callable(given) else conform(given, str, "recipe").strip())
    declared = inspect.signature(recipe.function).parameters if recipe else {}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared.values())
    common = SOURCE_OPTIONS if is_source else PIPE_OPTIONS + LOADER_OPTIONS
    config = {key: value for key, value in (defaults or {}).items() if key in declared or key in common} | config
    params = {key: config.pop(key) for key in list(config) if key in declared or key not in common}
    params = {key: value for key, value in params.items() if key in declared or key not in variables}
    for key in params:
        if key not in declared and key in PIPE_OPTIONS + LOADER_OPTIONS:
            raise RecipeError(f"{key} is for the whole mix. Move it out of the source.")
        if key not in declared and not takes_any:
            owner = f"the recipe {recipe.name} has no param" if recipe else "there is no option"
            raise RecipeError(f"{owner} {key!r}. {suggest_argument(key, [*declared, *common], params)}")
    types = hints(Loader.__init__)
    loader_options = {
        key: conform(config.pop(key), types.get(key, Any), key) for key in LOADER_OPTIONS if key in config
    }
    options = call(Options, "options", (), config)
    with Storage.current(options.storage_options, options.cache_dir, options.cache_limit):
        has_folder = isinstance(params.get("data_dir"), str | os.PathLike) and not params.get("manifest")
        if recipe and recipe.splits_are_folders and has_folder:
            options, pipe = _call_on_split(recipe, params, options)
        else:
            pipe = _call_recipe(recipe, params) if recipe else _chain(forms["stages"])
        pipe = options.on_samples(pipe, list(_stages(options.extra_stages or (), "extra_stages")))
        return (pipe if is_source else options.on_batches(pipe)), loader_options


def _call_recipe(recipe: RecipeSpec, params: Mapping[str, Any]) -> Pipe:
    pipe = call(recipe.function, recipe.name, (), params)
    if not isinstance(pipe, Pipe):
        raise RecipeError(f"the recipe {recipe.name} returned a {type(pipe).__name__}, not a Pipe.")
    return pipe


def _call_on_split(recipe: RecipeSpec, params: Mapping[str, Any], options: Options) -> tuple[Options, Pipe]:
    """Call the recipe on the folder of the chosen split, if there is one, and account for the data beside it."""
    ignore = as_list(conform(params.get("ignore", ()), str | Sequence[str], "ignore"))
    root = Location(params["data_dir"], ignore)
    options, folder = options.in_split_folder(root)
    if folder is None:
        return options, _call_recipe(recipe, params)
    inner = {"ignore": [x.removeprefix(f"{folder}/") for x in ignore]} if ignore else {}
    pipe = _call_recipe(recipe, {**params, **inner, "data_dir": root / folder})
    return options, pipe.account_for(root, ignore, unneeded=list(split_folders(root).values()))


def _chain(entries: Any) -> Pipe:
    stages = list(_stages(conform(entries, Sequence[Any], "stages"), "stages"))
    for place in range(len(stages)):
        with within(f"stages[{place}]"):
            Pipe(stages[: place + 1])
    return Pipe(stages)


def _stages(entries: Sequence[Any], where: str) -> Iterator[Stage]:
    for place, entry in enumerate(entries):
        with within(f"{where}[{place}]"):
            stage = _stage(entry)
        yield stage


def _stage(entry: Any) -> Stage:
    """Build a stage from a stage, a function, a name, or {name: a mapping, a list or one value}."""
    if isinstance(entry, Stage):
        return entry
    if callable(entry):
        return _map(entry)
    entry = {entry: None} if isinstance(entry, str) else entry
    if not isinstance(entry, Mapping) or len(entry) != 1:
        found = f"the keys {list(entry)}" if isinstance(entry, Mapping) else type(entry).__name__
        raise RecipeError(f"a stage is one name with its arguments indented below it, not {found}.")
    [(name, arguments)] = entry.items()
    stage = find_stage(str(name))
    if not isinstance(stage, type):
        keywords = conform({} if arguments is None else arguments, Mapping[str, Any], name)
        return _map(with_arguments(stage, name, keywords))
    parameters = inspect.signature(stage).parameters
    first = next(iter(parameters.values()), None)
    if isinstance(arguments, Mapping) or arguments is None:
        args, kwargs = [], {str(key): value for key, value in (arguments or {}).items()}
    elif isinstance(arguments, list) and first is not None and first.kind is first.VAR_POSITIONAL:
        args, kwargs = list(arguments), {}
    else:
        args, kwargs = [arguments], {}
    declared = hints(stage)
    for place, key in enumerate(list(parameters)[: len(args)]):
        args[place] = _with_pipes(args[place], declared.get(key), f"{name}: {key}")
    kwargs = {key: _with_pipes(value, declared.get(key), f"{name}: {key}") for key, value in kwargs.items()}
    made = call(stage, name, args, kwargs)
    return made if isinstance(made, Stage) else _map(made)


def _map(function: Any) -> Stage:
    stage: Stage = STAGES["map"](function)
    return stage


def _with_pipes(value: Any, hint: Any, where: str) -> Any:
    """Build a pipe from each mapping with `recipe:` or `stages:`, if the argument's type takes pipes."""
    if not _takes_pipes(hint):
        return value
    if isinstance(value, list):
        return [_with_pipes(item, hint, f"{where}[{place}]") for place, item in enumerate(value)]
    with within(where):
        return build(value, is_source=True)[0] if isinstance(value, Mapping) else value


def _takes_pipes(hint: Any) -> bool:
    return hint in (AnyPipe, Pipe) or any(map(_takes_pipes, typing.get_args(hint)))
