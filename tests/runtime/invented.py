"""Well-formed graphs that no importer would make, as a forged file could hold them."""

import math

import numpy as np

from tickwise.ir import BOOL, FLOAT, INDEX, TIME, Tensor, Window, constant, length
from tickwise.ir.model import Model, Port
from tickwise.ops import primitives as p
from tickwise.ops.builder import Builder
from tickwise.ops.primitives.base import PRIMITIVES

SIZES = (1, 1, 2, 3, 5, 8, 17)


def pointwise(name, *operands_and_result):
    return p.framewise(PRIMITIVES[name](), *operands_and_result)


class Inventor:
    """With `defined`, nothing reads outside the signal, so that back ends must agree."""

    def __init__(self, choices, defined):
        self.choices, self.defined, self.pick = choices, defined, choices.choice
        self.values = np.random.default_rng(choices.getrandbits(32))

    def model(self):
        inputs = [Tensor(frames, self.frame(), FLOAT) for frames in (TIME, None)]
        with Builder().active() as builder:
            self.known, y = list(inputs), inputs[0]
            for _ in range(self.choices.randint(2, 7)):
                step = self.pick([self.view, self.window, self.window, *self.computations()])
                y = step(y) if y.frame_size < 400 else self.reduce(y)
                self.known.append(y)
            graph = builder.graph(inputs, [y])
        ports = [Port("x", x.frame, x.dtype, x.frames and 0) for x in (*inputs, y)]
        return Model(graph, tuple(ports[:2]), (ports[2],), (), None, False, None)

    def computations(self):
        return [self.combine, self.dense, self.reduce, self.take, self.attend, self.scan, self.join]

    def frame(self, ranks=(0, 1, 2, 3)):
        return tuple(self.pick(SIZES) for _ in range(self.pick(ranks)))

    def constant(self, frame):
        value = self.values.normal(size=self.pick([frame, frame, ()])).astype(FLOAT)
        return constant(np.broadcast_to(value, frame).copy())

    def operand(self, beside, frame):
        """A constant, or any tensor so far that is static or as long, made to fit."""
        fitting = [x for x in self.known if x.frames in (None, beside.frames)]
        return self.fitted(self.pick([*fitting, self.constant(frame)]), frame)

    def fitted(self, x, frame):
        x, size = p.reshape(x, (x.frame_size,)), math.prod(frame)
        if x.frame_size < size:
            copies = -(-size // x.frame_size)
            x = p.expand(p.reshape(x, (1, *x.frame)), (copies, *x.frame))
            x = p.reshape(x, (x.frame_size,))
        start = self.choices.randint(0, x.frame_size - size)
        return p.reshape(p.slide(x, 1, Window(start=start), size), frame)

    def operands(self, x, *frames):
        """One of them, at least, has the time axis."""
        own = self.choices.randrange(len(frames))
        return [self.fitted(x, f) if i == own else self.operand(x, f) for i, f in enumerate(frames)]

    def integers(self, x):
        steps = pointwise("gt", [x, constant(np.zeros([1] * len(x.frame), FLOAT))], x.frame, BOOL)
        far = [constant(np.full([1] * len(x.frame), self.pick([-1, 0, 1, 2, 2**40]))) for _ in "ab"]
        return pointwise("where", [steps, *far], x.frame, INDEX)

    def view(self, x):
        if not x.frame:
            return p.expand(p.reshape(x, (1,)), self.frame([1]))
        axis, size = self.pick(list(enumerate(x.frame, 1)))
        window = Window(*(self.choices.randint(1, 3) for _ in "abc"), self.pick([0, 1]))
        if window.count(size) > 0 and self.pick([True, False]):
            return p.slide(x, axis, window, window.count(size))
        return p.transpose(x, self.choices.sample(range(1, len(x.frame) + 1), len(x.frame)))

    def window(self, x):
        if x.frame and x.frame[0] < 6 and self.pick([True, False, False]):
            return p.unfold(x)
        fill = self.pick([0.0, 1.5] + [None, "reflect", "replicate"] * (not self.defined))
        geometry = (self.choices.randint(1, 3) for _ in "abc")
        window = Window(*geometry, self.choices.randint(-30, 9), fill)
        frames = (x.frames + self.choices.randint(-9, 30)) // window.stride
        return p.window(x, window, length.maximum(frames, self.pick([0, 0, 7])))

    def combine(self, x):
        other = self.operand(x, tuple(self.pick([1, size]) for size in x.frame))
        return pointwise(self.pick(["add", "mul", "maximum"]), [x, other], x.frame, FLOAT)

    def dense(self, x):
        x = x if x.frame else p.reshape(x, (1,))
        *taps, channels = x.frame[self.choices.randrange(len(x.frame)) :]
        groups = self.pick([n for n in range(1, channels + 1) if channels % n == 0])
        outputs = groups * self.pick(SIZES)
        weight = self.constant((outputs, *taps, channels // groups))
        return p.dense(x, weight, self.constant((outputs,)), groups)

    def reduce(self, x):
        x = x if x.frame else p.reshape(x, (1,))
        other = self.operand(x, tuple(self.pick([1, size]) for size in x.frame))
        axes = self.choices.sample(
            range(1, len(x.frame) + 1), self.choices.randint(1, len(x.frame))
        )
        return p.reduce(self.pick(["sum", "max", "min"]), self.pick([[x], [other, x]]), axes)

    def take(self, x):
        table, index = self.operands(x, self.frame([1, 2, 3]), self.frame([0, 1]))
        return p.take(table, self.integers(index))

    def attend(self, x):
        heads, sharing, features, width, window = self.frame([5])
        shapes = (heads, sharing, features), (window, heads, features), (window, heads, width)
        ends = [constant(np.array(n)) for n in (0, window)]
        if not self.defined:
            ends = [self.integers(self.operand(x, ())) for _ in "ab"]
        return p.attend(*map(self.squashed, self.operands(x, *shapes)), *ends)

    def squashed(self, x):
        return self.pick([x, pointwise("tanh", [x], x.frame, FLOAT)])

    def scan(self, x):
        axis = self.pick([0, 1]) if x.frame else 0
        frame, static = x.frame[axis:], Tensor(None, (), FLOAT)
        first = self.operand(x if axis else static, frame)
        with Builder().active() as builder:
            item, carry = (Tensor(None, frame, FLOAT) for _ in "ab")
            total = pointwise("add", [item, carry], frame, FLOAT)
            turned = self.fitted(self.view(carry), frame) if frame else carry
            result = self.pick([total, total, item, carry, turned, self.constant(frame)])
            body = builder.graph([item, carry], [result, result])
        reverse = bool(axis) and self.pick([True, False])
        return p.scan(body, [x], [first], axis=axis, reverse=reverse)[0]

    def join(self, x):
        x = x if x.frame else p.reshape(x, (1,))
        axis = self.choices.randrange(len(x.frame))
        other = self.operand(x, (*x.frame[:axis], self.pick(SIZES), *x.frame[axis + 1 :]))
        return p.concat(self.pick([[x, other], [other, x, x]]), axis + 1)


class ScanInventor(Inventor):
    """Mostly scans: nested ones, with several carries, captured values and outputs of their own."""

    def computations(self):
        return [self.scan] * 4 + [self.dense]

    def scan(self, x, depth=0):
        """Inside a body there is no time, so a nested scan runs along axis 1."""
        axis = 1 if depth else self.pick([0, 1]) if x.frame else 0
        frame, static = x.frame[axis:], Tensor(None, (), FLOAT)
        firsts = [self.operand(x if axis else static, frame) for _ in range(self.pick([1, 1, 2]))]
        captured = [self.operand(x if axis else static, frame) for _ in range(self.pick([0, 1]))]
        outer = self.known
        with Builder().active() as builder:
            inputs = [Tensor(None, frame, FLOAT) for _ in (x, *firsts, *captured)]
            self.known, (item, carry, *_) = list(inputs), inputs
            total = pointwise("add", [item, carry], frame, FLOAT)
            if frame and depth < 2 and self.pick([True, False]):
                total = self.fitted(self.squashed(self.scan(total, depth + 1)), frame)
            turned = self.fitted(self.view(carry), frame) if frame else carry
            mixed = pointwise("maximum", [total, inputs[-1]], frame, FLOAT)
            values = [total, total, mixed, *inputs, turned, self.constant(frame)]
            carries = [self.pick(values) for _ in firsts]
            outputs = self.pick([carries, [self.pick(values), self.reduce(self.pick(values))]])
            body = builder.graph(inputs, [*carries, *outputs])
        self.known, reverse = outer, bool(axis) and self.pick([True, False])
        return self.pick(p.scan(body, [x], firsts, captured, axis=axis, reverse=reverse))
