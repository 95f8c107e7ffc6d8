"""From text to tokens, in NumPy."""
