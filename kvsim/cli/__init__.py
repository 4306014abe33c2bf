"""The `kvsim` command. Each subcommand parses its arguments, calls `api` and prints."""

from kvsim.cli.main import main

__all__ = ["main"]
