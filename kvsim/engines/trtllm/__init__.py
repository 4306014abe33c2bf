"""TensorRT-LLM, on the paged scheduler. Its rules follow its source and docs, and no run of it has checked them."""
