"""The native back end: shape-specialised C, compiled for this CPU and called through ctypes."""
