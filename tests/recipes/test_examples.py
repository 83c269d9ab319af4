import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("script", "shown", "comparisons"),
    [
        ("compose.py", "'z_0': [4, 12, 3, 12, 20]", 1),
        ("own_stage.py", "noisy [4, 4, 16, 16]", 4),
        ("from_yaml.py", "'y_feat': [8, 16, 64]", 2),
    ],
)
def test_it_runs_with_no_arguments_and_leaves_nothing(script, shown, comparisons, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DATA", "")  # so that it is put back afterwards
    runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    printed = capsys.readouterr().out
    assert shown in printed and printed.count(": True") == comparisons and ": False" not in printed
    assert not list(tmp_path.iterdir())
