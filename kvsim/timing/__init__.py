"""How long a step takes: from a model, a GPU and a layout to the core's `StepCosts`.

`roofline` prices each operation against the GPU's peaks, and `coefficients` says how far real kernels stay below
them. `calibration` holds the fitted values, and `borrowing` decides which of them an unmeasured system gets.
An engine is only a label here.
"""
