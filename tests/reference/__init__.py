"""The slow twin: vLLM one block and one step at a time, sharing no logic with the kernels."""
