"""The manual's code runs: a page's blocks in order, in an empty folder."""

import inspect
import re
import runpy
import shlex
from pathlib import Path

import pytest

import latentpipes as lp
from latentpipes.cli import main
from latentpipes.pipe import STAGES

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(<!-- not run: [^\n]+ -->\n)?```(python|sh|yaml)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def blocks(page):
    return [(language, code) for skipped, language, code in BLOCK.findall(page.read_text("utf-8")) if not skipped]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    for language, code in blocks(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        elif language == "sh":
            for words in filter(None, (shlex.split(line, comments=True) for line in code.splitlines())):
                assert words[0] == "latentpipes", f"mark this block as not run: {code}"
                assert main(words[1:]) == 0
        elif named := re.match(r"# (\S+\.yaml)\n", code):  # for a later block
            Path(named[1]).write_text(code)
        else:
            Path("block.yaml").write_text(code)
            assert list(lp.load_recipe("block.yaml"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_reference_is_current():
    for page, write in runpy.run_path(str(ROOT / "docs/make_reference.py"))["PAGES"].items():
        assert (ROOT / "docs" / page).read_text("utf-8") == write(), "run python docs/make_reference.py"


@pytest.mark.parametrize("name", STAGES)
def test_the_examples_of_a_stage_build_pipes_that_have_it(name):
    for example in inspect.getdoc(STAGES[name]).split("\n\n")[1].splitlines():
        pipe = eval(example.strip(), {"lp": lp, "pipe": lp.list_files("data")})
        assert any(type(stage) is STAGES[name] for stage in pipe.stages)
