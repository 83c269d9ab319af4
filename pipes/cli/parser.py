"""Declares every command's arguments. Nothing heavy is imported here, so that `--help` is instant."""

import argparse
from collections.abc import Mapping, Sequence

from .. import __version__


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a non-negative integer")
    return int(text)


def seconds(text: str) -> float:
    if not 0 < float(text) < 3600:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time above 0 and below an hour")
    return float(text)


def build_parser() -> tuple[argparse.ArgumentParser, Mapping[str, argparse.ArgumentParser]]:
    """Return the program's parser, and each command's parser by name."""
    parser = argparse.ArgumentParser(
        prog="latentpipes", description="Run, check and view datasets of precomputed latents.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"latentpipes {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str, more: str = "", data: bool = False) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}. {more}"
        subparser = commands.add_parser(name, help=summary, description=description, allow_abbrev=False)
        subparser.add_argument("--json", action="store_true", help="print the same facts as JSON")
        text = "first import a module that registers your own formats, stages or recipes"
        subparser.add_argument("--import", dest="imports", action="append", default=[], metavar="MODULE", help=text)
        if data or name == "recipes":
            text = "let a YAML file from a URL import code, allow pickles and read the environment"
            subparser.add_argument("--trust-remote-code", action="store_true", help=text)
        if data:
            text = "a recipe's name, a YAML file or config=FILE, then key=value overrides"
            subparser.add_argument("words", nargs="*", metavar="RECIPE|YAML key=value", help=text)
            subparser.add_argument("--flows", metavar="A,B", help="which flows of a trainer's config, or all")
            subparser.add_argument("--seed", type=int, help="the seed of the order and the noise")
        return subparser

    statuses = "Exit status: 1 if it finds no way to load the data."
    inspect = command("inspect", "say what is in a folder, a file or a URL, and how to load it", statuses)
    inspect.add_argument("path", metavar="PATH")
    inspect.add_argument("words", nargs="*", metavar="storage_options.KEY=VALUE", help="for a URL")
    inspect.add_argument("--yaml", action="store_true", help="print only a YAML file that loads the data")
    inspect.add_argument("--no-recipe", action="store_true", help="write stages even where a recipe fits")
    inspect.add_argument("--allow-pickle", action="store_true", help="unpickle any object; that can run code")
    inspect.add_argument("--encoding", metavar="NAME", help="the encoding of non-Unicode text, such as cp1252")
    text = "stop listing after N files; 0 is all; default: 5,000,000"
    inspect.add_argument("--max-files", type=count, default=5_000_000, metavar="N", help=text)

    recipes = command("recipes", "list the recipes, or show one")
    recipes.add_argument("words", nargs="*", metavar="NAME key=value", help="a recipe, and values for --yaml")
    recipes.add_argument("--yaml", action="store_true", help="print a YAML file with every param and its default")

    synth = command("synth", "write made-up data in a recipe's layout")
    synth.add_argument("recipe", metavar="RECIPE")
    synth.add_argument("folder", metavar="DIR", help="a new or empty folder")
    synth.add_argument("--samples", type=count, default=16, metavar="N", help="default: 16")
    synth.add_argument("--seed", type=count, default=0)
    synth.add_argument("--full-size", action="store_true", help="with the shapes of real data")

    run = command("run", "exercise a loader without a trainer", "Exit status: 1 if a batch fails.", data=True)
    run.add_argument("--max-batches", type=count, default=20, metavar="N", help="0 is a whole epoch; default: 20")
    run.add_argument("--num-workers", type=count, metavar="N")
    run.add_argument("--persistent-workers", action=argparse.BooleanOptionalAction, help="keep them between epochs")
    text = "simulate a trainer with this step time, and report how long it would wait"
    run.add_argument("--step-time", type=seconds, metavar="SECONDS", help=text)
    run.add_argument("--profile", action="store_true", help="show each stage's time and bytes")

    statuses = "Exit status: 0 clean, 1 problems found, 2 could not run."
    check = command("check", "read every sample once and report every problem", statuses, data=True)
    check.add_argument("--report", metavar="FILE", help="write all problems as JSON Lines, for exclude=FILE")
    check.add_argument("--write-stats", metavar="FILE", help="save the latents' mean and std, for normalize")
    check.add_argument("--latents", metavar="FIELD", help="the field to take statistics of; by default it is found")
    check.add_argument("--quick", action="store_true", help="read headers only")
    check.add_argument("--num-workers", type=count, metavar="N", help="default: the cores, up to 16")

    preview = command("preview", "draw one batch as a PNG contact sheet", data=True)
    preview.add_argument("--epoch", type=count, default=0, metavar="E")
    preview.add_argument("--step", type=count, default=0, metavar="S", help="within the epoch")
    preview.add_argument("-o", "--output", metavar="FILE", help="default: preview.png")
    preview.add_argument("--max-samples", type=count, default=32, metavar="N", help="0 is all; default: 32")

    text = "The file has a pipe, and a section `precompute:` with encoder, output and version."
    precompute = command("precompute", "encode what is not yet stored, on any number of ranks", text, data=True)
    precompute.add_argument("--dry-run", action="store_true", default=None, help="say how much is to do, and why")
    precompute.add_argument("--prune", action="store_true", default=None, help="then remove superseded results")
    for flag, text in (
        ("--accept-changes", "keep the stored results although the encoder or a function has changed"),
        ("--accept-removals", "let the run drop over a tenth of the listed samples"),
    ):
        precompute.add_argument(flag, action="store_true", default=None, help=text)
    text = "remove superseded results, and encode nothing"
    precompute.add_argument("--prune-only", dest="prune", action="store_const", const="only", help=text)
    precompute.add_argument("--num-workers", type=count, metavar="N", help="default: this rank's cores, up to 8")
    precompute.add_argument("--rank", type=count, metavar="R", help="default: from torchrun, Slurm or MPI")
    precompute.add_argument("--world-size", type=count, metavar="N", help="the number of ranks")

    command("demo", "kill a training run mid-epoch, resume it, and compare the batches")
    return parser, commands.choices


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser, commands = build_parser()
    args, rest = parser.parse_known_args(argv)  # so that overrides may also follow options
    if unknown := [word for word in rest if word.startswith("-") or "words" not in args]:
        advice = " Params are written key=value." if "words" in args else ""
        commands[args.command].error(f"unknown arguments: {' '.join(unknown)}.{advice}")
    args.words = [*getattr(args, "words", ()), *rest]
    return args
