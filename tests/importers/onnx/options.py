"""Checks a window or a Resize with random options against ONNX Runtime."""

import random
import tempfile
from pathlib import Path

from tests.importers.onnx.cases import case
from tests.importers.onnx.files import assert_streams_like_runtime


def random_window(choices):
    """A convolution or a pool in one or two dimensions, with time on either."""
    op = choices.choice(["Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool"])
    sizes = choices.choice([["T"], ["T", 9], [10, "T"]])
    kernel, strides = ([choices.randint(1, most) for _ in sizes] for most in (4, 3))
    options, constants = {"kernel_shape": kernel, "strides": strides}, {}
    if choices.random() < 0.7:
        options["pads"] = [choices.randrange(taps) for taps in kernel * 2]
        options["dilations"] = [choices.choice([1, 1, 2]) for _ in sizes]
    else:
        options["auto_pad"] = choices.choice(['"VALID"', '"SAME_UPPER"', '"SAME_LOWER"'])
        # Otherwise the left pad follows the length, or the pads are negative.
        options["strides"] = [
            1 if n == "T" else min(2, k) for n, k in zip(sizes, kernel, strict=True)
        ]
    if op.startswith("Conv"):
        options["group"] = choices.choice([1, 2, 4])
        constants = {"w": (4, 4 // options["group"], *kernel), "b": (4,)}
    elif "pads" in options:
        options["ceil_mode"] = choices.randint(0, 1)
    if op == "ConvTranspose" and "pads" in options:
        options["output_padding"] = [choices.randrange(step) for step in strides]
    if op == "AveragePool":
        options["count_include_pad"] = choices.randint(0, 1)
    return op, options, sizes, constants


def random_resize(choices):
    mode = choices.choice(["nearest", "linear"])
    placement = choices.choice(["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"])
    rounding = choices.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
    in_time = 1.0 if placement == "align_corners" else choices.choice([1.0, 2.0, 4.0, 0.5, 0.25])
    options = {
        "mode": f'"{mode}"',
        "coordinate_transformation_mode": f'"{placement}"',
        "nearest_mode": f'"{rounding}"',
    }
    scales = [1.0, 1.0, in_time, choices.choice([1.0, 1.7, 3.0, 0.6])]
    return "Resize", options, ["T", 9], {"roi": [0.0] * 8, "scales": scales}


def check_options(seed):
    choices = random.Random(seed)
    op, options, sizes, constants = (random_window if seed % 4 else random_resize)(choices)
    attributes = ", ".join(f"{name} = {value}" for name, value in options.items())
    body = f"y = {op}<{attributes}>({', '.join(['x', *constants])})"
    print(body, sizes)
    model = case(body, f"float[1, 4, {', '.join(map(str, sizes))}] x", opset=22, **constants)
    with tempfile.TemporaryDirectory() as folder:
        assert_streams_like_runtime(model, Path(folder), backend="torch")
