"""The benchmark models: ordinary offline PyTorch, with no knowledge of streaming."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def causal(
    cin: int, cout: int, kernel: int, stride: int = 1, dilation: int = 1, groups: int = 1
) -> nn.Module:
    return nn.Sequential(
        nn.ConstantPad1d(((kernel - 1) * dilation + 1 - stride, 0), 0.0),
        nn.Conv1d(cin, cout, kernel, stride, dilation=dilation, groups=groups),
    )


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def tcn(width: int = 64, depth: int = 8, kernel: int = 3) -> nn.Module:
    """Sensor classifier: dilated residual blocks."""
    blocks = [
        Residual(causal(width, width, kernel, dilation=2**i), nn.ReLU(), nn.Conv1d(width, width, 1))
        for i in range(depth)
    ]
    return nn.Sequential(nn.Conv1d(40, width, 1), *blocks, nn.Conv1d(width, 12, 1))


def keyword(width: int = 96, depth: int = 5, kernel: int = 9) -> nn.Module:
    """Keyword spotter: strided stem, depthwise-separable blocks, pooling over a window."""
    blocks = [
        Residual(
            causal(width, width, kernel, groups=width),
            nn.Conv1d(width, width, 1),
            nn.BatchNorm1d(width),
            nn.ReLU(),
        )
        for _ in range(depth)
    ]
    head = [
        nn.ConstantPad1d((24, 0), 0.0),
        nn.AvgPool1d(25, 1),
        nn.Conv1d(width, 12, 1),
        nn.Softmax(dim=1),
    ]
    return nn.Sequential(causal(40, width, 4, stride=2), nn.ReLU(), *blocks, *head)


class Denoiser(nn.Module):
    """Spectral mask estimator: convolution, two GRU layers, sigmoid mask."""

    def __init__(self, bins: int = 161, width: int = 96) -> None:
        super().__init__()
        self.stem = causal(bins, width, 3)
        self.rnn = nn.GRU(width, width, 2, batch_first=True)
        self.mask = nn.Linear(width, bins)

    def forward(self, x: Tensor) -> Tensor:
        h, _ = self.rnn(torch.tanh(self.stem(x)).transpose(1, 2))
        return x * torch.sigmoid(self.mask(h)).transpose(1, 2)


class AmpStack(nn.Module):
    def __init__(self, cin: int, width: int, head: int, depth: int) -> None:
        super().__init__()
        self.enter = nn.Conv1d(cin, width, 1, bias=False)
        self.convs = nn.ModuleList(causal(width, width, 3, dilation=2**i) for i in range(depth))
        self.mixes = nn.ModuleList(nn.Conv1d(1, width, 1, bias=False) for _ in range(depth))
        self.outs = nn.ModuleList(nn.Conv1d(width, width, 1) for _ in range(depth))
        self.head = nn.Conv1d(width, head, 1)

    def forward(self, x: Tensor, audio: Tensor, skip: Tensor | None) -> tuple[Tensor, Tensor]:
        x = self.enter(x)
        for conv, mix, out in zip(self.convs, self.mixes, self.outs, strict=True):
            z = torch.tanh(conv(x) + mix(audio))
            skip = z if skip is None else skip + z
            x = x + out(z)
        return x, self.head(skip)


class Amp(nn.Module):
    """Guitar amplifier: a WaveNet with the dimensions of a standard Neural Amp Modeler capture."""

    def __init__(self, wide: int = 16, narrow: int = 8, depth: int = 10) -> None:
        super().__init__()
        self.first = AmpStack(1, wide, narrow, depth)
        self.second = AmpStack(wide, narrow, 1, depth)

    def forward(self, audio: Tensor) -> Tensor:
        x, skip = self.first(audio, audio, None)
        return self.second(x, audio, skip)[1]


class WindowAttention(nn.Module):
    """Each frame attends to itself and the `window - 1` frames before it."""

    def __init__(self, width: int, heads: int, window: int) -> None:
        super().__init__()
        self.heads, self.window = heads, window
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def project(self, x: Tensor) -> list[Tensor]:
        return [
            t.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for t in self.qkv(self.norm(x)).chunk(3, dim=2)
        ]

    def forward(self, x: Tensor) -> Tensor:
        position = torch.arange(x.shape[1])
        age = position[:, None] - position[None, :]
        y = F.scaled_dot_product_attention(
            *self.project(x), attn_mask=(age >= 0) & (age < self.window)
        )
        return x + self.out(y.transpose(1, 2).flatten(2))


def transformer(width: int = 128, depth: int = 4, heads: int = 4, window: int = 64) -> nn.Module:
    """Sliding-window encoder on (batch, time, feature) input."""
    layers: list[nn.Module] = [nn.Linear(80, width)]
    for _ in range(depth):
        mlp = Residual(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        layers += [WindowAttention(width, heads, window), mlp]
    return nn.Sequential(*layers, nn.Linear(width, 32))


class Upsample(nn.Module):
    def __init__(self, cin: int, cout: int, factor: int) -> None:
        super().__init__()
        self.factor = factor
        self.conv = nn.ConvTranspose1d(cin, cout, 2 * factor, factor)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x)[..., : -self.factor]


def vocoder(width: int = 128, factors: tuple[int, ...] = (8, 5, 4)) -> nn.Module:
    """Codec decoder: each feature frame becomes 160 samples."""
    layers = [causal(80, width, 7)]
    for factor in factors:
        layers += [nn.ELU(), Upsample(width, width // 2, factor)]
        width //= 2
        layers += [
            Residual(
                nn.ELU(), causal(width, width, 3, dilation=d), nn.ELU(), nn.Conv1d(width, width, 1)
            )
            for d in (1, 3, 9)
        ]
    return nn.Sequential(*layers, nn.ELU(), causal(width, 1, 7), nn.Tanh())


def video(widths: tuple[int, ...] = (24, 48, 96)) -> nn.Module:
    """Action recogniser: X3D-style inverted bottlenecks with depthwise 3x3x3 convolutions."""

    def bottleneck(cin: int, cout: int, stride: int) -> list[nn.Module]:
        mid = 2 * cout
        return [
            *(nn.Conv3d(cin, mid, 1, bias=False), nn.BatchNorm3d(mid), nn.ReLU()),
            nn.ConstantPad3d((0, 0, 0, 0, 2, 0), 0.0),
            *(nn.Conv3d(mid, mid, 3, (1, stride, stride), (0, 1, 1), groups=mid), nn.SiLU()),
            *(nn.Conv3d(mid, cout, 1, bias=False), nn.BatchNorm3d(cout)),
        ]

    layers: list[nn.Module] = [nn.Conv3d(3, widths[0], (1, 3, 3), (1, 2, 2), (0, 1, 1)), nn.ReLU()]
    for cin, cout in zip((widths[0], *widths), widths, strict=False):
        layers += [*bottleneck(cin, cout, 2), Residual(*bottleneck(cout, cout, 1))]
    head = [
        nn.AvgPool3d((1, 7, 7)),
        nn.ConstantPad3d((0, 0, 0, 0, 15, 0), 0.0),
        nn.AvgPool3d((16, 1, 1), 1),
    ]
    return nn.Sequential(*layers, *head, nn.Conv3d(widths[-1], 400, 1))


@dataclass(frozen=True)
class Workload:
    make: Callable[[], nn.Module]
    step_shape: tuple[int, ...]  # one step's input; axis 0 counts independent streams
    time_dim: int
    window: int  # frames that a sliding-window baseline recomputes at each step

    @property
    def chunk(self) -> int:
        return self.step_shape[self.time_dim]

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        model = self.make().eval().requires_grad_(False)
        for layer in model.modules():
            if isinstance(layer, (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)):
                layer.running_mean.normal_(0, 0.1)
                layer.running_var.uniform_(0.5, 1.5)
        return model

    def signal(self, frames: int, streams: int | None = None) -> Tensor:
        shape = [streams or self.step_shape[0], *self.step_shape[1:]]
        shape[self.time_dim] = frames
        return torch.randn(shape, generator=torch.Generator().manual_seed(1))


WORKLOADS = {
    "tcn": Workload(tcn, (1, 40, 1), 2, 511),
    "keyword": Workload(keyword, (1, 40, 2), 2, 132),
    "denoiser": Workload(Denoiser, (1, 161, 1), 2, 100),
    "amp": Workload(Amp, (1, 1, 64), 2, 4160),
    "transformer": Workload(transformer, (1, 1, 80), 1, 253),
    "vocoder": Workload(vocoder, (1, 80, 1), 2, 12),
    "video": Workload(video, (1, 3, 1, 112, 112), 2, 28),
    "tcn-256": Workload(tcn, (256, 40, 1), 2, 511),
}

# Too few channels to fill a vector: audio effects that run per sample.
THIN = {
    "amp-nano": Workload(lambda: Amp(4, 2, 10), (1, 1, 64), 2, 4160),
    "pedal": Workload(lambda: Denoiser(1, 20), (1, 1, 64), 2, 4096),
}

# Weights far beyond a core's own cache: 25, 57 and 8 million of them. Then one step of 350 million
# multiply-adds.
LARGE = {
    "speech": Workload(lambda: transformer(512, 12, 8, 128), (1, 4, 80), 1, 1525),
    "language": Workload(lambda: transformer(768, 12, 12, 256), (1, 1, 80), 1, 3061),
    "codec": Workload(lambda: vocoder(768, (8, 5, 4, 2)), (1, 80, 1), 2, 12),
    "camera": Workload(lambda: video((64, 128, 256)), (1, 3, 1, 168, 168), 2, 28),
}


def _normed(cin: int, cout: int, kernel: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(cin, cout, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(cout)]


class BasicBlock(nn.Module):
    def __init__(self, cin: int, cout: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *_normed(cin, cout, 3, stride), nn.ReLU(), *_normed(cout, cout, 3)
        )
        self.skip = nn.Sequential(*(_normed(cin, cout, 1, stride) if stride > 1 else ()))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.skip(x))


def _classifier(width: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000)]


def resnet18() -> nn.Module:
    """The layers of He et al. (2015), on frames that lie along the batch axis."""
    layers = [*_normed(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for cin, cout in ((64, 64), (64, 128), (128, 256), (256, 512)):
        layers += [BasicBlock(cin, cout, cout // cin), BasicBlock(cout, cout, 1)]
    return nn.Sequential(*layers, *_classifier(512))


def mobilenet_v2() -> nn.Module:
    """The layers of Sandler et al. (2018), likewise."""
    layers, cin = [*_normed(3, 32, 3, 2), nn.ReLU6()], 32
    stages = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for cout, blocks, first_stride in stages:
        for stride in (first_stride, *[1] * (blocks - 1)):
            mid = cin if cout < cin else 6 * cin
            block = [*_normed(cin, mid, 1), nn.ReLU6()] if mid != cin else []
            block += [*_normed(mid, mid, 3, stride, mid), nn.ReLU6(), *_normed(mid, cout, 1)]
            layers.append((Residual if cin == cout else nn.Sequential)(*block))
            cin = cout
    return nn.Sequential(*layers, *_normed(cin, 1280, 1), nn.ReLU6(), *_classifier(1280))


# Image models, which see one frame at a time.
FRAMES = {
    "resnet18": Workload(resnet18, (1, 3, 224, 224), 0, 1),
    "mobilenet": Workload(mobilenet_v2, (1, 3, 224, 224), 0, 1),
}

# A room's impulse response: two seconds at 48 kHz.
LONG = {"reverb": Workload(lambda: causal(1, 1, 96_000), (1, 1, 64), 2, 96_064)}
