"""Writes stages.md, recipes.md and the recipes' type stub from the declarations: python docs/make_reference.py"""

import dataclasses
import inspect
import re
import textwrap
from pathlib import Path

import latentpipes as lp
from latentpipes.config.options import SOURCE_OPTIONS, Options
from latentpipes.core.stage import Combiner, OrderStage, RowsStage, Source, TableStage
from latentpipes.pipe import STAGES

NOTICE = "<!-- Written by make_reference.py from the declarations. Edit those. -->\n"

KINDS = {
    "Sources": (Source | Combiner, "Functions of `latentpipes` that start a pipe."),
    "Table stages": (TableStage, "They run once, at start, and see paths and manifest columns, not tensors."),
    "Order stages": (OrderStage, "Where they stand in the chain makes no difference."),
    "Sample stages": (RowsStage, "They run in the workers."),
    "Batch stages": (object, "`collate` runs in the workers, and what follows it in the trainer."),
}

STAGES_INTRO = """# Stages

Each stage is a method of `Pipe`, and a name under `stages:` in [YAML](yaml.md) with the same arguments. Every source
but `mix` also takes `storage_options`, `cache_dir` and `cache_limit`; see [remote data](remote.md). In the examples,
`lp` is `latentpipes`, and `pipe` is any pipe that has the fields that they name.
"""

RECIPES_INTRO = """# Recipes

`lp.load_recipe(name, **params_and_options)` returns a `Loader`. `lp.recipes.NAME(**params)` returns the `Pipe` of
samples, to chain on or to mix. `latentpipes synth NAME DIR` writes sample data in a recipe's layout. B is the batch
size; every other size comes from the files.
"""


def call(name, function, leave_out=()):
    signature = inspect.signature(function)
    plain = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name not in leave_out]
    return f"`{name}{inspect.Signature(plain)}`"


def entry(name, stage):
    """A stage's docstring is what it is for, an indented example, and paragraphs of which one starts with `Args:`."""
    purpose, example, *rest = inspect.getdoc(stage).split("\n\n")
    parts, named = [f"### {name}", purpose, f"```py\n{textwrap.dedent(example)}\n```"], []
    for paragraph in rest:
        if paragraph.startswith("Args:"):
            rows = [(names.split(", "), meaning) for names, meaning in meanings(paragraph).items()]
            named = [argument for names, _ in rows for argument in names]
            lines = [f"| {', '.join(f'`{x}`' for x in names)} | {meaning} |" for names, meaning in rows]
            parts.append(call(name, stage, Source.__dataclass_fields__))
            paragraph = "\n".join(["| Argument | Meaning |", "|---|---|", *lines])
        parts.append(paragraph)
    if wrong := set(named) ^ (inspect.signature(stage).parameters.keys() - Source.__dataclass_fields__):
        raise ValueError(f"the docstring of {name} and its arguments disagree in {wrong}")
    return "\n\n".join(parts) + "\n"


def meanings(text):
    return dict(re.findall(r"^    ([\w, ]+): (.*)", re.sub(r"\n {8,}", " ", text), re.MULTILINE))


def stages():
    parts, left = [], dict(STAGES)
    index = ["| Kind | Stages |", "|---|---|"]
    for title, (kind, text) in KINDS.items():
        own = {name: left.pop(name) for name, stage in list(left.items()) if issubclass(stage, kind)}
        if also := [f"`{name}`" for name, stage in own.items() if getattr(stage, "works_on_batches", False)]:
            text += f" After `collate`, {', '.join(also)} work on the batch."
        index.append(f"| {title} | {', '.join(f'[`{name}`](#{name})' for name in own)} |")
        parts += [f"## {title}\n\n{text}\n", *(entry(name, stage) for name, stage in own.items())]
    return "\n".join([NOTICE, STAGES_INTRO, "\n".join(index) + "\n", *parts])


def recipes():
    parts = [NOTICE, RECIPES_INTRO, "## Options of every recipe\n"]
    rows = [f"| `{option.name}` | {option.metadata['help']} |" for option in dataclasses.fields(Options)]
    parts.append("\n".join(["| Option | Meaning |", "|---|---|", *rows]) + "\n")
    parts.append(f"One source of a `mix` takes {', '.join(f'`{name}`' for name in SOURCE_OPTIONS)}.\n")
    parts.append(f"Every recipe also takes the options of {call('Loader', lp.Loader.__init__, ['self'])}.\n")
    parts.append(inspect.getdoc(lp.Loader).partition("\n\n")[2] + "\n")
    for name in lp.recipes.__all__:
        recipe = getattr(lp.recipes, name)
        text, _, params = inspect.getdoc(recipe).partition("\n\nParams:\n")
        summary, _, layout = text.partition("\n\n")
        rows = [
            f"| `{p.name}` | {'' if p.default is p.empty else f'`{p.default!r}`'} | {meanings(params)[p.name]} |"
            for p in inspect.signature(recipe).parameters.values()
        ]
        table = "\n".join(["| Param | Default | Meaning |", "|---|---|---|", *rows])
        parts.append(f"## {name}\n\n{summary}\n\n```text\n{layout}\n```\n\n{table}\n")
    return "\n".join(parts)


def recipe_stub():
    """Return the stub through which type checkers see the recipes, which the package finds only at run time."""
    imports = [f"from .{name} import {name} as {name}\n" for name in lp.recipes.__all__]
    return "".join(["# Written by docs/make_reference.py.\n", *imports])


PAGES = {"stages.md": stages, "recipes.md": recipes, "../recipes/__init__.pyi": recipe_stub}

if __name__ == "__main__":
    for page, write in PAGES.items():
        (Path(__file__).parent / page).write_text(write(), encoding="utf-8")
