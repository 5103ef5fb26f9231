"""Names the files that PyTorch saves, which tickwise does not read, and the way out for each."""

import os
import zipfile

FROM_TORCHSCRIPT = (
    "compile the `nn.Module` that it was made from, or the ONNX file from `torch.onnx.export("
    "scripted, example, path, dynamo=False, input_names=['x'], dynamic_axes={'x': [time_dim]})`"
)
_BY_ENTRY = {
    "constants.pkl": f"a TorchScript file. Fix: {FROM_TORCHSCRIPT}",
    "archive_format": "an exported program. Fix: pass `torch.export.load(path)` to `tw.compile`",
    "data.pkl": "a PyTorch checkpoint. Fix: load it into its `nn.Module`, and compile that",
}


def described(path: str | os.PathLike[str]) -> str | None:
    """What it is and what to do, or None for any other file."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.partition("/")[2] for name in archive.namelist()}
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return None
    return next((f"it is {text}" for entry, text in _BY_ENTRY.items() if entry in names), None)
