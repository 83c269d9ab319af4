"""The public names and signatures. `python -m tests.release.surface` adds what is new to the record."""

import dataclasses
import inspect
import json
from pathlib import Path
from types import GenericAlias

import latentpipes as lp
from latentpipes.cli.parser import build_parser
from latentpipes.config.options import Options

RECORD = Path(__file__).with_name("surface.json")


def parameters(function):
    """In order, as "name" or "name=default", with "*" before those that must be named."""
    signature = inspect.signature(function)
    shown = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    return ["*" * (p.kind is p.KEYWORD_ONLY) + str(p) for p in shown]


def current():
    surface = {f"recipes.{name}": parameters(getattr(lp.recipes, name)) for name in lp.recipes.__all__}
    surface["options"] = [f"*{name}" for name in parameters(Options)]
    surface |= {f"{module}.{name}": [] for module in ("extend", "integrations") for name in getattr(lp, module).__all__}
    for name in lp.__all__:
        value = getattr(lp, name)
        is_class = inspect.isclass(value) and not isinstance(value, GenericAlias)  # Python 3.10 counts those
        is_own = inspect.isfunction(value) or (is_class and "__init__" in vars(value))
        surface[name] = parameters(value if inspect.isfunction(value) else value.__init__) if is_own else []
        if dataclasses.is_dataclass(value):  # results, which users read and do not make
            surface[name] = [f"*{field.name}" for field in dataclasses.fields(value) if field.name[0] != "_"]
        if is_class and value not in (lp.Storage, lp.SampleStage, lp.BatchStage):
            for key, member in vars(value).items():
                if key[0] != "_" and (inspect.isfunction(member) or hasattr(member, "__get__")):
                    surface[f"{name}.{key}"] = parameters(member) if inspect.isfunction(member) else []
    for name, parser in build_parser()[1].items():
        words = [action.dest for action in parser._actions if not action.option_strings]
        flags = [f"*{flag}" for action in parser._actions for flag in action.option_strings]
        surface[f"latentpipes {name}"] = words + flags
    return surface


def breaks(old, new):
    """What a program written against `old` could miss in `new`."""
    for name, before in old.items():
        if name not in new:
            yield f"{name} is gone"
            continue
        after = new[name]
        ordered = [entry for entry in before if entry[0] != "*"]
        if after[: len(ordered)] != ordered:
            yield f"{name} no longer starts with {ordered}"
        yield from (f"{name} lost {x}" for x in before if x[0] == "*" and x not in after and x[1:] not in after)
        if not name.startswith("latentpipes ") and not dataclasses.is_dataclass(getattr(lp, name, None)):
            yield from (f"{name} now needs {x}" for x in after if x not in before and "=" not in x)


if __name__ == "__main__":
    if broken := list(breaks(json.loads(RECORD.read_text()) if RECORD.exists() else {}, current())):
        raise SystemExit("\n".join(broken))
    lines = [f" {json.dumps(name)}: {json.dumps(entry)}" for name, entry in sorted(current().items())]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
