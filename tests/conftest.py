import functools
import os

import pytest

from latentpipes.synth import synthesize

# Nothing in the tests may reach past loopback, or find a real account.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    HF_HUB_OFFLINE="1",
)
# Tests fork, which a process cannot do safely once it has used a GPU. Only .ci/gpu lets them see one.
if os.environ.get("LATENTPIPES_TEST_DEVICE", "cpu") == "cpu":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_make_parametrize_id(val, argname):
    """Bytes may hold the time, as gzip's do, and parallel workers must all collect the same names."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["LATENTPIPES_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    """dataset(recipe, samples) is the data_dir of sample data. Tests share it, so copy it before changing it."""

    @functools.cache
    def make(recipe, samples=10):
        return synthesize(recipe, tmp_path_factory.mktemp(recipe), samples)

    return make
