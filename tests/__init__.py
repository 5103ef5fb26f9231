"""The folders mirror the source; `models` tests whole models, and `manual` the pages.

Each is a package, so that those called `torch`, `onnx` or `continual` hide no real one. No test
module imports another: cases and checks lie beside their tests, or in `support` if folders share
them. The long runs in `tools` use the same checks.
"""
