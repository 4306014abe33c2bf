"""SGLang: a pool for each kind of layer, on the radix scheduler."""
