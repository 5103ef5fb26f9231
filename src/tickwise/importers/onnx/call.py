"""One node with its operands, checked against the op's schema, as a lowering sees it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import onnx

from tickwise.errors import CaptureError, Refusal, not_streamable, unsupported
from tickwise.importers.onnx.file import MOST_ELEMENTS, File, Invalid, dtype_of
from tickwise.importers.onnx.part import EXPORT_FIX
from tickwise.importers.onnx.values import Empty, Parts, Sizes, computed_dtype, shape_of
from tickwise.ir import Length, Size
from tickwise.ops.array import Array, known_value, length_as_value, lift, static
from tickwise.ops.builder import current
from tickwise.ops.composites.attention.masks import PairMask

LOWERINGS: dict[str, Callable[["Call"], Any]] = {}
MOST_STEPS = 1 << 20  # in one pad, stride or kernel

# Runtimes disagree on what any number but 0 and 1 means for these.
_FLAGS = frozenset(
    """allowzero antialias ceil_mode count_include_pad exclusive fmod interleaved inverse
    is_causal keepdims layout linear_before_reset new_axis noop_with_empty_axes onesided periodic
    reverse select_last_index transA transB upper""".split()
)

_Function = TypeVar("_Function", bound=Callable[..., Any])


def lowers(*ops: str) -> Callable[[_Function], _Function]:
    """Lower these ONNX ops with a function of their `Call`. It gives a value, or a list."""

    def register(function: _Function) -> _Function:
        LOWERINGS.update(dict.fromkeys(ops, function))
        return function

    return register


def check(condition: object, problem: str) -> None:
    if not condition:
        raise Invalid(problem)


def check_shape(what: str, value: Any, wanted: Sequence[Size]) -> None:
    found = shape_of(value)
    check(found == tuple(wanted), f"needs {what} of shape {shown(wanted)}, got {shown(found)}")


def check_size(shape: Sequence[Size]) -> None:
    """Refuses before anything of this shape is allocated."""
    sizes = [size for size in shape if isinstance(size, int)]
    check(min(sizes, default=0) >= 0, f"asks for a shape of {shown(shape)}")
    if np.prod(np.maximum(sizes, 1), dtype=float) > MOST_ELEMENTS:
        raise too_large(f"a tensor of shape {shown(shape)}")


def too_large(what: str) -> Refusal:
    return unsupported(f"asks for {what}, which is too large", "use a smaller size, or cut it off")


def empty_tensor() -> Refusal:
    return unsupported("computes with an empty tensor", "remove the branch that has no elements")


def shown(shape: Sequence[Size]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def frozen(frames: Size, what: str) -> Refusal:
    """The file calls time dynamic, but one of its nodes takes a single length."""
    return Refusal(CaptureError, f"only works for a length of {frames}: {what}", EXPORT_FIX)


def same_size(a: Size, b: Size, what: str) -> None:
    """Two sizes of one axis, which the op needs to be equal."""
    if isinstance(a, Length) and isinstance(b, Length):
        current().require_equal(a, b, "branches of equal length")
    elif isinstance(a, Length) or isinstance(b, Length):
        raise frozen(b if isinstance(a, Length) else a, f"it has a fixed size among {what}")
    else:
        check(a == b, f"has sizes of {a} and {b} on one axis of {what}")


def check_broadcast(*shapes: Sequence[Size]) -> None:
    result = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = [shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1]
        for size in sizes[1:]:
            same_size(sizes[0], size, "its operands")
        result += sizes[:1]
    check_size(result)


@functools.cache
def schema_of(op: str, opset: int) -> Any:
    """None for an op that this opset lacks."""
    try:
        return onnx.defs.get_schema(op, opset)
    except (onnx.defs.SchemaError, TypeError):
        return None


@functools.cache
def defaults_of(op: str, opset: int) -> dict[str, onnx.AttributeProto]:
    schema = schema_of(op, opset)
    declared = schema.attributes.values() if schema else ()
    return {each.name: each.default_value for each in declared if each.default_value.type}


def _decoded(attribute: onnx.AttributeProto, file: File) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type == attribute.STRINGS:
        return [text.decode(errors="replace") for text in value]
    if attribute.type in (attribute.TENSOR, attribute.SPARSE_TENSOR):
        return file.array(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


@dataclass(frozen=True)
class Call:
    """What moved from attributes to inputs in some opset has one name in both, as `axes` has."""

    node: onnx.NodeProto
    opset: int
    inputs: tuple[Any, ...]  # None for one that is left out
    named: Mapping[str, Any]
    # An input as a function of T, if it reads no data.
    by_length: Callable[[int], PairMask | None] = lambda _: None
    _read: set[str] = field(default_factory=set, compare=False)  # the names asked for so far

    @classmethod
    def of(cls, node: onnx.NodeProto, opset: int, inputs: Sequence[Any], file: File) -> "Call":
        schema = schema_of(node.op_type, opset)
        formals, declared = schema.inputs, schema.attributes
        check(schema.min_input <= len(inputs) <= schema.max_input, f"has {len(inputs)} inputs")
        count = len(node.output)
        check(schema.min_output <= count <= schema.max_output, f"has {count} outputs")
        attributes = {**defaults_of(node.op_type, opset), **{a.name: a for a in node.attribute}}
        # ONNX leaves names that start so to the tools that write files.
        attributes = {name: a for name, a in attributes.items() if str(name)[:2] != "__"}
        for name, attribute in attributes.items():
            known = name in declared and int(declared[name].type) == attribute.type
            check(known and not attribute.ref_attr_name, f"has a wrong attribute, `{name}`")
        for name, wanted in declared.items():
            check(name in attributes or not wanted.required, f"lacks its attribute `{name}`")
        named = {name: _decoded(attribute, file) for name, attribute in attributes.items()}
        types: dict[str, np.dtype[Any]] = {}
        for index, value in enumerate(inputs):
            formal = formals[min(index, len(formals) - 1)]
            named.setdefault(formal.name, value)
            check(value is not None or formal.option.name == "Optional", f"lacks `{formal.name}`")
            takes_sequences = any(name.startswith("seq") for name in formal.types)
            check(takes_sequences or not isinstance(value, Parts), "cannot take a sequence")
            if isinstance(value, np.ndarray | Array | Sizes):
                own = formal.type_str if formal.is_homogeneous else str(index)
                dtype = types.setdefault(own, value.dtype)
                fits = dtype == value.dtype and _type_name(dtype) in formal.types
                check(fits, f"cannot take {value.dtype} as `{formal.name}`")
        for name in sorted(_FLAGS.intersection(attributes)):
            if named[name] not in (0, 1):
                raise unsupported(f"has {name}={named[name]}", f"use {name}=0 or {name}=1")
        return cls(node, opset, tuple(inputs), named)

    @property
    def op(self) -> str:
        return self.node.op_type

    def __getitem__(self, key: int | str) -> Any:
        """An input by its position or name, or an attribute; None if it is absent."""
        if isinstance(key, str):
            self._read.add(key)
            return self.named.get(key)
        return self.inputs[key] if key < len(self.inputs) else None

    def ignore(self, *names: str) -> None:
        """For attributes that cannot change the result of this lowering."""
        self._read.update(names)

    def refuse_unread(self) -> None:
        """After a lowering: an attribute that it never asked for has to have its default."""
        defaults = defaults_of(self.op, self.opset)
        for attribute in self.node.attribute:
            name, value = attribute.name, onnx.helper.get_attribute_value
            if name in self._read or name not in self.named:
                continue
            if name not in defaults or value(attribute) != value(defaults[name]):
                raise unsupported(
                    f"has an attribute `{name}`, which tickwise does not handle",
                    "export the model without it",
                )

    def on(self, inputs: Sequence[Any]) -> "Call":
        """The same node with other values as its inputs."""
        pairs = zip(self.inputs, inputs, strict=True)
        new = {id(old): value for old, value in pairs}
        named = {name: new.get(id(value), value) for name, value in self.named.items()}
        return Call(self.node, self.opset, tuple(inputs), named)

    def has(self, kind: Any) -> bool:
        return any(isinstance(value, kind) for value in self.inputs)

    def array(self, key: int | str = 0, least_rank: int = 0) -> Array:
        x = as_array(self[key])
        check(x.rank >= least_rank, f"needs {least_rank} axes, got shape {shown(x.shape)}")
        return x

    def operand(self, key: int | str) -> Any:
        """For a pointwise op: a single float as a number, which some ops have quicker forms for."""
        value = self[key]
        if isinstance(value, np.ndarray) and value.ndim == 0 and value.dtype == np.float32:
            return value.item()
        return None if value is None else self.array(key)

    def constant(self, key: int | str, what: str) -> Any:
        value = self[key]
        if isinstance(value, Sizes):
            raise length_as_value()
        return None if value is None else known_value(value, what)

    def sizes(self, key: int | str) -> list[Size] | None:
        value = self[key]
        if isinstance(value, Sizes):
            if value.bottom != 1:
                raise length_as_value()
            return list(value.tops.flat)
        if isinstance(value, Array) and value.tensor.value is None:
            raise not_streamable(
                "takes a size from the data", "compute sizes from shapes and constants alone"
            )
        return None if value is None else list(self.constant(key, "a size").ravel().tolist())

    def ints(self, key: int | str) -> list[int] | None:
        sizes = self.sizes(key)
        if sizes is None:
            return None
        check(all(isinstance(n, Length) or n % 1 == 0 for n in sizes), "needs integers")
        return static([n if isinstance(n, Length) else int(n) for n in sizes])

    def integer(self, key: int | str, default: int = 0) -> int:
        values = [default] if self[key] is None else self.ints(key) or []
        check(len(values) == 1, f"needs one number as `{key}`, got {len(values)}")
        return values[0]

    def per_axis(self, key: str, count: int, least: int) -> list[int]:
        """Strides, pads and the like, which are `least` where the node has none."""
        values = self.ints(key) or [least] * count
        check(len(values) == count and min(values) >= least, f"has `{key}` of {values}")
        if max(values) > MOST_STEPS:
            raise too_large(f"`{key}` of {values}")
        return values

    def axis(self, rank: int, key: str = "axis", default: int = 0) -> int:
        return checked_axes([self.integer(key, default)], rank)[0]

    def axes(self, rank: int, key: str = "axes") -> list[int] | None:
        values = self.ints(key)
        return None if values is None else checked_axes(values, rank)

    def distinct_axes(self, rank: int) -> list[int]:
        """For the ops that may name an axis twice."""
        return sorted({checked_axes([axis], rank)[0] for axis in self.ints("axes") or ()})

    def reduced_axes(self, rank: int) -> list[int]:
        if_none = [] if self["noop_with_empty_axes"] else list(range(rank))
        return self.distinct_axes(rank) or if_none

    def cast_type(self) -> np.dtype[Any]:
        """Of a `Cast` that streams. Its other attributes are for 8-bit floats, which do not."""
        self.ignore("round_mode", "saturate")
        return dtype_of(self["to"])

    def check_precision(self, key: str) -> None:
        """An attribute that names the type in which to compute may ask for no less than float32."""
        if self[key] not in (None, onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE):
            raise unsupported(f"has {key}={self[key]}", f"use {key}=1, which is float32")

    def choice(self, key: str, *known: str) -> str:
        if self[key] not in known:
            raise unsupported(
                f"has {key}={self[key]!r}", f"use {key}={' or '.join(map(repr, known))}"
            )
        return str(self[key])


def as_array(value: Any) -> Array:
    if isinstance(value, Sizes):
        raise length_as_value()
    check(isinstance(value, np.ndarray | Array | Empty), "needs a tensor")
    if 0 in value.shape:
        raise empty_tensor()
    computed_dtype(value.dtype)
    return lift(value)


def checked_axes(axes: Sequence[int], rank: int) -> list[int]:
    inside = all(-rank <= axis < rank for axis in axes)
    distinct = inside and len({axis % rank for axis in axes}) == len(axes)
    check(distinct, f"names the axes {list(axes)} of a tensor that has {rank}")
    return [axis % rank for axis in axes]


@functools.cache
def _type_name(dtype: np.dtype[Any]) -> str:
    code = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    return f"tensor({onnx.TensorProto.DataType.Name(code).lower()})"
