"""Graphs of array operations, as ONNX, TensorFlow and a run of PyTorch give them.

A reader orders a model's calls with `needed_for`, and replays them on a `Flow`. That computes with
constants at once, and makes a `Node` for whatever is done to the inputs. `chain` then finds the
layers among those nodes.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from graphlib import CycleError, TopologicalSorter
from itertools import count
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from mlpfit.base.checks import FLOAT32_MAX, Spec, below_one
from mlpfit.base.errors import InputError, quote, told
from mlpfit.base.types import AnyArray, ArrayLike, Shape
from mlpfit.formats.builder import MAX_WEIGHTS, batch_norm, check_inputs, warn_left_out
from mlpfit.net.activations import ACTIVATIONS, NORMS
from mlpfit.net.affine import Scaling

ANY_ROWS = 7919
"""Stands for the rows of a batch where a graph leaves them open."""
_MAX_CALLS = 100_000
_Name = TypeVar("_Name", bound=Hashable)


class Step(NamedTuple):
    """What is done to the values of each row.

    | kind | setting | meaning |
    |---|---|---|
    | input | | The model's inputs. |
    | product | kernel, trainable | `x @ kernel`. Its bias is a scale that follows. |
    | zero_bias | | A bias that changes no prediction, but is there to be trained. |
    | link | | The first source plus the second, which comes from before one of its layers. |
    | drop | rate | Dropout, which changes no prediction. |
    | pick | places | Some of the values, in that order. |
    | activate | `Spec` | One of our activations. |
    | normalize | `Spec` | One of our norms, with no gain or offset. |
    | clip | low, high | Each is one number or one for each value, and may be infinite. |
    | scale | `Scaling` | A gain and a shift. |
    | term | | Any other operation within a row. A net has it only as part of a formula. |
    """

    kind: Literal[
        "input", "product", "zero_bias", "link", "drop", "pick",
        "activate", "normalize", "clip", "scale", "term",
    ]  # fmt: skip
    setting: Any = None
    function: Callable[..., AnyArray] | None = None
    """The step in NumPy, if it can be part of a formula. The last five kinds can."""


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """Values that a model computes from each row of its inputs, and the step that gives them."""

    step: Step
    sources: tuple["Node", ...]
    width: int
    place: str
    """What a message calls the node."""
    number: int
    """Nodes are numbered as they are made, so each comes after its sources."""
    depth: int
    """The most products on any way to the node from the inputs."""


class Symbolic(NamedTuple):
    """An array that is computed from the inputs, as opposed to a constant."""

    node: Node
    shape: Shape
    """Its shape in the model. A node's own values are always one flat row after another."""


Value = Symbolic | AnyArray


def check_size(calls: int) -> None:
    if calls > _MAX_CALLS:
        raise InputError(f"The graph has more than {_MAX_CALLS:,} operations.")


def needed_for(output: _Name, sources: Mapping[_Name, Iterable[_Name]]) -> list[_Name]:
    """The names that `output` is computed from, each after its own sources, and then itself."""
    needed: dict[_Name, Iterable[_Name]] = {}
    waiting = [output]
    while waiting:
        name = waiting.pop()
        if name not in needed:
            needed[name] = sources.get(name, ())
            waiting += needed[name]
    try:
        return list(TopologicalSorter(needed).static_order())
    except CycleError as error:
        raise InputError(f"The graph goes in a circle, through {quote(error.args[1])}.") from None


