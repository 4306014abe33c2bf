"""The `kvsim` command."""

from kvsim.cli._main import main

__all__ = ["main"]
