"""Running an exported adapter on ONNX Runtime. Nothing here needs PyTorch or Transformers."""
