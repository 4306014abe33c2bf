"""The `kvsim` command. Each subcommand parses its arguments, calls `api` and prints."""

from kvsim.cli.main import main, program

__all__ = ["main", "program"]
