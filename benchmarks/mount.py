"""As `cold`, through a FUSE mount that waits before each reply. It models NFS or Lustre, and is neither.

It needs Debian's fuse3, libfuse3-dev and pkg-config, and a C compiler.
"""

import contextlib
import functools
import os
import subprocess
import tempfile
from pathlib import Path

from . import cold
from .measure import cached, claim_memory

MICROSECONDS = 1000
show = cold.show


@contextlib.contextmanager
def mounted(program, work):
    """The "server" has the data in memory, and the client nothing."""
    cached(work.folder / "own")
    claim_memory()
    with tempfile.TemporaryDirectory() as folder:
        settings = {"SLOWFS_ROOT": str(work.folder.parent.resolve()), "SLOWFS_US": str(MICROSECONDS)}
        subprocess.run([program, folder], env=os.environ | settings, check=True)
        try:
            yield type(work)(folder)
        finally:
            subprocess.run(["fusermount3", "-uz", folder], check=True)


def run(options):
    flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", "fuse3"], text=True).split()
    program = options.data / "slowfs"
    subprocess.run(["cc", "-O2", Path(__file__).with_name("slowfs.c"), *flags, "-o", program], check=True)
    return cold.run(options, functools.partial(mounted, program))
