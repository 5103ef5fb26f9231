"""Writes a step graph as an ONNX model, for other runtimes."""
