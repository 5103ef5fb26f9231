"""PyTorch models of the `.nam` architectures, which write their own files."""

import json

import torch
import torch.nn.functional as F
from torch import nn

ACTIVATIONS = {
    "Tanh": torch.tanh,
    "Hardtanh": F.hardtanh,
    "ReLU": F.relu,
    "LeakyReLU": F.leaky_relu,
    "Sigmoid": torch.sigmoid,
    "SiLU": F.silu,
    "Hardswish": F.hardswish,
    "Softsign": F.softsign,
}


class Causal(nn.Conv1d):
    def forward(self, x):
        return super().forward(F.pad(x, ((self.kernel_size[0] - 1) * self.dilation[0], 0)))


class Film(nn.Conv1d):
    def forward(self, x, condition):
        terms = super().forward(condition)
        shift = terms[:, x.shape[1] :] if terms.shape != x.shape else 0
        return x * terms[:, : x.shape[1]] + shift


class Layer(nn.Module):
    """Its parts are made in the order in which a file stores them."""

    def __init__(self, config, taps, dilation, mode):
        super().__init__()
        self.mode, self.activation = mode, ACTIVATIONS[config["activation"]]
        width, given = config["channels"], config["condition_size"]
        narrow = config.get("bottleneck", width)
        inner, groups = narrow * (1 + (mode != "none")), config.get("groups_input", 1)
        self.conv = Causal(width, inner, taps, dilation=dilation, groups=groups)
        self.mixin = Causal(given, inner, 1, bias=False)
        self.residual = Causal(narrow, width, 1)
        skips = config.get("head1x1", {}).get("out_channels")
        self.skip = Causal(narrow, skips, 1) if skips else nn.Identity()
        names = "conv_pre conv_post input_mixin_pre input_mixin_post activation_pre activation_post"
        sizes = [width, inner, given, inner, inner, narrow, width, skips]
        self.films = nn.ModuleDict()
        for name, size in zip(
            [*names.split(), "layer1x1_post", "head1x1_post"], sizes, strict=True
        ):
            if options := config.get(f"{name}_film"):
                self.films[name] = Film(given, size * (1 + options["shift"]), 1)

    def forward(self, x, condition):
        def film(name, value):
            return self.films[name](value, condition) if name in self.films else value

        mixed = film("input_mixin_post", self.mixin(film("input_mixin_pre", condition)))
        z = film("activation_pre", film("conv_post", self.conv(film("conv_pre", x))) + mixed)
        if self.mode == "none":
            z = self.activation(z)
        else:
            value, gate = z.chunk(2, 1)
            rest = value if self.mode == "blended" else torch.zeros_like(value)
            z = torch.lerp(rest, self.activation(value), gate.sigmoid())
        z = film("activation_post", z)
        change = self.residual(z)
        change = film("layer1x1_post", change) if self.mode == "blended" else change
        return x + change, film("head1x1_post", self.skip(z))


class WaveNet(nn.Module):
    def __init__(self, *arrays, head=None, condition=None):
        super().__init__()
        self.config = {"layers": arrays, "head": head, "head_scale": 0.5}
        self.config["condition_dsp"] = condition and condition.content()
        self.condition, self.arrays = [condition or nn.Identity()], nn.ModuleList()
        for config in arrays:
            count, width = len(config["dilations"]), config["channels"]
            taps = config.get("kernel_sizes") or [config["kernel_size"]] * count
            modes = config.get("gating_mode", ["gated" if config.get("gated") else "none"] * count)
            end = config.get("head") or {
                "out_channels": config["head_size"],
                "kernel_size": 1,
                "bias": config["head_bias"],
            }
            skips = config.get("head1x1", {}).get("out_channels", config.get("bottleneck", width))
            parts = [Causal(config["input_size"], width, 1, bias=False)]
            parts += [
                Layer(config, *row) for row in zip(taps, config["dilations"], modes, strict=True)
            ]
            parts += [Causal(skips, end["out_channels"], end["kernel_size"], bias=end["bias"])]
            self.arrays.append(nn.ModuleList(parts))
        self.head = nn.Sequential()
        if head:
            first, second = head["kernel_sizes"]
            self.head.extend([nn.ReLU(), Causal(end["out_channels"], head["channels"], first)])
            self.head.extend([nn.ReLU(), Causal(head["channels"], head["out_channels"], second)])

    def forward(self, x):
        condition, total = self.condition[0](x), 0
        for rechannel, *layers, end in self.arrays:
            x = rechannel(x)
            for layer in layers:
                x, skip = layer(x, condition)
                total = total + skip
            total = end(total)
        return self.head(total * 0.5)

    def content(self):
        return content("WaveNet", self.config, *self.parameters(), torch.tensor(0.5))


def array(inputs, width, outputs, **more):
    """The config of an array of layers, in the form of the oldest files."""
    sizes = {"input_size": inputs, "condition_size": 1, "channels": width, "head_size": outputs}
    usual = {"kernel_size": 3, "dilations": [1, 2, 9], "activation": "Tanh", "head_bias": True}
    return {key: x for key, x in (sizes | usual | more).items() if x is not None}


def content(architecture, config, *weights):
    flat = [value for each in weights for value in each.flatten().tolist()]
    about = {"version": "0.5.4", "architecture": architecture, "sample_rate": 48000.0}
    return about | {"config": config, "weights": flat}


def written(folder, content, name="amp.nam"):
    (folder / name).write_text(json.dumps(content))
    return folder / name
