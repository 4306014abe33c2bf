"""The paged scheduler: block tables over one pool, a host pool and a connector. It mirrors vLLM 0.35."""
