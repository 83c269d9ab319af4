import ast
import re
from pathlib import Path

import pytest

import latentpipes as lp

ROOT = Path(__file__).parent.parent
LAYERS = [
    *["messages", "errors", "tracebacks", "extras", "progress", "storage", "output", "tensors", "order", "core"],
    *["formats", "stored", "stages", "plan", "execute", "location", "pipe", "extend", "integrations", "loader"],
    *["config", "tools", "synth", "cli", "__main__"],
]

VIDEO_TRAINERS = ["automodel", "configured", "fastvideo", "ltx"]  # integrations that build a loader, so they come last


def imports(path):
    """(module within latentpipes, name) for each import of our own code, inside functions too."""
    package = list(path.relative_to(ROOT).parts[path.is_relative_to(ROOT / "pipes") : -1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = package[: len(package) - node.level + 1] + (node.module.split(".") if node.module else [])
            yield from ((module, alias.name) for alias in node.names)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            assert not any(name.startswith("latentpipes") for name in names), f"{path} needs a relative import"


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    paths = [*(ROOT / "pipes").glob(f"{layer}.py"), *(ROOT / "pipes" / layer).rglob("*.py")]
    assert paths
    for path in paths:
        if layer == "integrations" and path.stem in VIDEO_TRAINERS:
            continue
        for module, name in imports(path):
            assert module[:2] not in (["integrations", x] for x in VIDEO_TRAINERS), f"{path} imports {module}"
            target = module[0] if module else name
            assert target in [*LAYERS[: LAYERS.index(layer) + 1], "__version__"], f"{path} imports {target}"


def test_every_part_is_a_layer_and_is_packaged():
    parts = {path.relative_to(ROOT / "pipes").parts[0] for path in (ROOT / "pipes").rglob("*.py")}
    assert {part.removesuffix(".py") for part in parts} == {*LAYERS, "__init__"}
    settings = (ROOT / "pyproject.toml").read_text()
    folders = [path.parent.relative_to(ROOT / "pipes").parts for path in (ROOT / "pipes").glob("*/**/*.py")]
    assert all(f'"latentpipes.{".".join(folder)}"' in settings for folder in folders)


def test_only_integrations_name_a_training_framework():
    for path in (ROOT / "pipes").rglob("*.py"):
        found = re.search(
            r"[Ll]ightning|\bAccelerate\b|accelerator\.prepare|ray\.train", path.read_text(encoding="utf-8")
        )
        assert path.parent.name == "integrations" or not found, f"{path} names {found[0]}"


def test_recipes_use_public_names_only():
    for path in (ROOT / "recipes").glob("*.py"):
        for module, name in imports(path):
            assert module[:1] == ["recipes"] or (not module and name in lp.__all__), f"{path} imports {name}"
