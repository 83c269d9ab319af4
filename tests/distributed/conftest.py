import json
import os
import subprocess
import sys

import pytest

from tests.distributed.processes import ROOT, Launcher


@pytest.fixture(scope="package")
def warm():
    if sys.platform != "linux":
        pytest.skip("these tests fork, and read /proc")
    settings = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "PYTHONUNBUFFERED": "1"}
    settings["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "examples")])
    settings["PYTHONWARNINGS"] = "ignore:This DataLoader will create"  # on a machine with few cores
    command, pipe = [sys.executable, "-m", "tests.distributed.warm"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=os.environ | settings) as server:

        def ask(request):
            print(json.dumps(request), file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())

        yield ask


@pytest.fixture
def launch(warm, tmp_path):
    launcher = Launcher(warm, tmp_path)
    yield launcher
    launcher.close()
