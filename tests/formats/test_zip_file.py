"""The zips of torch.save and numpy.savez: damage outside the values is refused, or changes nothing."""

import argparse
import io
import zipfile

import numpy as np
import pytest
import torch

import latentpipes as lp
from latentpipes.formats.numpy import read_numpy
from latentpipes.formats.torch_file import read_torch
from latentpipes.storage import MemoryFile
from latentpipes.tensors.ref import Ref
from latentpipes.tensors.tree import materialize
from tests.helpers import assert_same

CONTENT = {"a": torch.arange(24.0), "c": torch.arange(24.0) + 100}  # their names differ in one bit


class Unseekable(io.BytesIO):
    def seek(self, *_):
        raise OSError


def saved(kind):
    buffer = Unseekable() if kind == "streamed npz" else io.BytesIO()
    if kind.endswith("pt"):
        torch.save(CONTENT | ({"object": argparse.Namespace()} if kind == "pickled pt" else {}), buffer)
    else:
        np.savez(buffer, **{name: tensor.numpy() for name, tensor in CONTENT.items()})
    return buffer.getvalue()


def read(kind, data):
    file = MemoryFile("x", bytes(data))
    content = read_torch(file, kind == "pickled pt") if kind.endswith("pt") else read_numpy(file)
    return {name: value for name, value in content.items() if name != "object"}


@pytest.mark.parametrize("kind", ["pt", "pickled pt", "npz", "streamed npz"])
def test_no_flipped_bit_of_a_zip_header_changes_the_content(kind):
    good, refused = saved(kind), 0
    assert kind == "pickled pt" or {type(value) for value in read(kind, good).values()} == {Ref}
    archive = zipfile.ZipFile(io.BytesIO(good))
    headers = [info.header_offset + i for info in archive.infolist() for i in range(30 + len(info.filename))]
    for place in [*headers, *(range(archive.start_dir, len(good)) if kind != "pickled pt" else ())]:
        for bit in range(8):
            data = bytearray(good)
            data[place] ^= 1 << bit
            try:
                content = materialize(read(kind, data))
            except lp.SampleError:
                refused += 1
            else:
                assert_same(content, CONTENT, f"bit {bit} of byte {place}")
    assert refused


def test_joined_npz_files_raise():
    with pytest.raises(lp.SampleError, match=r"several.*\.npz files"):
        read("npz", saved("npz") * 2)
