"""The reference model of SGLang: one page and one step at a time, sharing no logic with the kernels."""
