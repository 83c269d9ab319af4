"""Reads and writes YAML. An ambiguous scalar stays text, and its argument's type converts it later."""

import json
import math
import operator
import os
import re
from collections.abc import Hashable, Mapping, Sequence
from functools import reduce
from typing import Any, ClassVar

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..errors import RecipeError, SampleError
from ..formats.text import decode_text
from ..storage import Storage, paths

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_NODES = 100_000  # with aliases expanded

_FLOAT = r"-?(0|[1-9][0-9]*)\.([0-9]*[1-9]|0)"  # 1.10 may be a name
_PLAIN = {
    "null": "~|null|Null|NULL|",
    "bool": "true|True|TRUE|false|False|FALSE",
    "int": "0|-?[1-9][0-9]{0,30}",
    "float": _FLOAT,
    "merge": "<<",
}
_FROM_ENV = re.compile(rf"\[.*\]|null|{_PLAIN['bool']}|{_PLAIN['int']}|{_FLOAT}")


class _Loader(yaml.SafeLoader):
    """A loader that rejects duplicate keys, and keeps `007`, `1e5`, `no`, `12:30` and `2024-01-01` as text."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [(f"tag:yaml.org,2002:{tag}", re.compile(f"(?:{pattern})\\Z")) for tag, pattern in _PLAIN.items()]
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        names = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"]
        if len(set(names)) < len(names) and not hasattr(node, "merged"):
            twice = next(name for name in names if names.count(name) > 1)
            mark = [key.start_mark for key, _ in node.value if key.value == twice][1]
            raise yaml.MarkedYAMLError(problem=f"the key {twice!r} is duplicated", problem_mark=mark)
        return super().construct_mapping(node, deep)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        node.merged = True  # type: ignore[attr-defined]  # overriding a merged key is not a duplicate


def parse(text: str, where: str) -> Any:
    try:
        _check_size(text)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        advice = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        if "escape" in str(error.problem):
            advice = " Write a path with backslashes in single quotes."
        if "alias" in f"{error.context} {error.problem}":
            advice = ' Put a pattern that starts with * in quotes: "*.pt".'
        line = f", line {mark.line + 1}" if mark else ""
        raise RecipeError(f"{where}{line}: not valid YAML: {error.problem}.{advice}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise RecipeError(f"{where}: not valid YAML: {str(error).splitlines()[0]}.") from None


def _check_size(text: str) -> None:
    """Raise if the document is too large or too deep. Only parser events are read, so nothing is built."""
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    count = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            sizes[event.anchor] = MAX_NODES  # an alias inside itself never ends
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = count - start
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_DEPTH or count > MAX_NODES:
            problem = f"it is nested more than {MAX_DEPTH} deep, or has more than {MAX_NODES:,} items"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]


def _clean_pasted(text: str, where: str) -> str:
    """Remove code fences and non-breaking indents, and raise for curly quotes. Line numbers are kept."""
    text = re.sub(r"\A(\s*)```[\w-]*(.*)```\s*\Z", r"\1\2", text, flags=re.DOTALL)
    text = re.sub(r"(?m)(?:^[ -]*|:)\xa0[\xa0 -]*", lambda match: match[0].replace("\xa0", " "), text)
    if curly := re.search(r"(?m)^[^#\"'\n]*(?:^|: |- |[\[{,]) *[“‘„]", text):
        line = text.count("\n", 0, curly.end()) + 1
        raise RecipeError(f'{where}, line {line}: YAML keeps curly quotes as part of the text. Use straight ones (").')
    return text


def read(path: paths.PathLike) -> dict[str, Any]:
    """Return the file's mapping, with `${...}` unresolved."""
    try:
        file = Storage.current().open(paths.normalize(path))
        content = parse(_clean_pasted(decode_text(file, MAX_BYTES), file.path), file.path)
    except SampleError as error:
        cause = "no such file. Correct the path." if error.kind == "missing" else error.cause
        cause = re.sub(", or give its `encoding=`.*", ".", cause)  # a YAML file has no such argument
        raise RecipeError(f"{error.file}: {cause}") from None
    if not isinstance(content, dict):
        raise RecipeError(f"{file.path}: it must be a mapping with `recipe:` or `stages:`.")
    return content


def resolve(content: Mapping[str, Any], overrides: Mapping[str, Any], only: Sequence[str] = ()) -> Any:
    """Return `content` with `overrides` applied and `${...}` resolved, or just its value at the key path `only`.

    An override is taken as it is, so a path with `${` in it or a Python object is safe.
    """
    try:
        config = OmegaConf.create({**content, **quoted(overrides)})
        if only:
            return _resolved(reduce(operator.getitem, only, config))
        keys = [key for key in content if key not in overrides]
        return {key: _typed(_resolved(config[key]), content[key], key) for key in keys} | dict(overrides)
    except (OmegaConfBaseException, RecursionError) as error:
        key = getattr(error, "full_key", None) or "a value"
        raise RecipeError(f"{key}: {str(error).splitlines()[0]}") from None


def _resolved(value: Any) -> Any:
    return OmegaConf.to_container(value, resolve=True, throw_on_missing=True) if OmegaConf.is_config(value) else value


def variables(content: Mapping[str, Any]) -> set[str]:
    """Return the keys that `${...}` refers to. They need not be options."""
    return set(re.findall(r"\$\{\s*([\w-]+)[.\[}\s]", repr(content)))


def _typed(value: Any, written: Any, key: object) -> Any:
    """Return `value`, with a number, a bool or a list from `${oc.env:...}` parsed as if it were in the file."""
    if key == "storage_options":  # a password may look like any of them
        return value
    if isinstance(written, dict) and isinstance(value, dict):
        return {name: _typed(item, written.get(name), name) for name, item in value.items()}
    if isinstance(written, list) and isinstance(value, list):
        return [_typed(item, source, key) for item, source in zip(value, written, strict=True)]
    is_one_lookup = isinstance(written, str) and written.startswith("${") and written.endswith("}")
    if is_one_lookup and "${oc.env:" in written and isinstance(value, str) and _FROM_ENV.fullmatch(value.strip()):
        return parse(value, f"{key}: {written}")
    return value


def quoted(value: Any) -> Any:
    """Return `value` as plain data whose text OmegaConf reads back unchanged."""
    if isinstance(value, Mapping):
        return {key: quoted(item) for key, item in value.items() if isinstance(key, str | int)}
    if isinstance(value, list | tuple):
        return [quoted(item) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    text = str(os.fspath(value) if isinstance(value, os.PathLike) else value)
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)  # backslashes escape each other only in front of `${`


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Line breaks and other control characters are written as escapes, so that every value fits on one line."""
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if text.isprintable() else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def one_line(data: Any) -> str:
    """Return one line of YAML that `parse` turns back into `data`, whatever its text holds."""
    text = json.dumps(data, ensure_ascii=False)
    keeps_unicode = text.isprintable() and not re.search("[“‘„]", text)
    options: dict[str, Any] = {"default_flow_style": True, "sort_keys": False, "width": math.inf}
    return str(yaml.dump([data], None, _Dumper, allow_unicode=keeps_unicode, **options)).strip()[1:-1]


def dump(value: Any) -> str:
    """Return `value` as one line of a YAML file, in which no text is taken for an interpolation."""
    return one_line(quoted(value))
