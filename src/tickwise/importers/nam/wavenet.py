"""The WaveNet architecture: arrays of dilated layers, whose results add up in a head."""

from dataclasses import dataclass

from tickwise.importers.nam.fields import Field, Weights
from tickwise.importers.nam.layers import Convolution, activated, channels, name_layer
from tickwise.ops.array import Array
from tickwise.ops.composites.elementwise import pointwise as p
from tickwise.ops.composites.indexing.shapes import chunk


def wavenet(config: Field, weights: Weights, x: Array, condition: Array, slim: float) -> Array:
    fields = config.get("layers").items()
    arrays = [_LayerArray.of(field, slim) for field in fields]
    head, full_inputs, full_head = None, channels(x), 0
    for array, following in zip(arrays, [*arrays[1:], None], strict=True):
        array.field.get("input_size").require(full_inputs, "the channels that it gets")
        array.field.get("condition_size").require(channels(condition), "those of the condition")
        if full_head and full_head != array.skips:
            raise array.field.get("channels").wrong(f"a head of {full_head} channels, as before it")
        name_layer(array.field, ".rechannel")
        x = Convolution.read(weights, full_inputs, array.width, bias=False)(x, array.kept_width)
        x, head = array.layers(weights, x, condition, head)
        full_inputs, rechannel = array.width, array.head(weights)
        name_layer(array.field, ".head")
        full_head, kept = len(rechannel[0].kernel), following.kept_skips if following else None
        head = rechannel[0](head, kept, rechannel[1])
    assert head is not None
    stack = [*_head_layers(config, weights, full_head)]
    name_layer(config, ".head")
    y: Array = head * weights.take(1).item()
    for convolution in stack:
        y = convolution(activated(y, config.get("head").get("activation")))
    return y


def _head_layers(config: Field, weights: Weights, inputs: int) -> list[Convolution]:
    if not config.has("head"):
        return []
    head = config.get("head")
    head.get("in_channels", inputs).require(inputs, "the size of the last array's head")
    taps = [item.size() for item in head.get("kernel_sizes").items()]
    hidden, outputs = head.get("channels").size(), head.get("out_channels").size()
    widths = [inputs, *[hidden] * (len(taps) - 1), outputs]
    return [
        Convolution.read(weights, widths[at], widths[at + 1], bias=True, taps=size)
        for at, size in enumerate(taps)
    ]


def _kept_width(field: Field, width: int, slim: float) -> int:
    if not field.has("slimmable") or not field.get("slimmable").get("method", "").value:
        return width
    options = field.get("slimmable")
    options.get("method").choice("slice_channels_uniform")
    if not options.get("kwargs", {}).has("allowed_channels"):
        return min(int(slim * width) + 1, width)
    allowed = options.get("kwargs").get("allowed_channels").items()
    allowed[-1].require(width, "the full size")
    chosen = allowed[min(int(slim * len(allowed)), len(allowed) - 1)]
    if chosen.size() > width:
        raise chosen.wrong(f"at most {width} channels")
    return chosen.size()


