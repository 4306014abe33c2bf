"""vLLM: the paged pool, its host tiers and its scheduler."""
