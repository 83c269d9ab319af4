"""Writes stages.md and recipes.md from the declarations: python docs/make_reference.py"""

import dataclasses
import inspect
import re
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
but `mix` also takes `storage_options`, `cache_dir` and `cache_limit`; see [remote data](remote.md).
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


def stages():
    parts, left = [NOTICE, STAGES_INTRO], dict(STAGES)
    for title, (kind, text) in KINDS.items():
        own = {name: left.pop(name) for name, stage in list(left.items()) if issubclass(stage, kind)}
        if also := [f"`{name}`" for name, stage in own.items() if getattr(stage, "works_on_batches", False)]:
            text += f" After `collate`, {', '.join(also)} work on the batch."
        parts.append(f"## {title}\n\n{text}\n")
        for name, stage in own.items():
            signature = call(name, stage, Source.__dataclass_fields__)
            parts.append(f"### {name}\n\n{signature}\n\n{inspect.getdoc(stage)}\n")
    return "\n".join(parts)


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
        meanings = dict(re.findall(r"^    (\w+): (.*)", re.sub(r"\n {8,}", " ", params), re.MULTILINE))
        rows = [
            f"| `{p.name}` | {'' if p.default is p.empty else f'`{p.default!r}`'} | {meanings[p.name]} |"
            for p in inspect.signature(recipe).parameters.values()
        ]
        table = "\n".join(["| Param | Default | Meaning |", "|---|---|---|", *rows])
        parts.append(f"## {name}\n\n{summary}\n\n```text\n{layout}\n```\n\n{table}\n")
    return "\n".join(parts)


PAGES = {"stages.md": stages, "recipes.md": recipes}

if __name__ == "__main__":
    for page, write in PAGES.items():
        Path(__file__).with_name(page).write_text(write(), encoding="utf-8")
