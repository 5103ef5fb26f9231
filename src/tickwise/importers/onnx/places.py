"""How errors and reports name a node."""

import re
from pathlib import PurePath

import onnx

from tickwise.errors import Blocker, Refusal


def plain(name: object) -> str:
    """Names come from the file, and end up in the comments of generated C."""
    return re.sub(r"[^A-Za-z0-9_./:-]", "_", str(name))[:200]


def label(node: onnx.NodeProto) -> str:
    return plain(node.name or next(iter(node.output), node.op_type))


def _note(node: onnx.NodeProto, key: str) -> str:
    return next((str(entry.value) for entry in node.metadata_props if entry.key == key), "")


def module_path(node: onnx.NodeProto) -> str:
    """Its PyTorch module, where the exporter recorded that; else its own name."""
    scopes = re.findall(r"'([^']*)'", _note(node, "pkg.torch.onnx.name_scopes"))[:-1]
    if scopes and scopes[-1]:
        return plain(scopes[-1])
    name = label(node)
    return name.rpartition("/")[0].strip("/") or name


def blocker(node: onnx.NodeProto, refusal: Refusal) -> Blocker:
    frames = re.findall(
        r'File "(.*)", line (\d+).*\n {4}(.*)', _note(node, "pkg.torch.onnx.stack_trace")
    )
    lines = [
        f"{PurePath(file).name}:{line} `{code.strip()}`"
        for file, line, code in frames
        if "torch" not in PurePath(file).parts
    ]
    module = module_path(node)
    detail = [plain(node.op_type), *[f"in {module}"] * (module not in label(node)), *lines[-1:]]
    return Blocker(f"node `{label(node)}`", ", ".join(detail), refusal)
