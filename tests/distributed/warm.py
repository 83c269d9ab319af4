"""A process that imports the heavy packages once, and forks one that runs each function asked for.

The forks are whole programs: each has its own session, output and environment, and exits as Python does.
"""

import contextlib
import gc
import importlib
import json
import os
import sys
from pathlib import Path

HEAVY = ["torch._dynamo", "torch.distributed.checkpoint", "accelerate", "lightning", "latentpipes.config", "pytest"]
HEAVY += ["transformers.trainer"]


def serve(answers):
    """Returns a request in the fork that is to run it."""
    for line in sys.stdin:
        request = json.loads(line)
        if isinstance(request, int):
            pid, status = os.waitpid(request, os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if pid else None
        elif not (answer := os.fork()):
            return request
        print(json.dumps(answer), file=answers, flush=True)
    os._exit(0)


def run(module, function, arguments, environment, folder, name):
    os.setsid()
    os.chdir(folder)
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(f"{name}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
    os.dup2(1, 2)
    result = getattr(importlib.import_module(module), function)(**arguments)
    Path(folder, f"{name}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)
        for heavy in HEAVY:
            with contextlib.suppress(ModuleNotFoundError):  # the tests that need it say so
                importlib.import_module(heavy)
        gc.freeze()
        request = serve(answers)
    run(**request)
