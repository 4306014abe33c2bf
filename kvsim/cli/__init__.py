"""The `kvsim` command."""

from kvsim.cli.main import main

__all__ = ["main"]
