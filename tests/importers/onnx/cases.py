"""Small graphs in ONNX's text format. Unless a case says otherwise, `x` is [1, 4, T]."""

import numpy as np

from tests.importers.onnx.files import parsed

END = 2**63 - 1
FRAMES = "float[1, T, 4] x"
STEPS = "float[T, 2, 3] x"
IMAGE = "float[1, 4, T, 6] x"
TIME = "shape = Shape(x) n = Gather(shape, two)"
NUMBERS = {"zero": 0, "one": 1, "two": 2, "three": 3, "first": [0], "second": [1], "last": [-1]}


def case(body, *arguments, **options):
    used = {name: value for name, value in NUMBERS.items() if name in body}
    return parsed(body, *arguments, **used, **options)


def summed(*ops, source="x"):
    """Each op on `source`, in one graph."""
    calls = [f"y{i} = {op if op.endswith(')') else f'{op}({source})'}" for i, op in enumerate(ops)]
    return f"{' '.join(calls)} y = Concat<axis = 1>({', '.join(f'y{i}' for i in range(len(ops)))})"


def recurrent(op, options, directions=1, inputs=STEPS, states="", before="", **more):
    rows = 5 * {"RNN": 1, "GRU": 3, "LSTM": 4}[op]
    shapes = {"w": (directions, rows, 3), "r": (directions, rows, 5), "b": (directions, 2 * rows)}
    source, outputs = ("s", "y, h") if before else ("x", "y")
    body = f"{before} {outputs} = {op}<hidden_size = 5{options}>({source}, w, r, b{states})"
    return case(body, inputs, outputs, **shapes, **more)


def attention(mask, **constants):
    """As the exporters spell it out, with `age` the distance from each query back to each key."""
    body = f"""
        shape = Shape(x) n = Gather(shape, one) at = Range(zero, n, one)
        column = Unsqueeze(at, second) age = Sub(column, at)
        k = Transpose<perm = [0, 2, 1]>(x) scores = MatMul(x, k) {mask}
        weights = Softmax<axis = -1>(masked) y = MatMul(weights, x)"""
    return case(body, FRAMES, low=-np.inf, **constants)


BAND = "a = GreaterOrEqual(age, zero) b = Less(age, three) seen = And(a, b)"

