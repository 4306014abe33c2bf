"""The verbs of `kvsim.__all__`, one to a file, each with the class of its result.

A verb checks its options, claims its output files and asks a package below for a plain record. The result's class
holds that as `_record`, and hands it to `report` to be rendered.
"""
