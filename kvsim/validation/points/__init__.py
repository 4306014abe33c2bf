"""Reads measured points. `base` has the contract, each format has a module, and `read.READERS` lists them."""
