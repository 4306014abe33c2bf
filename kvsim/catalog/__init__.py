"""Models and GPUs as data: their shapes, sizes and peaks, and how to find one by name or in a file.

What is particular to one model or family belongs in the TOML files here. Nothing here knows an engine.
"""
