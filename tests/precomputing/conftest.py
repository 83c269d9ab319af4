import pytest

from tests.precomputing.tools import write_clips


@pytest.fixture
def data(tmp_path):
    return write_clips(tmp_path / "data", 10)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
