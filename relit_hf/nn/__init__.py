"""Tensor operations and batch layouts that the blocks share, in plain PyTorch."""
