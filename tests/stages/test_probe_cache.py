"""What `probe` has cached lasts as long as the code that read the files."""

import os
import runpy
import sys

import pytest

import latentpipes as lp
from latentpipes.formats import signature
from latentpipes.formats.registry import FORMATS

SCRIPT = """
import argparse, functools, logging, torch
import latentpipes as lp
import sound_settings

LEARNING_RATE, RATE, options = 0.1, 2, argparse.Namespace(channels=3)

@functools.lru_cache
def padding():
    return 5

@lp.extend.register_format
class Sound(lp.extend.Format):
    endings, hop = (".snd",), 7

    def shape(self, file):
        logging.getLogger("sound").debug(torch.float32)
        print("read")
        return file.size * 11, RATE, options.channels, padding(), self.hop, sound_settings.BANDS
"""


@pytest.fixture
def probe(tmp_path, monkeypatch):
    """Return a function that runs a script as a new program would, and gives the shape that it probes."""
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.snd").write_bytes(b"1")
    os.utime(tmp_path / "data/a.snd", (1e9, 1e9))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(script, bands=13):
        (tmp_path / "sound_settings.py").write_text(f"BANDS = {bands}")
        (tmp_path / "train.py").write_text(script)
        names = runpy.run_path(str(tmp_path / "train.py"))
        try:
            return lp.list_files(tmp_path / "data").probe("path")[0]["shape"]
        finally:
            del FORMATS["sound"], sys.modules["sound_settings"], names

    return run


def test_an_edit_to_a_format_or_to_what_it_uses_is_seen(probe):
    shape = [11, 2, 3, 5, 7, 13]
    assert probe(SCRIPT) == shape
    for number in shape[:-1]:
        edited = SCRIPT.replace(f" {number}", " 99").replace(f"={number}", "=99")
        assert probe(edited) == [99 if size == number else size for size in shape]
    assert probe(SCRIPT, bands=99) == [*shape[:-1], 99]


def test_other_edits_keep_the_cache_until_the_next_release(probe, capsys, monkeypatch):
    probe(SCRIPT)
    assert capsys.readouterr().out == "read\n"
    probe("# A comment moves every line.\n" + SCRIPT.replace("0.1", "0.2"))
    assert capsys.readouterr().out == ""
    monkeypatch.setattr(signature, "__version__", "99")
    probe(SCRIPT)
    assert capsys.readouterr().out == "read\n"
