"""The numba kernels behind kvsim. Everything here is private: use the `kvsim` package."""

__all__: list[str] = []