CASES = {
    "activations": case(
        summed(
            *"Relu Sigmoid Tanh Erf Softplus Softsign Mish HardSwish HardSigmoid Selu Gelu".split(),
            *("Elu<alpha = 0.5>", "Celu<alpha = 2.0>", "LeakyRelu", "ThresholdedRelu<alpha = 0.2>"),
            *('Gelu<approximate = "tanh">', "Shrink<lambd = 0.4, bias = 0.1>", "PRelu(x, slope)"),
            *("Clip(x, low, high)", 'Clip(x, "", high)', "Dropout", "Identity"),
        ),
        slope=(4, 1),
        low=-0.5,
        high=0.25,
    ),
    "functions": case(
        "a = Abs(x) p = Add(a, half) "
        + summed(
            *"Neg Sqrt Log Exp Reciprocal Sin Cos Atan Floor Ceil Round Sign".split(),
            *("Pow(p, x)", "Pow(x, two)", "Pow(p, half)", "Mod<fmod = 1>(x, p)", "Div(x, p)"),
            *("Max(x, p, half)", "Min(x, half)", "Sum(x, p, a)", "Mean(x, p)"),
            source="p",
        ),
        half=0.5,
    ),
    "integers": case(
        "i = Sub(x, one) j = Mul(i, five) "
        + summed("Div(j, two)", "Mod(j, three)", "Mod<fmod = 1>(j, three)", "Clip(j, zero, two)"),
        "int64[1, 4, T] x",
        five=5,
    ),
    "logic": case(
        """a = Less(x, half) b = GreaterOrEqual(x, low) c = Xor(a, b) r = Sqrt(x) d = IsNaN(r)
        e = Or(c, d) f = Not(e) g = CastLike(a, x) y = Where(f, x, g)""",
        half=0.5,
        low=-1.0,
    ),
    "not a number": case("r = Sqrt(x) " + summed("Sign", "Relu", "Abs", "Max(r, x)", source="r")),
    "reductions": case(
        summed(
            *(f"Reduce{how}(x, second)" for how in "Sum Mean Max Min L1 L2 Prod".split()),
            *("ReduceSumSquare(x, second)", "ReduceLogSumExp(x, second)", "CumSum(x, two)"),
            *("Softmax<axis = 1>", "LogSoftmax<axis = 1>", "LpNormalization<axis = 1>"),
            *("CumSum<exclusive = 1>(x, two)", "CumSum<exclusive = 1, reverse = 1>(x, one)"),
            "ReduceSum<noop_with_empty_axes = 1>",
        )
    ),
    "indices of extremes": case(
        "r = Round(x) "
        + summed("ArgMax<axis = 1>(r)", "ArgMin<axis = 1, select_last_index = 1>(r)")
    ),
    "opset 11": case(
        """u = Unsqueeze<axes = [3]>(x) a, b = Split<axis = 2, split = [1, 3]>(u)
        s = Softmax<axis = 2>(b) m = ReduceSum<axes = [2]>(a) p = Mul(s, m)
        y = Squeeze<axes = [3]>(p)""",
        FRAMES,
        opset=11,
    ),
    "norms": case(
        """v = Abs(w) a = BatchNormalization(x, w, b, b, v) c = InstanceNormalization(a, w, b)
        d = GroupNormalization<num_groups = 2>(c, w, b) e = LayerNormalization<axis = 1>(d, s, s)
        f = RMSNormalization(e, s) g = GlobalAveragePool(f) h = GlobalMaxPool(x) y = Add(g, h)""",
        "float[T, 4, 6] x",
        opset=23,
        w=(4,),
        b=(4,),
        s=(6,),
    ),
    "products": case(
        """a = MatMul(x, w) f = Flatten<axis = 2>(a)
        g = Gemm<transB = 1, alpha = 0.5, beta = 2.0>(f, v, b)
        y = Einsum<equation = "ti,oi->ot">(g, u)""",
        FRAMES,
        w=(4, 5),
        v=(3, 5),
        b=(3,),
        u=(2, 3),
    ),
    "slices": case(
        """a = Slice(x, starts, ends, axes, steps) b, c = Split<axis = 1, num_outputs = 2>(a)
        none = Slice(b, second, second, second) y = Concat<axis = 1>(c, none, b)""",
        starts=[-1, 2],
        ends=[-END, -1],
        axes=[1, 2],
        steps=[-1, 2],
    ),
    "sequences": case(
        """parts = SplitToSequence<axis = 1, keepdims = 0>(x) a = SequenceAt(parts, two)
        more = SequenceInsert(parts, a, zero)
        y = ConcatFromSequence<axis = 1, new_axis = 1>(more)"""
    ),
    "repeats": case(
        """u = Unsqueeze(x, last) e = Expand(u, wide) t = Tile(e, times) y = Reshape(t, flat)""",
        wide=[2, 1, 1, 2],
        times=[1, 2, 1, 1],
        flat=[0, 0, -1],
    ),
    "blocks": case(
        """a = DepthToSpace<blocksize = 2>(x) b = DepthToSpace<blocksize = 2, mode = "CRD">(x)
        c = Concat<axis = 1>(a, b) y = SpaceToDepth<blocksize = 2>(c)""",
        IMAGE,
    ),
    "pads": case(
        """a = Pad(x, sides, half) b = Pad<mode = "reflect">(a, sides)
        c = Pad<mode = "edge">(b, sides) d = Pad<mode = "wrap">(c, pair, "", second)
        y = Pad(d, crop)""",
        sides=[0, 1, 2, 0, 2, 1],
        pair=[1, 2],
        crop=[0, -1, -2, 0, 0, 3],
        half=0.5,
    ),
    "look-ups": case(
        """i = Sub(x, one) a = Gather(table, i) b = Gather<axis = 2>(a, picks)
        c = OneHot(i, three, marks) j = ArgMax<axis = 2>(a) d = GatherElements<axis = 2>(a, j)
        y = Concat<axis = 2>(b, c, d)""",
        "int64[1, T] x",
        table=(3, 5),
        picks=[4, -2, 0],
        marks=[-1.0, 2.0],
    ),
    "scatter": case(
        "a = GatherND(x, at) b = Tanh(a) y = ScatterND(x, to, b)",
        "float[2, 3, T] x",
        at=[[0, 1], [1, -1]],
        to=[[1, 0], [0, 2]],
    ),
    "scatter at computed indices": case(
        """i = ArgMax<axis = 1>(x) top = GatherElements<axis = 1>(x, i) low = Neg(top)
        a = ScatterElements<axis = 1>(x, i, low) b = Gather(a, picks)
        y = ScatterND<reduction = "add">(a, to, b)""",
        "float[2, 3, T] x",
        picks=[0, 1],
        to=[[1], [-1]],
    ),
    "frames by index": case(
        f"""{TIME} stop = Sub(n, three) at = Range(zero, stop, two) column = Unsqueeze(at, last)
        index = Add(column, taps) y = Gather<axis = 2>(x, index)""",
        taps=[3, 0, 1],
    ),
    "first frames": case(
        "a = Slice(x, first, second, last) b = Tile(a, times) y = Concat<axis = 2>(b, x)",
        times=[1, 1, 3],
    ),
    "padding by float arithmetic": case(
        f"""{TIME} f = Cast<to = 1>(n) q = Div(f, stride) c = Ceil(q) i = Cast<to = 7>(c)
        whole = Mul(i, three) extra = Sub(whole, n) u = Unsqueeze(extra, first)
        pads = Concat<axis = 0>(zeros, u) p = Pad(x, pads) y = Conv<strides = [3]>(p, w)""",
        stride=3.0,
        zeros=[0] * 5,
        w=(2, 4, 3),
    ),
    "padding by a condition": case(
        f"""{TIME} rest = Mod(n, three) even = Equal(rest, zero) gap = Sub(three, rest)
        extra = Where(even, zero, gap) u = Unsqueeze(extra, first) pads = Concat<axis = 0>(zeros, u)
        p = Pad(x, pads) y = Reshape(p, folded)""",
        zeros=[0] * 5,
        folded=[4, -1, 3],
    ),
    "crop to a length": case(
        f"""{TIME} stop = Unsqueeze(n, first) up = ConvTranspose(x, w)
        kept = Slice(up, first, stop, last) y = Add(x, kept)""",
        w=(4, 4, 3),
    ),
    "positions": case(
        f"""{TIME} stop = Unsqueeze(n, first) table = Slice(stored, first, stop, last)
        f = Cast<to = 1>(n) at = Range(start, f, step) s = Sin(at) y = Sum(x, table, s)""",
        stored=(4, 30),
        start=0.0,
        step=1.0,
    ),
    "if": case(
        f"""{TIME} c = Gather(shape, one) wide = Greater(c, two) y = If(wide) <
            then_branch = a () => (t) {{ long = Greater(n, zero) t = If(long) <
                then_branch = c () => (u) {{ u = Tanh(x) }},
                else_branch = d () => (v) {{ v = Relu(x) }}> }},
            else_branch = b () => (e) {{ e = ReduceMean(x) }}>"""
    ),
    "local functions": case(
        "a = local.leaky<slope = 0.3>(x) y = local.leaky(a)",
        after="""<domain: "local", opset_import: ["" : 21]>
        leaky <slope: float = 0.5> (i) => (o) { o = LeakyRelu<alpha: float = @slope>(i) }""",
    ),
    "fixed input": case("a = Tanh(g) y = Mul(x, a)", "float[1, 4, T] x, float[4, 1] g"),
    "two outputs": case("y = Relu(x) z = Conv(x, w)", outputs="y, z", w=(2, 4, 3)),
    "stored as integers": case(
        "w = DequantizeLinear(stored, scale) y = Conv(x, w)",
        stored=np.arange(24, dtype=np.int8).reshape(2, 4, 3),
        scale=0.1,
    ),
    "rnn": recurrent("RNN", ', activations = ["Relu"]'),
    "gru": recurrent("GRU", ", linear_before_reset = 1"),
    "gru that resets first": recurrent("GRU", ""),
    "lstm": recurrent(
        "LSTM", "", inputs=f"{STEPS}, float[1, 2, 5] h0", states=', "", h0, c0', c0=(1, 2, 5)
    ),
    **{
        f"{direction} lstm over frequency": recurrent(
            "LSTM",
            f', direction = "{direction}"',
            directions,
            before="s = Transpose<perm = [1, 0, 2]>(x)",
        )
        for direction, directions in (("reverse", 1), ("bidirectional", 2))
    },
    "stft": case(
        "w = HannWindow(size) y = STFT(x, three, w)", "float[1, T, 1] x", size=np.array(8)
    ),
    "dft": case(
        """z = DFT<onesided = 1>(x, eight) u = DFT<inverse = 1>(z) y = DFT(u)""",
        "float[T, 6, 1] x",
        eight=8,
    ),
    "overlap-add": case(
        f"""{TIME} twice = Mul(n, two) size = Add(twice, two) u = Unsqueeze(size, first)
        image = Concat<axis = 0>(second, u) y = Col2Im<strides = [1, 2]>(x, image, block)""",
        block=[1, 4],
    ),
    "attention by where": attention(f"{BAND} masked = Where(seen, scores, low)"),
    "attention in chunks": attention(
        """rows = Div(column, three) keys = Div(at, three) gap = Sub(rows, keys)
        a = GreaterOrEqual(gap, zero) b = Less(gap, two) seen = And(a, b)
        bias = Where(seen, none, low) masked = Add(scores, bias)""",
        none=0.0,
    ),
    "attention with a bias of keys": attention(
        f"""{BAND} f = Cast<to = 1>(at) biased = Sub(scores, f)
        masked = Where(seen, biased, low)"""
    ),
    "attention with relative positions": attention(
        f"""{BAND} top = Sub(n, one) bottom = Neg(n) ages = Range(top, bottom, down)
        f = Cast<to = 1>(ages) angles = Mul(f, rates) table = Sin(angles) by_age = MatMul(x, table)
        wide = Pad(by_age, left) rows = Unsqueeze(n, first)
        turned = Concat<axis = 0>(second, last, rows)
        a2 = Reshape(wide, turned) b2 = Slice(a2, second, end, second) like = Shape(by_age)
        c2 = Reshape(b2, like) skewed = Slice(c2, first, rows, last) both = Add(scores, skewed)
        masked = Where(seen, both, low)""",
        down=-1,
        rates=(4, 1),
        left=[0, 0, 1, 0, 0, 0],
        end=[END],
    ),
    "mask of padding": case(
        f"{TIME} at = Range(zero, n, one) real = Less(at, n) y = Where(real, x, fill)", fill=9.0
    ),
    "attention op": case(
        """k = Slice(x, first, half, last)
        y = Attention<is_causal = 1, q_num_heads = 2, kv_num_heads = 1>(x, k, k)""",
        FRAMES,
        opset=23,
        half=[2],
    ),
    "rotary op": case(
        """shape = Shape(x) n = Gather(shape, one) at = Range(zero, n, one)
        ids = Unsqueeze(at, first) y = RotaryEmbedding<num_heads = 1>(x, cos, sin, ids)""",
        FRAMES,
        opset=23,
        cos=(40, 2),
        sin=(40, 2),
    ),
}