@dataclass(frozen=True)
class _LayerArray:
    """Sizes that are `kept` are those of a slimmed model. The others say how weights are stored."""

    field: Field
    width: int
    kept_width: int
    bottleneck: int
    residual: Field | None  # the options of each of the two 1x1 layers, if it is there
    skip: Field | None

    @classmethod
    def of(cls, field: Field, slim: float) -> "_LayerArray":
        width = field.get("channels").size()
        residual, skip = (
            options if options.get("active").flag() else None
            for options in (
                field.get("layer1x1", {"active": True}),
                field.get("head1x1", {"active": False}),
            )
        )
        bottleneck = field.get("bottleneck", width)
        if residual is None:
            bottleneck.require(width, "as `channels` is where there is no layer1x1")
        return cls(field, width, _kept_width(field, width, slim), bottleneck.size(), residual, skip)

    @property
    def kept_bottleneck(self) -> int:
        return max(1, self.bottleneck * self.kept_width // self.width)

    @property
    def skips(self) -> int:
        return self.skip.get("out_channels").size() if self.skip else self.bottleneck

    @property
    def kept_skips(self) -> int:
        return self.skips if self.skip else self.kept_bottleneck

    def head(self, weights: Weights) -> tuple[Convolution, int]:
        """With its dilation."""
        if not self.field.has("head"):
            size, bias = self.field.get("head_size").size(), self.field.get("head_bias").flag()
            return Convolution.read(weights, self.skips, size, bias=bias), 1
        head = self.field.get("head")
        size, bias = head.get("out_channels").size(), head.get("bias").flag()
        taps, dilation = head.get("kernel_size").size(), head.get("head_dilation", 1).size()
        return Convolution.read(weights, self.skips, size, bias=bias, taps=taps), dilation

    def layers(
        self, weights: Weights, x: Array, condition: Array, head: Array | None
    ) -> tuple[Array, Array]:
        field, dilations = self.field, self.field.get("dilations").items()
        if field.has("kernel_size") and field.has("kernel_sizes"):
            raise field.get("kernel_sizes").wrong("none, since `kernel_size` is given")
        older_mode = "gated" if field.get("gated", False).flag() else "none"
        options = (
            field.get("kernel_sizes" if field.has("kernel_sizes") else "kernel_size"),
            field.get("gating_mode", older_mode),
            field.get("activation"),
            field.get("secondary_activation", "Sigmoid")
            if field.has("gating_mode")
            else Field("Sigmoid"),
        )
        rows = zip(dilations, *(each.per_layer(len(dilations)) for each in options), strict=True)
        for index, (dilation, taps, gating, *activations) in enumerate(rows):
            name_layer(field, f".{index}")
            mode = gating.choice("none", "gated", "blended")
            layer = _Layer(self, weights, condition, taps.size(), mode)
            x, skip = layer(x, dilation.size(), *activations)
            head = skip if head is None else head + skip
        assert head is not None
        return x, head


class _Layer:
    def __init__(
        self, array: _LayerArray, weights: Weights, condition: Array, taps: int, mode: str
    ) -> None:
        """Reads its weights, in their order."""
        self._array, self._condition, self._mode = array, condition, mode
        field, width, narrow, given = (
            array.field,
            array.width,
            array.bottleneck,
            channels(condition),
        )
        inner = narrow * (1 if mode == "none" else 2)

        def read(
            inputs: int, outputs: int, groups: Field, bias: bool = True, taps: int = 1
        ) -> Convolution:
            if groups.size() > 1 and array.kept_width < width:
                raise groups.wrong("1, since a layer in groups cannot be slimmed")
            return Convolution.read(weights, inputs, outputs, bias=bias, taps=taps, groups=groups)

        self._conv = read(width, inner, field.get("groups_input", 1), taps=taps)
        self._mixin = read(given, inner, field.get("groups_input_mixin", 1), bias=False)
        self._residual = array.residual and read(narrow, width, array.residual.get("groups", 1))
        self._skip = array.skip and read(narrow, array.skips, array.skip.get("groups", 1))
        modulated = {
            "conv_pre": width,
            "conv_post": inner,
            "input_mixin_pre": given,
            "input_mixin_post": inner,
            "activation_pre": inner,
            "activation_post": narrow,
            "layer1x1_post": width if array.residual else 0,
            "head1x1_post": array.skips if array.skip else 0,
        }
        self._films: dict[str, tuple[Convolution, bool]] = {}
        for name, size in modulated.items():
            film = field.get(f"{name}_film", False)
            if film.value is not False and film.get("active", True).flag():
                if not size:
                    raise film.wrong("none, since the layer that it follows is not active")
                shifts = film.get("shift", True).flag()
                self._films[name] = read(given, size * (1 + shifts), film.get("groups", 1)), shifts

    def _film(self, name: str, x: Array) -> Array:
        if name not in self._films:
            return x
        convolution, shifts = self._films[name]
        terms = convolution(self._condition, channels(x) * (1 + shifts))
        if not shifts:
            return p.mul(x, terms)
        scale, shift = chunk(terms, 2, 1)
        return p.add(x * scale, shift)

    def __call__(self, x: Array, dilation: int, first: Field, second: Field) -> tuple[Array, Array]:
        """What the next layer gets, and what the head gets."""
        array, film = self._array, self._film
        inner = array.kept_bottleneck * (1 if self._mode == "none" else 2)
        z = film("conv_post", self._conv(film("conv_pre", x), inner, dilation))
        mixed = self._mixin(film("input_mixin_pre", self._condition), inner)
        z = film("activation_pre", z + film("input_mixin_post", mixed))
        if self._mode == "none":
            z = activated(z, first)
        else:
            value, gate = chunk(z, 2, 1)
            gate = activated(gate, second)
            z = activated(value, first) * gate
            z = z + (1 - gate) * value if self._mode == "blended" else z
        z = film("activation_post", z)
        skip = film("head1x1_post", self._skip(z)) if self._skip else z
        if not self._residual:
            return x, skip
        change = self._residual(z, array.kept_width)
        # NeuralAmpModelerCore reads the weights of this FiLM in every mode, and uses them in one.
        return x + (film("layer1x1_post", change) if self._mode == "blended" else change), skip
