"""Private to kvsim: the public names are those of `kvsim.__all__`."""
