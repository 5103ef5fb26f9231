"""What runs a machine: generated C on a CPU, PyTorch ops, or an exported ONNX model."""
