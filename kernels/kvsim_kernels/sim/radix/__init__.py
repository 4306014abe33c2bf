"""SGLang: the radix tree, HiCache and the prefill-first scheduler."""
