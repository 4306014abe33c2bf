"""vLLM: one pool of equal blocks, on the paged scheduler."""
