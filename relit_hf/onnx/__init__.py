"""Exporting an adapter to ONNX."""
