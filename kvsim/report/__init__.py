"""Renders the plain records of `studies` and `validation`. It simulates nothing.

`text` writes for the terminal, `html` lays out a `page`, `figures` draws its charts, and `export` writes data files.
"""