class Flow:
    """The operations that a model may apply to its input, which has `shape`."""

    def __init__(self, shape: Shape) -> None:
        if not shape or min(shape) < 1:
            raise InputError(f"The input has shape {shape}, but a net takes rows of numbers.")
        self._batch = shape[0] if len(shape) > 1 else 1
        check_inputs(math.prod(shape) // self._batch)
        self._place, self._numbers, self._constants_made = "The input", count(), 0
        self.input = self._node(Step("input"), [], shape)

    @contextmanager
    def at(self, place: str) -> Iterator[None]:
        """A block that replays one of the model's calls, whose arguments may be anything."""
        self._place = place
        try:
            with np.errstate(all="ignore"):
                yield
        except InputError:
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"{place} has arguments that a net cannot take. {told(error)}"
            ) from None

    def fault(self, problem: str) -> InputError:
        return InputError(f"{self._place} {problem}.")

    def unknown(self) -> InputError:
        return self.fault("is no operation of a dense net")

    def mixes_rows(self) -> InputError:
        return self.fault("works across a batch, but a net takes each row by itself")

    def constant(self, value: Value | ArrayLike) -> AnyArray:
        if isinstance(value, Symbolic):
            raise self.fault("has values of the inputs where a net has constants")
        return np.asarray(value)

    def whole_numbers(self, value: Value | ArrayLike) -> tuple[int, ...]:
        """A constant that is a shape, or some axes."""
        return tuple(map(int, self.constant(value).ravel()))

    def computed(self, function: Callable[..., Any], *constants: Value, size: int = 0) -> AnyArray:
        """A function of constants. Its result counts towards the limit as `size`, or as they do."""
        arrays = list(map(self.constant, constants))
        self._constants_made += size or sum(array.size for array in arrays)
        if self._constants_made > MAX_WEIGHTS:
            raise self.fault(f"takes the constants to be computed past {MAX_WEIGHTS:,} numbers")
        return np.asarray(function(*arrays))

    def product(self, x: Value, kernel: Value, *, trainable: bool = True) -> Value:
        """`x @ kernel`."""
        matrix, x = self.constant(kernel), self._flat(x)
        if matrix.ndim == 1:
            return self.reshape(self.product(x, matrix[:, None], trainable=trainable), x.shape[:-1])
        if matrix.ndim != 2 or len(matrix) != x.node.width or not matrix.size:
            raise self.fault(f"multiplies rows of {x.node.width} by weights of {matrix.shape}")
        step = Step("product", (matrix, trainable))
        return self._node(step, [x], (*x.shape[:-1], matrix.shape[1]))

    def add(self, a: Value, b: Value) -> Value:
        if isinstance(a, Symbolic) and isinstance(b, Symbolic) and a.shape == b.shape:
            earlier, later = sorted((a, b), key=_depth)
            if earlier.node.depth < later.node.depth:
                return self._node(Step("link"), [later, earlier], a.shape)
        x, shift = _symbolic_first(a, b)
        if _is_with_constant(x, shift):
            return self._scaled(x, shift, is_shift=True)
        return self.each(np.add, a, b)

    def total(self, *terms: Value) -> Value:
        """A sum. The deepest term comes first, so that each of the others can be a link."""
        return reduce(self.add, sorted(terms, key=_depth, reverse=True))

    def subtract(self, a: Value, b: Value) -> Value:
        if isinstance(a, Symbolic) == isinstance(b, Symbolic):
            return self.each(np.subtract, a, b)
        return self.add(a, self.negate(b))

    def multiply(self, a: Value, b: Value) -> Value:
        x, gain = _symbolic_first(a, b)
        if _is_with_constant(x, gain):
            return self._scaled(x, gain, is_shift=False)
        return self.each(np.multiply, a, b)

    def divide(self, a: Value, b: Value) -> Value:
        if isinstance(a, Symbolic) and not isinstance(b, Symbolic):
            return self.multiply(a, self.computed(lambda divisor: 1 / divisor.astype(float), b))
        return self.each(np.divide, a, b)

    def negate(self, x: Value) -> Value:
        return self.multiply(x, np.array(-1))

    def maximum(self, a: Value, b: Value) -> Value:
        x, bound = _symbolic_first(a, b)
        if _is_with_constant(x, bound):
            return self.clip(x, bound, None)
        return self.each(np.maximum, a, b)

    def minimum(self, a: Value, b: Value) -> Value:
        x, bound = _symbolic_first(a, b)
        if _is_with_constant(x, bound):
            return self.clip(x, None, bound)
        return self.each(np.minimum, a, b)

    def clip(self, x: Value, low: Value | ArrayLike, high: Value | ArrayLike) -> Value:
        """A bound may be None."""
        if not isinstance(x, Symbolic):
            x = x if low is None else self.each(np.maximum, x, self.constant(low))
            return x if high is None else self.each(np.minimum, x, self.constant(high))
        ends = [np.array(-math.inf), np.array(math.inf)]
        shape = x.shape
        for i, bound in enumerate((low, high)):
            if bound is not None:
                shape = np.broadcast_shapes(shape, self.constant(bound).shape)
                numbers = self._for_a_row(self.constant(bound), shape).astype(float)
                ends[i] = np.where(abs(numbers) >= FLOAT32_MAX, numbers * math.inf, numbers)
        x = Symbolic(x.node, self.reshape(x, shape).shape)
        if x.node.step.kind == "clip":  # Many write a clip as a minimum of a maximum.
            ends = [np.clip(earlier, ends[0], ends[1]) for earlier in x.node.step.setting]
            x = Symbolic(x.node.sources[0], x.shape)
        return self._node(Step("clip", ends, lambda rows: rows.clip(*ends)), [x], x.shape)

    def activate(self, x: Value, activation: Spec) -> Value:
        """An activation that takes each value by itself."""
        spec = ACTIVATIONS.parse(activation, self._place)
        if not isinstance(x, Symbolic):
            return self.computed(ACTIVATIONS.bind(spec), x)
        return self._node(Step("activate", spec, ACTIVATIONS.bind(spec)), [x], x.shape)

    def leaky_relu(self, x: Value, slope: Value | ArrayLike) -> Value:
        slopes = _single(self.constant(slope))
        if slopes.size != 1:
            raise self.fault("has a slope of its own for each value, but a net has one for all")
        return self.activate(x, {"name": "leaky_relu", "alpha": as_typed(slopes.item())})

    def elu(self, x: Value, alpha: float) -> Value:
        if alpha != 1:
            raise self.fault(f"has an alpha of {alpha:g}, but that of our elu is 1")
        return self.activate(x, "elu")

    def celu(self, x: Value, alpha: float) -> Value:
        if alpha < 0:
            raise self.fault(f"has an alpha of {alpha:g}, but that of a net's must be positive")
        return self.sharpened(x, "elu", 1 / as_typed(alpha))

    def sharpened(self, x: Value, activation: Spec, gain: float) -> Value:
        """`activation(gain * x) / gain`."""
        factor = np.array(gain)
        return self.divide(self.activate(self.multiply(x, factor), activation), factor)

    def hard_sigmoid(self, x: Value, slope: float, offset: float) -> Value:
        """`clip(slope * x + offset, 0, 1)`."""
        stretched = self.affine(x, np.array(5 * slope), np.array(5 * offset - 2.5))
        return self.activate(stretched, "hard_sigmoid")

    def softmax(self, x: Value, axis: int, name: str = "softmax") -> Value:
        return self.activate(self._along_rows(x, [axis]), name)

    def normalize(self, x: Value, name: str, epsilon: float, axes: Sequence[int]) -> Value:
        x = self._along_rows(x, axes)
        spec = NORMS.parse({"name": name, "epsilon": as_typed(epsilon)}, self._place)
        return self._node(Step("normalize", spec, NORMS.bind(spec)), [x], x.shape)

    def batch_norm(
        self,
        x: Value,
        mean: Value,
        variance: Value,
        epsilon: float,
        gain: Value | None,
        offset: Value | None,
    ) -> Value:
        """A batch norm with running statistics along axis 1."""

        def spread(numbers: Value) -> AnyArray:
            return self.constant(numbers).reshape(-1, *[1] * (len(x.shape) - 2))

        own = Scaling(
            scale=1 if gain is None else spread(gain), shift=0 if offset is None else spread(offset)
        )
        scale = batch_norm(spread(mean), spread(variance), as_typed(epsilon)).then(own)
        return self.affine(x, scale.scale, scale.shift)

    def affine(self, x: Value, gain: Value | None, shift: Value | None) -> Value:
        x = x if gain is None else self.multiply(x, gain)
        return x if shift is None else self.add(x, shift)

    def drop(self, x: Value, rate: float) -> Value:
        if not isinstance(x, Symbolic) or not rate:
            return x
        return self._node(Step("drop", below_one(rate, f"{self._place}'s rate")), [x], x.shape)

    def leave_out(self, x: Value) -> Value:
        """Pass over an operation that only training would feel, with a warning."""
        warn_left_out(self._place)
        return x

    def reshape(self, x: Value, sizes: Sequence[int]) -> Value:
        """One of the sizes may be -1."""
        if not isinstance(x, Symbolic):
            return x.reshape(sizes)
        return Symbolic(x.node, _stand_in(x.shape).reshape(sizes).shape)

    def take(self, x: Value, places: Value | slice, axis: int) -> Value:
        """`np.take`, or a slice along that axis."""
        axis = range(len(x.shape))[axis]
        size = x.shape[axis]
        if isinstance(places, slice) and range(size)[places] == range(size):
            return x
        if isinstance(x, Symbolic) and self._batch > 1 and (axis == 0 or x.shape[0] != self._batch):
            raise self.mixes_rows()
        taken = np.arange(size)[places if isinstance(places, slice) else self.constant(places)]
        shape = (*x.shape[:axis], *taken.shape, *x.shape[axis + 1 :])
        function = partial(np.take, indices=taken, axis=axis - len(x.shape))
        if not isinstance(x, Symbolic):
            return self.computed(function, x, size=math.prod(shape))
        row = np.arange(x.node.width).reshape(x.shape[self._batch > 1 :])
        picked = self.computed(function, row, size=math.prod(shape) // self._batch)
        return self.pick(x, picked.ravel(), shape)

    def pick(self, x: Symbolic, places: AnyArray, shape: Shape) -> Value:
        """The values at these places of each flat row, in an array of that shape."""
        if not len(places):
            raise self.fault("keeps none of its values")
        if np.array_equal(places, range(x.node.width)):
            return self.reshape(x, shape)
        return self._node(Step("pick", places), [x], shape)

    def reshape_as(self, x: Value, function: Callable[[AnyArray], AnyArray]) -> Value:
        """Reshape as a NumPy function would, such as `np.squeeze`."""
        return self.reshape(x, function(_stand_in(x.shape)).shape)

    def each(self, function: Callable[..., AnyArray], *operands: Value) -> Value:
        """A NumPy function that takes each value by itself, and broadcasts."""
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        sources = [operand for operand in operands if isinstance(operand, Symbolic)]
        if not sources:
            return self.computed(function, *operands, size=math.prod(shape))
        for source in sources:
            if source.shape != shape and self._flat(source).shape[:-1] != shape[:-1]:
                raise self.mixes_rows()
        constants = [
            None if isinstance(o, Symbolic) else self._for_a_row(o, shape) for o in operands
        ]

        def term(*values: AnyArray) -> AnyArray:
            given = iter(values)
            return function(*(next(given) if each is None else each for each in constants))

        return self._node(Step("term", function=term), sources, shape)

    def reduce(
        self, function: Callable[..., Any], x: Value, axes: Sequence[int], *, keeps_axes: bool
    ) -> Value:
        """A NumPy reduction, such as `np.mean`."""
        if not isinstance(x, Symbolic):
            return self.computed(partial(function, axis=tuple(axes), keepdims=keeps_axes), x)
        x = self._along_rows(x, axes)
        term = Step("term", function=partial(function, axis=-1, keepdims=True))
        return self._node(term, [x], x.shape[:-1] + (1,) * keeps_axes)

    def _scaled(self, x: Value, constant: Value, *, is_shift: bool) -> Value:
        assert isinstance(x, Symbolic)
        shape = np.broadcast_shapes(x.shape, constant.shape)
        numbers = self._for_a_row(self.constant(constant), shape)
        scale = Scaling(shift=numbers) if is_shift else Scaling(scale=numbers)
        if scale.are_changed.any():
            return self._node(Step("scale", scale, scale), [x], shape)
        if is_shift and x.node.step.kind == "product":
            return self._node(Step("zero_bias"), [x], shape)
        return Symbolic(x.node, shape)

    def _for_a_row(self, constant: AnyArray, shape: Shape) -> AnyArray:
        """A constant as one number, or as one for each value of a flat row."""
        if np.broadcast_shapes(constant.shape, shape) != shape:
            raise self.fault(f"has constants of shape {constant.shape} for values of {shape}")
        constant = _single(constant)
        if constant.size == 1:
            return constant
        if self._batch > 1:
            spans_rows = constant.ndim == len(shape)
            if shape[0] != self._batch or (spans_rows and (constant != constant[:1]).any()):
                raise self.mixes_rows()
            constant, shape = constant[0] if spans_rows else constant, shape[1:]
        return self.computed(
            lambda c: np.broadcast_to(c, shape).ravel(), constant, size=math.prod(shape)
        )

    def _flat(self, x: Value) -> Symbolic:
        """The value, which must have a whole row in its last axis."""
        if not isinstance(x, Symbolic):
            raise self.fault("takes a constant where a net has values of its inputs")
        if x.shape[-1:] != (x.node.width,):
            first, *rest = x.shape or [1]
            shape = ", ".join(map(str, ["rows" if first == self._batch else first, *rest]))
            raise self.fault(f"takes values of shape ({shape}), but a net's rows are flat")
        return x

    def _along_rows(self, x: Value, axes: Sequence[int]) -> Symbolic:
        """The value, of which these axes must cover exactly one row."""
        x = self._flat(x)
        sizes = [x.shape[axis] for axis in axes]
        is_last = len(x.shape) - 1 in [axis % len(x.shape) for axis in axes]
        if not is_last or math.prod(sizes) != x.node.width:
            raise self.mixes_rows()
        return x

    def _node(self, step: Step, sources: Sequence[Symbolic], shape: Shape) -> Symbolic:
        width = math.prod(shape) // self._batch
        depth = max((source.node.depth for source in sources), default=0)
        depth += step.kind == "product"
        own = tuple(source.node for source in sources)
        return Symbolic(Node(step, own, width, self._place, next(self._numbers), depth), shape)


def as_typed(number: float) -> float:
    """A setting as a person wrote it: 0.01, and not the float32 that is nearest to that."""
    if not abs(number) <= FLOAT32_MAX:
        raise ValueError(f"{number} is not a finite setting")
    return float(np.format_float_scientific(np.float32(number)))


def erf(x: AnyArray) -> AnyArray:
    from scipy import special  # Slower to import than all the rest of the package.

    return special.erf(x)


TERMS: dict[str, Callable[..., AnyArray]] = {
    "abs": np.abs,
    "erf": erf,
    "erfc": lambda x: 1 - erf(x),
    "exp": np.exp,
    "log": np.log,
    "log1p": np.log1p,
    "pow": np.power,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sqrt": np.sqrt,
    "square": np.square,
    "squareddifference": lambda a, b: np.square(a - b),
    "equal": np.equal,
    **dict.fromkeys(("greater", "gt"), np.greater),
    **dict.fromkeys(("greaterequal", "greaterorequal", "ge"), np.greater_equal),
    **dict.fromkeys(("less", "lt"), np.less),
    **dict.fromkeys(("lessequal", "lessorequal", "le"), np.less_equal),
    **dict.fromkeys(("where", "selectv2"), np.where),
}
"""The functions that formulas are spelt out in, under each tool's name in lower case."""


def _depth(value: Value) -> int:
    return value.node.depth if isinstance(value, Symbolic) else -1


def _single(constant: AnyArray) -> AnyArray:
    """Just one of the numbers, if all are alike."""
    is_uniform = constant.size and (constant == constant.flat[0]).all()
    return np.asarray(constant.flat[0]) if is_uniform else constant


def _symbolic_first(a: Value, b: Value) -> tuple[Value, Value]:
    return (a, b) if isinstance(a, Symbolic) else (b, a)


def _is_with_constant(x: Value, other: Value) -> bool:
    """Whether `x` is symbolic, and `other` a constant that broadcasts to no more values."""
    if not isinstance(x, Symbolic) or isinstance(other, Symbolic):
        return False
    return math.prod(np.broadcast_shapes(x.shape, other.shape)) == math.prod(x.shape)


def _stand_in(shape: Shape) -> AnyArray:
    """An array that takes no memory, however it is reshaped."""
    return np.empty(shape, dtype=[])
