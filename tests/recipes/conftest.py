import shutil

import pytest

from tests.recipes.tools import root_of


@pytest.fixture
def copy_of(dataset, tmp_path):
    """copy_of(recipe) is the data_dir of a copy of the sample data, which the test may change."""

    def copy(name, folder="data"):
        root = root_of(name, dataset(name))
        return shutil.copytree(root, tmp_path / folder) / dataset(name).relative_to(root)

    return copy
