"""The verbs of `kvsim.__all__` and their results: a study's data joined to its rendering."""
