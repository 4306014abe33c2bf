"""The `kvsim` command."""
