"""The head readouts, `residual` and `direct`: the block runs after the backbone and writes to the head's input."""
