"""Writes a machine as an ONNX model, for other runtimes."""
