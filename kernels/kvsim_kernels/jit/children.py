"""Processes that help to compile. They are plain children, which a daemonic worker or a notebook can start too."""

import contextlib
import os
import subprocess
import sys

from kvsim_kernels.jit.functions import usable_cores


def spare_cores() -> int:
    """0 also in a program that has no Python to start."""
    if not sys.executable or getattr(sys, "frozen", False):
        return 0
    return usable_cores() - 1


def start(*arguments: str) -> subprocess.Popen[bytes]:
    """A Python that finds the modules that this one does. It skips `site`, whose hooks may print."""
    return subprocess.Popen(
        [sys.executable, "-P", "-S", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
    )


def end(child: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError), child:  # which closes its pipes, and waits for it
        child.kill()
